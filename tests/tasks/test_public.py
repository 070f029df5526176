import gzip
import hashlib
import os
import pickle
import shutil
import socket
import struct
from unittest.mock import create_autospec

import numpy as np
import pytest
import sklearn.datasets
import torchvision
from PIL import Image

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import public
from fedcouple.tasks.loading import load_site, load_task
from fedcouple.tasks.task import Schema

NOISE = np.random.default_rng(0).integers(0, 256, (12, 3072), np.uint8)
BATCHES = {
    name: pickle.dumps({"data": NOISE[2 * number : 2 * number + 2], "labels": [number, 9]})
    for number, (name, _) in enumerate(
        torchvision.datasets.CIFAR10.train_list + torchvision.datasets.CIFAR10.test_list
    )
}


def write_fashion(folder, zipped=True):
    folder.mkdir(parents=True)
    for split, labels in (("train", [9, 0, 3]), ("t10k", [1])):
        files = {
            "images-idx3": struct.pack(">4I", 2051, len(labels), 28, 28)
            + NOISE[: len(labels), :784].tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, len(labels)) + bytes(labels),
        }
        for kind, content in files.items():
            file = folder / f"{split}-{kind}-ubyte{'.gz' if zipped else ''}"
            file.write_bytes(gzip.compress(content) if zipped else content)
    return folder


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture(autouse=True)
def small_batches_count_as_published(monkeypatch):
    checksums = [[name, md5(content)] for name, content in BATCHES.items()]
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "train_list", checksums[:5])
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "test_list", checksums[5:])


def write_cifar(folder):
    folder.mkdir(parents=True)
    for name, content in BATCHES.items():
        (folder / name).write_bytes(content)
    return folder


def write_lfw(folder):
    for shade, (person, count) in enumerate({"Bo_Li": 24, "Al_Ray": 20, "Cy_Few": 19}.items(), 1):
        (folder / person).mkdir(parents=True)
        picture = Image.new("RGB", (250, 250), "white")
        picture.paste((40 * shade, 0, 0), (78, 70, 172, 195))
        for number in range(count):
            picture.save(folder / person / f"{person}_{number:04}.bmp")
    return folder


def test_digits(data, rows):
    task = load_task(data(name="digits"))
    inputs, labels = sklearn.datasets.load_digits(return_X_y=True)
    assert (len(task.train), len(task.test)) == (1347, 450)
    assert rows(task.train, task.test) == sorted(zip(labels.tolist(), inputs.tolist(), strict=True))
    assert task.schema.features(task.train.inputs).max() == 1


def test_fashion_files_are_read_as_torchvision_reads_them(tmp_path, data):
    write_fashion(tmp_path / "FashionMNIST" / "raw", zipped=False)
    reference = torchvision.datasets.FashionMNIST(tmp_path)
    task = load_task(data(write_fashion(tmp_path / "zipped"), name="fashion-mnist"))
    assert list(task.schema.classes) == reference.classes
    assert task.train.labels.tolist() == reference.targets.tolist()
    np.testing.assert_allclose(task.schema.features(task.train.inputs)[:, 0], reference.data / 255)


@pytest.mark.fashion
@pytest.mark.skipif("FEDCOUPLE_FASHION_MNIST" not in os.environ, reason="needs Fashion-MNIST")
def test_real_fashion_mnist(data):
    task = load_task(data(os.environ["FEDCOUPLE_FASHION_MNIST"], name="fashion-mnist"))
    assert np.bincount(task.train.labels).tolist() == [6000] * 10
    assert task.schema.features(task.test.inputs).mean() == pytest.approx(0.287, abs=0.002)


def test_cifar_batches(tmp_path, data):
    task = load_task(data(write_cifar(tmp_path / "batches"), name="cifar10"))
    assert task.train.labels.tolist() == [0, 9, 1, 9, 2, 9, 3, 9, 4, 9]
    assert task.test.inputs[1, 2, 3, 4] == NOISE[11, 2 * 1024 + 3 * 32 + 4]
    features = task.schema.features(task.train.inputs)
    np.testing.assert_allclose(
        [features.mean((0, 2, 3)), features.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-4
    )


def test_a_cifar_batch_cannot_run_code(tmp_path, data):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    folder = write_cifar(tmp_path / "batches")
    (folder / "test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(FedcoupleError, match="not CIFAR-10's published files"):
        load_task(data(folder, name="cifar10"))
    assert not (tmp_path / "sprung").exists()


def test_a_cut_file_is_named(tmp_path, data):
    file = write_fashion(tmp_path / "set") / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(FedcoupleError, match=r"t10k-images.*cut short"):
        load_task(data(file.parent, name="fashion-mnist"))


@pytest.mark.parametrize(
    "colours", [{"ankle_boot": 9, "T-shirt_top": 0, "Bag": 8}, {str(index): index for index in range(10)}]
)
def test_class_folders_get_the_published_order(tmp_path, data, paint, colours):
    task = load_task(data(paint(tmp_path / "set", colours), name="fashion-mnist"))
    assert task.train.inputs[:, 0, 27, 27].tolist() == task.train.labels.tolist()
    assert task.schema.classes[9] == "Ankle boot"


def test_lfw_keeps_the_faces_of_people_with_twenty_images(tmp_path, data):
    task = load_task(data(write_lfw(tmp_path / "people"), name="lfw"))
    assert task.schema.classes == ("Al Ray", "Bo Li")
    assert np.bincount(task.test.labels).tolist() == [5, 6]
    assert task.train.inputs.shape == (33, 3, 32, 32)
    assert np.unique(task.train.inputs[task.train.labels == 0]).tolist() == [0, 80]


def test_an_lfw_site_is_cropped_too_and_may_hold_few_images(tmp_path, data):
    schema = Schema(("Cy Few", "Al Ray", "Bo Li"), (3, 32, 32), pixels=True)
    site = load_site(data(write_lfw(tmp_path / "people"), name="lfw"), schema)
    assert np.bincount(site.labels).tolist() == [19, 20, 24]
    assert np.unique(site.inputs[site.labels == 0]).tolist() == [0, 120]


def test_a_site_with_the_original_files_follows_the_schema(tmp_path, data):
    settings = data(write_fashion(tmp_path / "set"), name="fashion-mnist")
    schema = Schema(load_task(settings).schema.classes[::-1], (1, 28, 28), pixels=True)
    assert load_site(settings, schema).labels.tolist() == [0, 9, 6]


DOWNLOADS = {
    "fashion-mnist": (torchvision.datasets, "FashionMNIST", write_fashion, "FashionMNIST/raw"),
    "cifar10": (
        torchvision.datasets.CIFAR10,
        "download",
        write_cifar,
        torchvision.datasets.CIFAR10.base_folder,
    ),
    "lfw": (sklearn.datasets, "fetch_lfw_people", write_lfw, "lfw_home/lfw"),
}


def mock_download(monkeypatch, name, effect):
    library, attribute, _, _ = DOWNLOADS[name]
    download = create_autospec(getattr(library, attribute), side_effect=effect)
    monkeypatch.setattr(library, attribute, download)
    return download


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_download_happens_once_and_equals_a_local_copy(tmp_path, cache, monkeypatch, data, rows, name):
    _, _, write, subfolder = DOWNLOADS[name]
    download = mock_download(
        monkeypatch, name, lambda *_, **__: write(cache / "downloads" / name / subfolder)
    )
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "_load_meta", lambda _: None)
    load_task(data(name=name))
    fetched, local = load_task(data(name=name)), load_task(data(write(tmp_path / "local"), name=name))
    assert download.call_count == 1
    assert fetched.schema == local.schema
    assert rows(fetched.train) == rows(local.train)


@pytest.mark.parametrize("name", DOWNLOADS)
def test_data_that_cannot_be_had_names_the_setting(tmp_path, monkeypatch, data, name):
    download = mock_download(monkeypatch, name, OSError("no route"))
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(FedcoupleError, match=r"Set data\.path to a folder with .*IMAGE"):
            load_task(data(path, name=name))
    assert download.call_count == 0
    with pytest.raises(FedcoupleError, match=r"no route.*Set data\.path"):
        load_task(data(name=name))


def test_an_interrupted_lfw_unpack_is_done_again(cache, data):
    home = cache / "downloads" / "lfw" / "lfw_home"
    write_lfw(home / "lfw")
    shutil.move(shutil.make_archive(home / "whole", "gztar", home, "lfw"), home / "lfw.tgz")
    shutil.rmtree(home / "lfw" / "Bo_Li")
    for name in ("pairs.txt", "pairsDevTrain.txt", "pairsDevTest.txt"):  # so that nothing is fetched
        (home / name).touch()
    assert load_task(data(name="lfw")).schema.classes == ("Al Ray", "Bo Li")


def test_an_interrupted_fashion_unpack_is_done_again(cache, data, monkeypatch):
    folder = write_fashion(cache / "downloads" / "fashion-mnist" / "FashionMNIST" / "raw")
    archives = [(file.name, md5(file.read_bytes())) for file in folder.iterdir()]
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "resources", archives)
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "mirrors", [f"{folder.as_uri()}/"])
    for name in public.FASHION_FILES:
        (folder / name).write_bytes(b"\0\0")
    assert load_task(data(name="fashion-mnist")).train.labels.tolist() == [9, 0, 3]


def test_a_download_from_a_silent_host_ends(data, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(public, "DOWNLOAD_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(
            torchvision.datasets.CIFAR10, "url", f"http://127.0.0.1:{silent.getsockname()[1]}"
        )
        with pytest.raises(FedcoupleError, match=r"cannot download cifar10 .*timed out"):
            load_task(data(name="cifar10"))
    assert socket.getdefaulttimeout() is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "mnist"}, "must be digits, fashion-mnist, cifar10, lfw, files"),
        ({"name": "digits", "path": "x"}, "takes no data.path"),
        ({"name": "digits", "test_path": "x"}, "takes no data.test-path"),
        ({}, "set data.path to a folder of class folders"),
        ({"path": "absent.csv"}, "No such file.*absent.csv"),
    ],
)
def test_wrong_settings(data, settings, message):
    with pytest.raises(FedcoupleError, match=message):
        load_task(data(**settings))
