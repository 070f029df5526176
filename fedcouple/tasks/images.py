"""Reads a folder of class folders."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import classes, limits
from fedcouple.tasks.task import Examples, Schema

Crop = Callable[[Image.Image], Image.Image]

MAX_SIDE = 64  # larger images are scaled down to this
_SAMPLE = 2_000  # images whose headers decide the task's size and channels
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_CLUTTER = (
    ".db",
    ".ini",
    ".txt",
    ".md",
    ".csv",
    ".json",
    ".xml",
    ".xmp",
    ".aae",
    ":zone.identifier",
    "icon\r",
)
_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations


class ClassFolders:
    """The image files under each subfolder of one folder."""

    def __init__(self, folder: Path, min_images: int = 1) -> None:
        self.where = folder
        self.by_class: dict[str, list[str]] = {}
        total = 0
        for name, subfolder in _subfolders(folder).items():
            files = []
            for file in _image_files(subfolder):
                files.append(file)
                limits.within(limits.MAX_FILES, total + len(files), "files", folder)
            total += len(files)
            if len(files) >= min_images:
                self.by_class[name] = files

    @property
    def files(self) -> list[str]:
        return [file for files in self.by_class.values() for file in files]

    def schema(self) -> Schema:
        files = self.files
        names = classes.ordered(self.by_class)
        classes.check_classes(names, len(files), self.where)
        return Schema(names, _typical_shape(files[:: len(files) // _SAMPLE + 1]), pixels=True)

    def examples(self, schema: Schema, crop: Crop | None = None) -> Examples:
        if not schema.pixels or schema.shape[0] not in (1, 3):
            raise FedcoupleError(
                f"{self.where} holds images, but the task's examples are not grey or RGB images"
            )
        names = list(self.by_class)
        indices = classes.indices(names, schema.classes, lambda _: str(self.where))
        # By index, so that the rows do not depend on how the folders are spelled.
        rows = [
            (indices[at], file)
            for at in np.argsort(indices, stable=True)
            for file in self.by_class[names[at]]
        ]
        limits.within(
            limits.MAX_DECODED_BYTES, len(rows) * int(np.prod(schema.shape)), "decoded bytes", self.where
        )
        inputs = np.empty((len(rows), *schema.shape), np.uint8)
        for row, (_, file) in enumerate(rows):
            inputs[row] = _read_image(file, schema.shape, crop)
        return Examples(inputs, np.array([index for index, _ in rows], np.int64))


def split_folders(folder: Path) -> list[Path]:
    """The train/ and test/ folders as far as they exist, or else the folder itself."""
    children = {name.lower(): Path(path) for name, path in _subfolders(folder).items()}
    train = children.get("train") or children.get("training")
    if train is None or not _subfolders(train):  # "train" can be a class, too
        return [folder]
    return [train, *[children[name] for name in _TEST_FOLDERS if name in children][:1]]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "__pycache__"))]
    return sorted(visible, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> dict[str, str]:
    return {entry.name: entry.path for entry in _entries(folder) if entry.is_dir()}


def _image_files(folder: str) -> Iterator[str]:
    """Everything but known clutter, so that a picture in a strange format is refused and not left out."""
    for entry in _entries(folder):
        if entry.is_dir(follow_symlinks=False):
            yield from _image_files(entry.path)
        elif not entry.name.lower().endswith(_CLUTTER):
            yield entry.path


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            limits.within(limits.MAX_PIXELS, image.width * image.height, "pixels", file)
            yield image
    except UnidentifiedImageError as error:
        raise FedcoupleError(f"{file}: not an image in one of the formats {', '.join(_FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise FedcoupleError(f"{file}: cannot read the image: {error}") from error


def _typical_shape(files: Sequence[str]) -> tuple[int, int, int]:
    sizes, colour = [], False
    for file in files:
        with _opened(file) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            sizes.append(image.size[::-1] if turned else image.size)
            colour |= image.mode == "P" or Image.getmodebase(image.mode) != "L"
    size = np.median(sizes, axis=0)
    width, height = np.maximum(np.rint(size * min(1, MAX_SIDE / size.max())), 1)
    return (3 if colour else 1, int(height), int(width))


def _read_image(file: str, shape: tuple[int, ...], crop: Crop | None) -> np.ndarray:
    channels, height, width = shape
    with _opened(file) as image:
        if crop is None:
            image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes faster at a smaller scale
        ImageOps.exif_transpose(image, in_place=True)
        picture = _opaque_bytes(crop(image) if crop else image).convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def _opaque_bytes(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit values and show what lies under transparent pixels."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels have no fixed range; save it with 8 or 16 bits a channel")
        return Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
