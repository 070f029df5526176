import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from fedcouple.errors import FedcoupleError
from fedcouple.runs.storage import pack, unpack, write_atomically

leaves = (
    st.none()
    | st.integers()
    | st.text()
    | arrays(st.sampled_from(["f2", "f4", "i8", "?"]), array_shapes(min_dims=0, min_side=0))
)
trees = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3)
)


@given(trees)
def test_state_survives_packing(tmp_path_factory, tree):
    file = tmp_path_factory.getbasetemp() / "state"
    file.write_bytes(pack(tree))
    np.testing.assert_equal(unpack(file), tree)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "checkpoint", b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(FedcoupleError, match="No space left"):
        write_atomically(tmp_path / "checkpoint", b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
