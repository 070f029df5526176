"""Lists and decodes a folder of class folders."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedcouple.errors import FedcoupleError
from fedcouple.tasks.task import Examples, Schema

ClassFolders = dict[Path, list[str]]  # each class's folder and its image files
Shape = tuple[int, ...]
Crop = Callable[[Image.Image], Image.Image]

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    return sorted(visible, key=lambda entry: entry.name)


def list_classes(folder: Path) -> ClassFolders:
    found = {
        Path(entry.path): [file.path for file in _entries(entry.path) if file.name.lower().endswith(SUFFIXES)]
        for entry in _entries(folder)
        if entry.is_dir()
    }
    return {path: files for path, files in found.items() if files}


def list_splits(folder: Path) -> list[ClassFolders]:
    """The class folders in train/ and test/, or else those in the folder itself."""
    children = {entry.name.lower(): Path(entry.path) for entry in _entries(folder) if entry.is_dir()}
    if {"train", "test"} <= children.keys():
        return [list_classes(children["train"]), list_classes(children["test"])]
    return [list_classes(folder)]


def files_of(splits: Sequence[ClassFolders]) -> list[str]:
    return [file for split in splits for files in split.values() for file in files]


def read_classes(folders: ClassFolders, schema: Schema, crop: Crop | None = None) -> Examples:
    indices = {folder: schema.class_index(folder.name) for folder in folders}
    pairs = [
        (indices[folder], file)
        for folder in sorted(folders, key=indices.__getitem__)
        for file in folders[folder]
    ]
    inputs = np.empty((len(pairs), *schema.shape), np.uint8)
    for row, (_, file) in enumerate(pairs):
        inputs[row] = read_image(file, schema.shape, crop)
    return Examples(inputs, np.array([label for label, _ in pairs], np.int64))


def read_image(file: str, shape: Shape, crop: Crop | None = None) -> np.ndarray:
    channels, height, width = shape
    try:
        with Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            picture = (crop(image) if crop else image).convert("L" if channels == 1 else "RGB")
            pixels = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))
    except (OSError, ValueError) as error:
        raise FedcoupleError(f"{file}: cannot read the image: {error}") from error
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)
