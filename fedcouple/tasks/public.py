"""The public data sets: Fashion-MNIST, CIFAR-10, LFW and scikit-learn's digits."""

import gzip
import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import images
from fedcouple.tasks.cache import Source, private_folder
from fedcouple.tasks.holdout import hold_out
from fedcouple.tasks.task import Examples, Schema, Task, standardised

FASHION = Schema(
    classes=(
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
    shape=(1, 28, 28),
    scale=(255.0,),
)
CIFAR = Schema(
    classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    shape=(3, 32, 32),
)
DIGITS = Schema(classes=tuple("0123456789"), shape=(64,), scale=(16.0,))

FASHION_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
CIFAR_FILES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
LFW_MIN_IMAGES = 20
LFW_SIZE = (250, 250)
LFW_FACE = (78, 70, 172, 195)  # left, top, right, bottom: scikit-learn's crop


@dataclass(frozen=True)
class PublicSet:
    layout: str
    locate: Callable[[Path], Source | None]
    download: Callable[[Path], None]


def source_of(name: str, path: Path | None) -> Source:
    """Where a public set is read from. Without a path it is downloaded when it is first decoded."""
    if name == "digits":
        if path:
            raise FedcoupleError(
                'digits is bundled and takes no data.path; for your files, data.name = "files"'
            )
        return Source([], _digits)
    return _located(name, path) if path else Source([], lambda: _located(name, _downloaded(name)).decode())


def _located(name: str, path: Path) -> Source:
    source = SETS[name].locate(path) if path.is_dir() else None
    if source is None:
        raise FedcoupleError(f"{name} is not in {path}. Set data.path to a folder with {SETS[name].layout}")
    return source


def _downloaded(name: str) -> Path:
    folder = private_folder("downloads") / name
    try:
        SETS[name].download(folder)
    except Exception as error:  # each library has its own errors for a failed download
        raise FedcoupleError(
            f"cannot download {name} ({' '.join(str(error).split())}). "
            f"Set data.path to a folder with {SETS[name].layout}"
        ) from error
    return folder


def _digits() -> Task:
    from sklearn.datasets import load_digits

    inputs, labels = load_digits(return_X_y=True)
    return Task(DIGITS, *hold_out(Examples(inputs.astype(np.float32), labels.astype(np.int64))))


def _originals(folders: Sequence[Path], names: Sequence[str], suffix: str = "") -> list[Path]:
    """The named files in the first folder that has them all, each with or without the suffix."""
    for folder in folders:
        files = [folder / name if (folder / name).is_file() else folder / f"{name}{suffix}" for name in names]
        if all(file.is_file() for file in files):
            return files
    return []


def _class_folders(path: Path, schema: Schema, finish: Callable[[Examples, Examples], Task]) -> Source | None:
    splits = images.list_splits(path)

    def decode() -> Task:
        parts = [images.read_classes(split, schema) for split in splits]
        return finish(*(parts if len(parts) == 2 else hold_out(parts[0])))

    return Source(images.files_of(splits), decode) if all(splits) else None


def _paired(inputs: np.ndarray, labels: np.ndarray, schema: Schema, file: Path) -> Examples:
    if len(inputs) != len(labels) or not np.isin(labels, range(len(schema.classes))).all():
        raise FedcoupleError(
            f"{file}: expected a label below {len(schema.classes)} for each of {len(inputs):,} images"
        )
    return Examples(inputs, labels.astype(np.int64))


def _read_idx(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """An IDX file of bytes: four bytes of magic number, four for each dimension, then the values."""
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        dimensions = np.frombuffer(content, ">u4", count=content[3], offset=4)
        values = np.frombuffer(content, np.uint8, offset=4 + dimensions.nbytes)
        return values.reshape(int(dimensions[0]), *shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise FedcoupleError(f"{file} is not a Fashion-MNIST file, or is cut short: {error}") from error


def _locate_fashion(path: Path) -> Source | None:
    files = _originals([path, path / "raw", path / "FashionMNIST" / "raw"], FASHION_FILES, ".gz")

    def read(pixels: Path, labels: Path) -> Examples:
        return _paired(_read_idx(pixels, FASHION.shape), _read_idx(labels, ()), FASHION, labels)

    if files:
        return Source(files, lambda: Task(FASHION, read(*files[:2]), read(*files[2:])))
    return _class_folders(path, FASHION, lambda train, test: Task(FASHION, train, test))


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR-10 is published as pickles. This builds their arrays and refuses every other object."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in {
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),
            ("_codecs", "encode"),
        }:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _read_batch(file: Path) -> Examples:
    try:
        with file.open("rb") as stream:
            batch = _ArrayUnpickler(stream, encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        inputs, labels = (
            np.asarray(batch["data"], np.uint8).reshape(-1, *CIFAR.shape),
            np.array(batch["labels"]),
        )
    except Exception as error:  # a damaged pickle can raise anything
        raise FedcoupleError(f"{file} is not a CIFAR-10 batch, or is cut short: {error}") from error
    return _paired(inputs, labels, CIFAR, file)


def _locate_cifar(path: Path) -> Source | None:
    files = _originals([path, path / "cifar-10-batches-py"], CIFAR_FILES)

    def finish(train: Examples, test: Examples) -> Task:
        return Task(standardised(CIFAR, train.inputs), train, test)

    def decode() -> Task:
        *batches, test = map(_read_batch, files)
        inputs, labels = zip(*((batch.inputs, batch.labels) for batch in batches), strict=True)
        return finish(Examples(np.concatenate(inputs), np.concatenate(labels)), test)

    return Source(files, decode) if files else _class_folders(path, CIFAR, finish)


def lfw_face(image: Image.Image) -> Image.Image:
    """The face in an original LFW picture. Pictures of another size are taken as cropped already."""
    return image.crop(LFW_FACE) if image.size == LFW_SIZE else image


def _locate_lfw(path: Path) -> Source | None:
    nested = [path / home / name for home in ("", "lfw_home") for name in ("lfw", "lfw_funneled")]
    splits = images.list_splits(next((folder for folder in nested if folder.is_dir()), path))
    if len(splits) == 1:
        splits = [{person: files for person, files in splits[0].items() if len(files) >= LFW_MIN_IMAGES}]

    def decode() -> Task:
        schema = Schema(tuple(sorted(person.name.replace("_", " ") for person in splits[0])), CIFAR.shape)
        parts = [images.read_classes(split, schema, lfw_face) for split in splits]
        train, test = parts if len(parts) == 2 else hold_out(parts[0])
        return Task(standardised(schema, train.inputs), train, test)

    return Source(images.files_of(splits), decode) if all(splits) else None


def _download_fashion(folder: Path) -> None:
    from torchvision import datasets

    datasets.FashionMNIST(folder, download=True)


def _download_cifar(folder: Path) -> None:
    from torchvision import datasets

    datasets.CIFAR10(folder, download=True)


def _download_lfw(folder: Path) -> None:
    from sklearn import datasets

    # Only the unpacked pictures are used, so the array that this returns is kept small.
    datasets.fetch_lfw_people(
        data_home=folder, funneled=False, min_faces_per_person=LFW_MIN_IMAGES, resize=0.1, n_retries=1
    )


_CLASS_FOLDERS = "or train/CLASS/IMAGE and test/CLASS/IMAGE"
SETS = {
    "fashion-mnist": PublicSet(
        f"the files {', '.join(f'{name}.gz' for name in FASHION_FILES)}, {_CLASS_FOLDERS}",
        _locate_fashion,
        _download_fashion,
    ),
    "cifar10": PublicSet(
        f"the unpacked files data_batch_1 to data_batch_5 and test_batch, {_CLASS_FOLDERS}",
        _locate_cifar,
        _download_cifar,
    ),
    "lfw": PublicSet(
        f"PERSON/IMAGE for people who have at least {LFW_MIN_IMAGES} images", _locate_lfw, _download_lfw
    ),
}
NAMES = ("digits", *SETS)
