"""Brings images with 16 bits a channel down to 8. Most fill only 10 or 12 of them."""

import re
import sys

import numpy as np
from PIL import Image, ImageFile, ImageOps

_DEPTHS = (8, 10, 12, 14, 16)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?);16([BLN])")  # Pillow's names for such pixels, by their byte order
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep(image: ImageFile.ImageFile) -> bool:
    """For an image that is not loaded yet."""
    return image.mode.startswith(("I", "F")) or any(
        _DEEP_COLOUR.search(str(tile.args)) for tile in image.tile
    )


def bits_for(brightest: int) -> int:
    return next(bits for bits in _DEPTHS if brightest < 2**bits)


def values(image: ImageFile.ImageFile) -> np.ndarray:
    """The upright pixels: height × width × channels."""
    pixels = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
    if image.mode.startswith("RGB"):
        return pixels.astype(np.uint16) << 8 | _low_bytes(image)
    if image.mode == "F" or pixels.min() < 0 or pixels.max() > 65535:
        raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits a channel")
    return pixels


def _low_bytes(image: ImageFile.ImageFile) -> np.ndarray:
    """Of a colour Pillow keeps only the high byte. Told that the bytes are swapped, it keeps the other."""

    def swapped(argument: object) -> object:
        found = _DEEP_COLOUR.fullmatch(str(argument))
        return f"{found[1]};16{_OTHER_ORDER[found[2]]}" if found else argument

    with Image.open(image.filename) as again:
        again.tile = [
            tile._replace(
                args=tuple(map(swapped, tile.args))
                if isinstance(tile.args, tuple)
                else str(swapped(tile.args))
            )
            for tile in again.tile
        ]
        return np.asarray(ImageOps.exif_transpose(again))


def as_bytes(pixels: np.ndarray, bits: int) -> Image.Image:
    if (needed := bits_for(pixels[..., :3].max())) > bits:
        raise ValueError(f"it uses {needed} bits a channel, but the task's images use {bits}; scale it down")
    narrow = (pixels >> (bits - 8)).astype(np.uint8)
    narrow[..., 3:] = pixels[..., 3:] >> (
        bits_for(pixels[..., 3:].max(initial=0)) - 8
    )  # opacity has its own scale
    return Image.fromarray(narrow[..., 0] if narrow.shape[2] == 1 else narrow)
