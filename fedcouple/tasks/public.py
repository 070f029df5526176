"""The public data sets: Fashion-MNIST, CIFAR-10, LFW and scikit-learn's digits."""

import dataclasses
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import classes, images
from fedcouple.tasks.cache import Source, private_folder
from fedcouple.tasks.holdout import hold_out
from fedcouple.tasks.task import Examples, Schema, Task, Vocabulary, standardised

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
    pixels=True,
)
CIFAR = Schema(
    classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    shape=(3, 32, 32),
    pixels=True,
)
DIGITS = Schema(classes=tuple("0123456789"), shape=(64,), scale=(16.0,))

FASHION_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
CIFAR_FILES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_ORIGINALS = {
    "fashion-mnist": (("", "raw", "FashionMNIST/raw"), FASHION_FILES),
    "cifar10": (("", "cifar-10-batches-py"), CIFAR_FILES),
}
DOWNLOAD_TIMEOUT = 60.0  # seconds of silence from a host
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


def has_originals(name: str, path: Path) -> bool:
    return bool(_originals(name, path))


def relabelled(task: Task, schema: Schema, name: str) -> Examples:
    """A public set's training examples under the class indices of another schema."""
    if task.schema.shape != schema.shape:
        raise FedcoupleError(f"{name} has examples of shape {task.schema.shape}, the task {schema.shape}")
    indices = classes.indices(task.schema.classes, schema.classes, lambda _: name)
    return Examples(task.train.inputs, indices[task.train.labels])


def _located(name: str, path: Path) -> Source:
    source = SETS[name].locate(path) if path.is_dir() else None
    if source is None:
        raise FedcoupleError(f"{name} is not in {path}. Set data.path to a folder with {SETS[name].layout}")
    return source


def _downloaded(name: str) -> Path:
    folder = private_folder("downloads") / name
    # Neither library takes a timeout; both use urllib, which follows this one.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)
    try:
        SETS[name].download(folder)
    except Exception as error:  # each library has its own errors for a failed download
        raise FedcoupleError(
            f"cannot download {name} ({' '.join(str(error).split())}). "
            f"Set data.path to a folder with {SETS[name].layout}"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return folder


def _digits() -> Task:
    from sklearn.datasets import load_digits

    inputs, labels = load_digits(return_X_y=True)
    return Task(DIGITS, *hold_out(Examples(inputs.astype(np.float32), labels.astype(np.int64))))


def _originals(name: str, path: Path) -> list[Path]:
    """The published files, gzipped or not, in the folder or where torchvision puts them under it."""
    subfolders, names = _ORIGINALS.get(name, ((), ()))
    for folder in (path / subfolder for subfolder in subfolders):
        files = [folder / file if (folder / file).is_file() else folder / f"{file}.gz" for file in names]
        if all(file.is_file() for file in files):
            return files
    return []


def _list_splits(path: Path, min_images: int = 1) -> list[images.ClassFolders]:
    """The class folders, or nothing where they are missing. The minimum is for data that is not split yet."""
    folders = images.split_folders(path)
    splits = [images.ClassFolders(folder, min_images if folders == [path] else 1) for folder in folders]
    return splits if all(split.by_class for split in splits) else []


def _read_splits(
    splits: Sequence[images.ClassFolders], schema: Schema, crop: images.Crop | None = None
) -> tuple[Examples, Examples]:
    train, *test = (split.examples(schema, crop) for split in splits)
    return (train, test[0]) if test else hold_out(train)


def _source(splits: Sequence[images.ClassFolders], decode: Callable[[], Task]) -> Source | None:
    return Source([file for split in splits for file in split.files], decode) if splits else None


def _class_folders(path: Path, schema: Schema, finish: Callable[[Examples, Examples], Task]) -> Source | None:
    splits = _list_splits(path)
    numbered = dataclasses.replace(schema, classes=tuple(map(str, range(len(schema.classes)))))
    names = {name for split in splits for name in split.by_class}
    if names == set(numbered.classes):
        schema = numbered
    elif all(Vocabulary(schema.classes).find(name) is None for name in names):
        return None
    return _source(splits, lambda: finish(*_read_splits(splits, schema)))


def _normalised(schema: Schema, train: Examples, test: Examples) -> Task:
    return Task(standardised(schema, train.inputs), train, test)


def _paired(inputs: np.ndarray, labels: np.ndarray, schema: Schema, file: Path) -> Examples:
    if len(inputs) != len(labels) or not np.isin(labels, range(len(schema.classes))).all():
        raise FedcoupleError(
            f"{file}: expected a label below {len(schema.classes)} for each of {len(inputs):,} images"
        )
    return Examples(inputs, labels.astype(np.int64))


def _read_idx(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    from torchvision.datasets import mnist, utils

    try:
        with tempfile.TemporaryDirectory() as scratch:
            if file.suffix == ".gz":
                utils.extract_archive(file, scratch)
            unpacked = Path(scratch, file.stem) if file.suffix == ".gz" else file
            values = (mnist.read_image_file if shape else mnist.read_label_file)(str(unpacked))
        return values.numpy().reshape(len(values), *shape)
    except Exception as error:  # torchvision checks a file with assertions, or by failing to shape it
        raise FedcoupleError(f"{file} is not a Fashion-MNIST file, or is cut short: {error}") from error


def _locate_fashion(path: Path) -> Source | None:
    files = _originals("fashion-mnist", path)

    def read(pixels: Path, labels: Path) -> Examples:
        return _paired(_read_idx(pixels, FASHION.shape), _read_idx(labels, ()), FASHION, labels)

    if files:
        return Source(files, lambda: Task(FASHION, read(*files[:2]), read(*files[2:])))
    return _class_folders(path, FASHION, partial(Task, FASHION))


def _read_cifar(folder: Path, train: bool) -> Examples:
    """The batches are pickles, which can run code. torchvision opens them only if their checksums match."""
    from torchvision import datasets

    class Batches(datasets.CIFAR10):
        base_folder = ""

        def _load_meta(self) -> None:
            """The classes' names are known, so the folder need not hold them."""

    try:
        batches = Batches(folder, train)
    except RuntimeError as error:
        raise FedcoupleError(
            f"{folder}: the batches are cut short, or are not CIFAR-10's published files. "
            "Unpack them again, or save other images as an .npz file"
        ) from error
    return Examples(batches.data.transpose(0, 3, 1, 2), np.array(batches.targets, np.int64))


def _locate_cifar(path: Path) -> Source | None:
    files = _originals("cifar10", path)
    finish = partial(_normalised, CIFAR)
    if files:
        return Source(
            files, lambda: finish(*(_read_cifar(files[0].parent, train) for train in (True, False)))
        )
    return _class_folders(path, CIFAR, finish)


def _lfw_face(image: Image.Image) -> Image.Image:
    """The face in an original LFW picture. Pictures of another size are taken as cropped already."""
    return image.crop(LFW_FACE) if image.size == LFW_SIZE else image


def _locate_lfw(path: Path) -> Source | None:
    nested = [path / home / name for home in ("", "lfw_home") for name in ("lfw", "lfw_funneled")]
    splits = _list_splits(next((folder for folder in nested if folder.is_dir()), path), LFW_MIN_IMAGES)

    def decode() -> Task:
        people = tuple(sorted(person.replace("_", " ") for person in splits[0].by_class))
        schema = dataclasses.replace(CIFAR, classes=people)
        return _normalised(schema, *_read_splits(splits, schema, _lfw_face))

    return _source(splits, decode)


def _download_fashion(folder: Path) -> None:
    from torchvision import datasets

    # torchvision checks the archives, but would trust a file that was unpacked in part.
    for name in FASHION_FILES:
        (folder / "FashionMNIST" / "raw" / name).unlink(missing_ok=True)
    datasets.FashionMNIST(folder, download=True)


def _download_cifar(folder: Path) -> None:
    from torchvision import datasets

    datasets.CIFAR10(folder, download=True)


def _download_lfw(folder: Path) -> None:
    from sklearn import datasets

    # scikit-learn trusts any unpacked folder, but deletes the archive only once all of it is unpacked.
    home = folder / "lfw_home"
    if (home / "lfw.tgz").exists() and (home / "lfw").exists():
        shutil.rmtree(home / "lfw")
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
CROPS = {"lfw": _lfw_face}
