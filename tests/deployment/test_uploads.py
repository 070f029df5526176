import json
import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_id, get_object_tree

from fedcouple.launch.gateway.uploads import UNSIZED_QUOTA, Quotas, ReplyRefusedError, Upload, reply_quota

MEGABYTE = 1 << 20
QUOTA = reply_quota(arrays=1, array_bytes=MEGABYTE)


def deflated(**body):
    metadata = Metadata(1, "", 2, 1, "instruction", "", 1.8e9, 60, "train")
    message = Message(metadata=metadata, **body)
    return get_object_tree(message), [part.deflate() for part in get_all_nested_objects(message).values()]


def upload(tree, contents, quota=QUOTA):
    collected = Upload(tree, quota)
    for content in contents:
        collected.add(get_object_id(content), content)
    assert not collected.missing
    return collected.decode()


def raw(kind, children, body):
    return f"{kind} {','.join(map(get_object_id, children))} {len(body)}".encode() + b"\x00" + body


def upload_raw(*contents):
    """The last is the root. The tree that is announced need not be the one that the objects describe."""
    *others, root = [ObjectTree(object_id=get_object_id(content)) for content in contents]
    root.children.extend(others)
    return upload(root, contents)


@pytest.mark.parametrize(("arrays", "size"), [(1, 3_000_000), (2_000, 3)])
def test_a_model_at_twice_its_precision_passes(arrays, size):
    model = {f"encoder.layers.{i}.attention.weight": Array(np.full(size, float(i))) for i in range(arrays)}
    content = RecordDict({"arrays": ArrayRecord(model), "metrics": MetricRecord({"num-examples": 7})})
    decoded = upload(*deflated(content=content), quota=reply_quota(arrays, arrays * size * 4))
    assert decoded.keys() == content.keys()
    assert decoded["arrays"].object_id == content["arrays"].object_id


def test_many_small_objects_meet_the_quota_before_the_last_arrives():
    arrays = ArrayRecord([np.full(MEGABYTE // 8, float(i)) for i in range(20)])
    tree, contents = deflated(content=RecordDict({"arrays": arrays}))
    collected = Upload(tree, QUOTA)
    with pytest.raises(ReplyRefusedError, match="far larger"):
        for content in contents[:10]:
            collected.add(get_object_id(content), content)


def test_a_repeated_chunk_is_refused_without_being_expanded():
    chunk = raw("ArrayChunk", [], bytes(MEGABYTE))
    layout = {"dtype": "uint8", "shape": [1], "stype": "numpy.ndarray", "arraychunk_ids": [0] * 200}
    tracemalloc.start()
    try:
        with pytest.raises(ReplyRefusedError, match="far larger"):
            upload_raw(chunk, raw("Array", [chunk], json.dumps(layout).encode()))
        assert tracemalloc.get_traced_memory()[1] < 10 * MEGABYTE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("level", ["arrays", "records"])
def test_a_repeated_child_counts_each_time(level):
    array = Array(np.zeros(MEGABYTE, np.uint8))
    names = [str(i) for i in range(10)]
    if level == "arrays":
        content = RecordDict({"arrays": ArrayRecord(dict.fromkeys(names, array))})
    else:
        content = RecordDict(dict.fromkeys(names, ArrayRecord({"weight": array})))
    with pytest.raises(ReplyRefusedError, match="far larger"):
        upload(*deflated(content=content))


def test_metrics_count_for_what_they_take_once_parsed():
    with pytest.raises(ReplyRefusedError, match="far larger"):
        upload(*deflated(content=RecordDict({"metrics": MetricRecord({"zeros": [0] * 500_000})})))


def test_masked_arrays_in_a_config_record_count_as_arrays_but_many_short_values_do_not():
    masked = RecordDict({"masked": ConfigRecord({"parameters": [bytes(MEGABYTE)] * 2})})
    assert upload(*deflated(content=masked))["masked"]["parameters"] == [bytes(MEGABYTE)] * 2
    with pytest.raises(ReplyRefusedError, match="far larger"):
        upload(*deflated(content=RecordDict({"config": ConfigRecord({"short": [b"a"] * 200_000})})))


def test_the_quota_follows_the_largest_model_that_was_sent():
    def asking(quotas, *sizes):
        arrays = ArrayRecord([np.zeros(size, np.uint8) for size in sizes])
        return quotas.for_reply_to(Message(RecordDict({"arrays": arrays}), 2, "train"))

    quotas = Quotas(None)
    assert asking(quotas) == UNSIZED_QUOTA  # as when a client is asked for the first model
    assert 20 * MEGABYTE < asking(quotas, 10 * MEGABYTE) == asking(quotas, 1) < 22 * MEGABYTE
    assert asking(Quotas(5)) == asking(Quotas(5), MEGABYTE) == 5


@pytest.mark.parametrize(
    "content",
    [
        b"no header",
        raw("Unknown", [], b""),
        raw("Array", [], b"[" * 20_000),
        raw("RecordDict", [b"never sent"], b"{}"),
        raw("RecordDict", [], b"{}"),
        raw("Message", [], b""),
    ],
    ids=range(6),
)
def test_malformed_objects_are_refused(content):
    with pytest.raises(ReplyRefusedError):
        upload_raw(content)


def test_an_object_must_match_its_announced_hash():
    with pytest.raises(ReplyRefusedError, match="not the one"):
        Upload(ObjectTree(object_id="0" * 64), QUOTA).add("0" * 64, b"something else")


def test_a_clients_error_passes_with_its_text_cut_short():
    error = upload(*deflated(error=Error(2, "x" * 5000)))
    assert (error.code, len(error.reason)) == (2, 500)
