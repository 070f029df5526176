import os
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from fedcouple.errors import FedcoupleError
from fedcouple.settings import load_config
from fedcouple.tasks import limits
from fedcouple.tasks.loading import load_site, load_task
from fedcouple.tasks.task import Schema

COLOURS = {"red": (200, 0, 0), "Blue": (0, 0, 200), "dark_green": (0, 90, 0)}


@pytest.fixture
def folder(tmp_path, paint):
    return paint(tmp_path / "set", COLOURS)


def test_one_folder_is_split_and_keeps_its_pixels(folder, data):
    task = load_task(data(folder))
    assert task.schema.classes == ("Blue", "dark_green", "red")
    assert (task.train.inputs.shape, task.train.inputs.dtype) == ((9, 3, 8, 8), np.uint8)
    assert task.test.inputs[:, :, 0, 0].tolist() == [[0, 0, 200], [0, 90, 0], [200, 0, 0]]


def test_clutter_changes_nothing(folder, data, rows, paint):
    clean = load_task(data(folder))
    paint(folder, {"__MACOSX": 0, ".ipynb_checkpoints": 0, "red/.thumbnails": 0})
    (folder / "empty").mkdir()
    for name in (".DS_Store", "README.md", "red/.DS_Store", "red/._0.png", "red/Thumbs.db", "red/labels.txt"):
        (folder / name).write_text("not an image")
    (folder / "red" / "more").mkdir()
    (folder / "red" / "3.png").rename(folder / "red" / "more" / "3.PNG")
    cluttered = load_task(data(folder))
    assert cluttered.schema == clean.schema
    assert rows(cluttered.train, cluttered.test) == rows(clean.train, clean.test)


@pytest.mark.parametrize(
    ("image", "suffix", "shade"),
    [
        (Image.new("L", (500, 30), 100), ".JPG", 100),
        (Image.new("CMYK", (8, 8), (155, 155, 155, 0)), ".jpeg", 100),
        (Image.new("L", (3, 3), 100).convert("P"), ".gif", 100),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), ".png", 100),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), ".png", 255),
        (Image.new("LA", (8, 8), (100, 255)), ".png", 100),
        (Image.new("1", (8, 8), 1), ".bmp", 255),
    ],
)
def test_sizes_and_modes_are_brought_to_the_common_one(folder, data, image, suffix, shade):
    image.save(folder / "red" / f"z{suffix}")
    schema = load_task(data(folder)).schema
    assert schema.shape == (3, 8, 8)
    np.testing.assert_allclose(load_site(data(folder), schema).inputs[-1], shade, atol=1)


def test_large_grey_images_are_scaled_down_in_proportion(tmp_path, data, paint):
    folder = paint(tmp_path / "set", {"10": 0, "9": 9}, size=(400, 300), suffix=".jpg")
    schema = load_task(data(folder)).schema
    assert (schema.shape, schema.classes) == ((1, 48, 64), ("9", "10"))


def test_exif_orientation_is_applied(tmp_path, data):
    upright = np.arange(24, dtype=np.uint8).reshape(6, 4)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown a quarter turn clockwise
    for name in "ab":
        (tmp_path / "set" / name).mkdir(parents=True)
        Image.fromarray(np.rot90(upright)).save(tmp_path / "set" / name / "0.png", exif=exif)
    assert load_task(data(tmp_path / "set")).train.inputs[0, 0].tolist() == upright.tolist()


@pytest.mark.parametrize(
    ("train_folder", "test_folder"),
    [
        ("train", "Test"),
        ("train", "val"),
        ("training_set", "test_set"),
        ("TrainData", "Validation Data"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_train_and_test_folders(tmp_path, data, paint, train_folder, test_folder):
    paint(tmp_path / "set" / train_folder, COLOURS)
    paint(tmp_path / "set" / test_folder, {"red": (1, 2, 3)}, count=2)
    task = load_task(data(tmp_path / "set"))
    assert (len(task.train), task.test.labels.tolist()) == (12, [2, 2])


def test_train_can_be_a_class(tmp_path, data, paint):
    assert load_task(data(paint(tmp_path / "set", {"train": 1, "test": 2}))).schema.classes == (
        "test",
        "train",
    )


def test_a_class_with_subfolders_can_have_train_in_its_name(tmp_path, data, paint):
    folder = paint(tmp_path / "set", {"freight train/day": 1, "bus/day": 2})
    assert load_task(data(folder)).schema.classes == ("bus", "freight train")


def write_deep(file, values):
    """A 16-bit PNG, which Pillow cannot write in colour."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">2I5B", values.shape[1], len(values), 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    file.parent.mkdir(parents=True)
    file.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_images_keep_256_levels_on_one_scale(tmp_path, data, bits, colour):
    levels = np.arange(256).reshape(16, 16)
    bright = (np.dstack([levels] * 3) if colour else levels) << (bits - 8)
    for name, values in {"set/bright": bright, "set/dark": bright // 8, "site/dark": bright // 8}.items():
        write_deep(tmp_path / name / "0.png", values)
    schema = load_task(data(tmp_path / "set")).schema
    assert load_site(data(tmp_path / "set"), schema).inputs[0, -1].tolist() == levels.tolist()
    assert load_site(data(tmp_path / "site"), schema).inputs[0, 0].tolist() == (levels // 8).tolist()


def test_brighter_test_images_widen_the_scale_and_a_brighter_site_is_refused(tmp_path, data):
    for name, value in {"set/train/a": 0, "set/train/b": 1000, "set/test/b": 4000, "site/b": 5000}.items():
        write_deep(tmp_path / name / "0.png", np.full((4, 4), value))
    task = load_task(data(tmp_path / "set"))
    assert (task.train.inputs.max(), task.test.inputs.max()) == (62, 250)
    with pytest.raises(
        FedcoupleError, match=r"0\.png: .*uses 14 bits a channel, but the task's images use 12"
    ):
        load_site(data(tmp_path / "site"), task.schema)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf8_is_refused_by_name(folder, data, paint):
    name = os.fsdecode("café".encode("latin-1"))
    with pytest.raises(FedcoupleError, match=r"class folder 'caf\\xe9' is not UTF-8"):
        load_task(data(paint(folder, {name: 0})))
    with pytest.raises(FedcoupleError, match=r"data\.path: .* is not UTF-8"):
        load_config("digits", [f"data.path={name}/set"])


def test_a_site_that_lacks_a_class_keeps_the_indices(folder, tmp_path, data, paint):
    schema = load_task(data(folder)).schema
    site = load_site(data(paint(tmp_path / "site", {"Red": 7, "Dark Green": 5}, 1, (20, 20))), schema)
    assert site.labels.tolist() == [1, 2]
    assert site.inputs[:, :, 7, 7].tolist() == [[5, 5, 5], [7, 7, 7]]


def test_a_site_with_another_class_or_kind_of_data(folder, data):
    with pytest.raises(FedcoupleError, match="set: unknown class 'dark_green'; the task has red, blue"):
        load_site(data(folder), Schema(("red", "blue"), (3, 8, 8), pixels=True))
    with pytest.raises(FedcoupleError, match="holds images"):
        load_site(data(folder), Schema(tuple(COLOURS), (3,)))


@pytest.mark.parametrize(
    ("name", "kept", "cause"), [("z.heic", 0, "not an image"), ("z.png", 45, "cannot read")]
)
def test_an_unreadable_image_is_named(folder, data, name, kept, cause):
    (folder / "red" / name).write_bytes((folder / "red" / "0.png").read_bytes()[:kept])
    with pytest.raises(FedcoupleError, match=f"{name}: {cause}"):
        load_task(data(folder))


def test_a_folder_with_too_few_classes(folder, tmp_path, data):
    with pytest.raises(FedcoupleError, match="no subfolder with images"):
        load_task(data(folder / "red"))
    (tmp_path / "outer").mkdir()
    folder.rename(tmp_path / "outer" / "inner")
    with pytest.raises(FedcoupleError, match="at least two classes; found inner"):
        load_task(data(tmp_path / "outer"))


@pytest.mark.parametrize(
    ("limit", "unit"),
    [
        ("MAX_PIXELS", "pixels"),
        ("MAX_FILES", "files"),
        ("MAX_CLASSES", "classes"),
        ("MAX_DECODED_BYTES", "bytes"),
    ],
)
def test_limits(folder, data, monkeypatch, limit, unit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(FedcoupleError, match=f"{unit} exceed the limit of 2"):
        load_task(data(folder))
