"""Reads a folder of class folders."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import classes, depth, limits
from fedcouple.tasks.task import Examples, Schema, visible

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
_TRAIN_WORDS = ("train", "training")
_TEST_WORDS = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations


class ClassFolders:
    """The image files under each subfolder of one folder."""

    def __init__(self, folder: Path, min_images: int = 1) -> None:
        self.where = folder
        self.notes: list[str] = []
        self.by_class: dict[str, list[str]] = {}
        total = 0
        for name, subfolder in _subfolders(folder).items():
            files = []
            for file in _image_files(subfolder):
                files.append(file)
                limits.within(limits.MAX_FILES, total + len(files), "files", folder)
            total += len(files)
            if len(files) >= min_images:
                _check_name(name, folder)
                self.by_class[name] = files

    @property
    def files(self) -> list[str]:
        return [file for files in self.by_class.values() for file in files]

    def schema(self) -> Schema:
        files = self.files
        names = classes.ordered(self.by_class)
        classes.check_classes(names, len(files), self.where)
        sample = files[:: len(files) // _SAMPLE + 1]
        shape, deep = _typical_shape(sample)
        return Schema(names, shape, pixels=True, bits=self.bits if deep else None)

    @cached_property
    def bits(self) -> int:
        """The depth that holds the brightest pixel of any 16-bit file: one scale keeps images comparable."""
        brightest = 0
        for file in self.files:
            with _opened(file) as image:
                if depth.is_deep(image):
                    brightest = max(brightest, int(depth.values(image)[..., :3].max()))
        return depth.bits_for(brightest)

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
            inputs[row] = _read_image(file, schema.shape, crop, lambda: schema.bits or self.bits)
        return Examples(inputs, np.array([index for index, _ in rows], np.int64))


def split_folders(folder: Path) -> list[Path]:
    """The training and test folders as far as they exist, or else the folder itself."""
    children = [_unwrapped(Path(path)) for path in _subfolders(folder).values()]
    trains, tests = _named(children, _TRAIN_WORDS), _named(children, _TEST_WORDS)
    trains = [train for train in trains if _subfolders(train)]  # "train" can be a class, too
    if not trains or not (tests or len(children) == 1 or trains[0].name.lower() in _TRAIN_WORDS):
        return [folder]
    if len(trains) > 1 and trains[0].name.lower() not in _TRAIN_WORDS:
        raise FedcoupleError(
            f"{folder}: {trains[0].name!r} and {trains[1].name!r} could both be the training set; "
            "set data.path to one, and data.test-path to the test set"
        )
    # Competitions publish their test images without classes, beside a validation set that has them.
    return [trains[0], *([test for test in tests if _subfolders(test)] or tests)[:1]]


def _named(folders: Sequence[Path], words: Sequence[str]) -> list[Path]:
    """Those with one of the words in their name, as in training_set, seg_train or TrainData; best first."""
    found = [folder for word in words for folder in folders if folder.name.lower() == word]
    for word in words:
        pattern = re.compile(rf"(?<![a-z]){word}(set|data|images)?(?![a-z])")
        found += [folder for folder in folders if pattern.search(folder.name.lower()) and folder not in found]
    return found


def _unwrapped(folder: Path) -> Path:
    """Unpacking training_set.zip often gives training_set/training_set."""
    inner = folder / folder.name
    return inner if inner.is_dir() and len(_subfolders(folder)) == 1 else folder


def _check_name(name: str, folder: Path) -> None:
    try:
        name.encode()
    except UnicodeEncodeError:
        raise FedcoupleError(
            f"{folder}: the name of the class folder {str(os.fsencode(name))[1:]} is not UTF-8; rename it"
        ) from None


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
def _opened(file: str) -> Iterator[ImageFile.ImageFile]:
    name = visible(file)
    try:
        with Image.open(file, formats=_FORMATS) as image:
            limits.within(limits.MAX_PIXELS, image.width * image.height, "pixels", name)
            yield image
    except UnidentifiedImageError as error:
        raise FedcoupleError(f"{name}: not an image in one of the formats {', '.join(_FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise FedcoupleError(f"{name}: cannot read the image: {error}") from error


def _typical_shape(files: Sequence[str]) -> tuple[tuple[int, int, int], bool]:
    """Channels, height and width, and whether any file has 16 bits."""
    sizes, colour, deep = [], False, False
    for file in files:
        with _opened(file) as image:
            deep |= depth.is_deep(image)
            turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            sizes.append(image.size[::-1] if turned else image.size)
            colour |= image.mode == "P" or Image.getmodebase(image.mode) != "L"
    size = np.median(sizes, axis=0)
    width, height = np.maximum(np.rint(size * min(1, MAX_SIDE / size.max())), 1)
    return (3 if colour else 1, int(height), int(width)), deep


def _read_image(file: str, shape: tuple[int, ...], crop: Crop | None, bits: Callable[[], int]) -> np.ndarray:
    channels, height, width = shape
    with _opened(file) as image:
        if crop is None:
            image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes faster at a smaller scale
        picture = depth.as_bytes(depth.values(image), bits()) if depth.is_deep(image) else image
        ImageOps.exif_transpose(picture, in_place=True)
        picture = _opaque(crop(picture) if crop else picture).convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def _opaque(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would show what lies under transparent pixels."""
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
