import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedcouple.errors import FedcoupleError
from fedcouple.tasks.cache import Source, cached
from fedcouple.tasks.loading import load_task
from fedcouple.tasks.task import Examples, Schema, Task


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "number"
    file.write_text("1")
    return file


@pytest.fixture
def decodings():
    return []


@pytest.fixture
def load(file, decodings):
    def decode():
        decodings.append(file.read_text())
        time.sleep(0.05)  # long enough for other callers to arrive
        examples = Examples(np.float32([[file.read_text()]]), np.int64([0]))
        return Task(Schema(("a",), (1,)), examples, examples)

    return lambda: cached("number", Source([file], decode)).train.inputs


def test_concurrent_callers_decode_once_and_share_read_only_maps(load, decodings, cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: load(), range(4)))
    assert decodings == ["1"]
    assert len({inputs.filename for inputs in results}) == 1
    assert not results[0].flags.writeable
    assert cache.stat().st_mode & 0o077 == 0


def test_a_changed_file_replaces_its_entry_and_old_maps_stay_valid(load, file, cache):
    old = load()
    file.write_text("22")
    assert (load().item(), old.item()) == (22, 1)
    assert len(list(cache.rglob("schema.json"))) == 1


def test_a_damaged_entry_is_made_again(load, cache):
    load()
    next(cache.rglob("train-inputs.npy")).write_bytes(b"\x93NUMPY")
    assert load().item() == 1


def test_an_unusable_cache_names_the_variable(load, file, monkeypatch):
    monkeypatch.setenv("FEDCOUPLE_CACHE", str(file))
    with pytest.raises(FedcoupleError, match="set FEDCOUPLE_CACHE"):
        load()


def test_a_hit_imports_neither_torch_nor_scikit_learn(data):
    load_task(data(name="digits"))
    script = (
        "import sys; from fedcouple.config import Data; from fedcouple.tasks.loading import load_task;"
        "print(len(load_task(Data(name='digits')).train), {'torch', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1347", "set()"]
