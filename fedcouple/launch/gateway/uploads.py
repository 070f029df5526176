"""Collects the objects of one reply, within a quota on both their own size and their size once decoded."""

import contextlib
import json
from collections.abc import Sequence
from itertools import chain, islice

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.app.message.arraychunk import ArrayChunk
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.recorddict_pb2 import ConfigRecord as ConfigProto
from flwr.supercore.inflatable.inflatable_object import (
    InflatableObject,
    get_object_body,
    get_object_head_values_from_object_content,
    get_object_id,
    iterate_object_tree,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from google.protobuf.message import DecodeError

# All but array data is JSON or protobuf, which takes many times its length once it is parsed.
STRUCTURE_WEIGHT = 32
UNSIZED_QUOTA = 256 << 20
MAX_BLOBS = 50_000  # later ones count as structure, so that weighing a record is quick
MAX_DEPTH = 5  # message, record dict, array record, array, chunk
MAX_REASON_LENGTH = 500
TOO_LARGE = "the reply is far larger than the model"
RECORDS: dict[str, type[InflatableObject]] = {kind.__qualname__: kind for kind in (ArrayRecord, RecordDict)}


class ReplyRefusedError(Exception):
    """Says what is wrong with a reply."""


def reply_quota(arrays: int, array_bytes: int) -> int:
    """Room for the model at twice its precision, a kilobyte of structure an array, and some metrics."""
    return 2 * array_bytes + STRUCTURE_WEIGHT * 1024 * (arrays + 32)


class Quotas:
    """Sizes each reply by the largest model that the ServerApp has sent, unless the operator fixed a size."""

    def __init__(self, fixed: int | None) -> None:
        self._fixed, self._largest = fixed, 0

    def for_reply_to(self, instruction: Message) -> int:
        arrays = [array for record in instruction.content.array_records.values() for array in record.values()]
        self._largest = max(self._largest, reply_quota(len(arrays), sum(len(array.data) for array in arrays)))
        # An instruction without arrays may ask for the first model, or for anything else.
        return self._fixed or max(self._largest, 0 if arrays else UNSIZED_QUOTA)


def _plain_bytes(content: bytes) -> int:
    """How much of an object decodes to no more than itself. Secure aggregation sends arrays as `bytes`."""
    if content.startswith(f"{ArrayChunk.__qualname__}  ".encode()):  # its list of children is empty
        return len(content)
    if content.startswith(f"{ConfigRecord.__qualname__}  ".encode()):
        with contextlib.suppress(DecodeError, ValueError):
            items = ConfigProto.FromString(get_object_body(content, ConfigRecord)).items
            blobs = chain.from_iterable(chain([i.value.bytes], i.value.bytes_list.vals) for i in items)
            return sum(map(len, islice(blobs, MAX_BLOBS)))
    return 0


def _weight(content: bytes) -> int:
    plain = _plain_bytes(content)
    return plain + (len(content) - plain) * STRUCTURE_WEIGHT


def _references(content: bytes) -> Sequence[str]:
    """An object's children, each as often as decoding uses it."""
    kind, children, _ = get_object_head_values_from_object_content(content)
    if kind == Array.__qualname__:
        used = [children[index] for index in json.loads(get_object_body(content, Array))["arraychunk_ids"]]
    elif kind in RECORDS:
        used = list(json.loads(get_object_body(content, RECORDS[kind])).values())
    else:
        used = []
    return used + list(set(children) - set(used))  # Flower decodes a child before it finds it unused


class Upload:
    def __init__(self, tree: ObjectTree, quota: int) -> None:
        self._root = tree.object_id
        self._quota = quota
        self._used = 0
        self._contents: dict[str, bytes] = {}
        self.missing = {node.object_id for node in iterate_object_tree(tree)}

    def add(self, object_id: str, content: bytes) -> None:
        if object_id in self._contents:  # a retry
            return
        if object_id not in self.missing or get_object_id(content) != object_id:
            raise ReplyRefusedError("an object is not the one that the reply announced")
        self._used += _weight(content)
        if self._used > self._quota:
            raise ReplyRefusedError(TOO_LARGE)
        self._contents[object_id] = content
        self.missing.remove(object_id)

    def decode(self) -> RecordDict | Error:
        """What the reply holds. Its metadata is the client's word, and is dropped."""
        try:
            if self._decoded_weight(self._root, MAX_DEPTH, {}) > self._quota:
                raise ReplyRefusedError(TOO_LARGE)
            message = inflate_object_from_contents(self._root, self._contents)
            if isinstance(message, Message) and message.has_error():
                return Error(message.error.code, (message.error.reason or "")[:MAX_REASON_LENGTH])
            if isinstance(message, Message) and isinstance(message.content, RecordDict):
                return message.content
        except ReplyRefusedError:
            raise
        except Exception as error:  # Flower's decoders raise whatever the bytes lead them to
            raise ReplyRefusedError(f"the reply cannot be decoded ({type(error).__name__})") from error
        raise ReplyRefusedError("the reply is not a message")

    def _decoded_weight(self, object_id: str, levels: int, known: dict[str, int]) -> int:
        if object_id not in known:
            if levels == 0:
                raise ReplyRefusedError("the reply is nested too deeply")
            content = self._contents[object_id]
            children = (self._decoded_weight(child, levels - 1, known) for child in _references(content))
            known[object_id] = _weight(content) + sum(children)
        return known[object_id]
