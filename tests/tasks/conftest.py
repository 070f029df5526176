import numpy as np
import pytest
from PIL import Image

from fedcouple.config import Data


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCOUPLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def data():
    """Builds `[data]` settings from keyword arguments."""

    def build(path=None, **settings):
        values = {key.replace("_", "-"): value for key, value in {"path": path, **settings}.items()}
        paths = {key: str(values[key]) for key in ("path", "test-path") if values.get(key)}
        return Data.model_validate(values | paths)

    return build


@pytest.fixture(scope="session")
def paint():
    """Writes class folders of plain images, each class in its own colour."""

    def write(folder, colours, count=4, size=(8, 8), suffix=".png"):
        for name, colour in colours.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            image = Image.new("L" if isinstance(colour, int) else "RGB", size, colour)
            for number in range(count):
                image.save(folder / name / f"{number}{suffix}")
        return folder

    return write


@pytest.fixture(scope="session")
def rows():
    """Examples as sorted (label, values) pairs, to compare them regardless of order and split."""

    def sort(*parts):
        return sorted(
            (int(label), np.ravel(values).tolist())
            for part in parts
            for values, label in zip(part.inputs, part.labels, strict=True)
        )

    return sort


@pytest.fixture
def csv(tmp_path, data):
    """Saves a table, and gives the settings that read it."""

    def save(text, name="set", encoding="utf-8", **options):
        (tmp_path / f"{name}.csv").write_bytes(text.encode(encoding))
        return data(tmp_path / f"{name}.csv", **options)

    return save
