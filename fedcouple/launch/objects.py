"""Takes a message apart for Flower's Fleet API, which carries it as a tree of hashed objects."""

from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import InflatableObject


class Objects:
    """A message as Flower's objects, as it was when this was made.

    Flower's own walks hash every chunk anew, and copy it. Here a chunk stays a view of its array's immutable
    bytes, so a model is hashed and held once however many clients get it.
    """

    def __init__(self, message: Message) -> None:
        self._parts: dict[str, bytes | ArrayChunk] = {}
        message.metadata.__dict__["_message_id"] = message.object_id  # as Flower's grids do
        self.envelope = message_to_proto(remove_content_from_message(message))
        self.tree = self._add(message.metadata.message_id, message)

    def _add(self, object_id: str, part: InflatableObject) -> ObjectTree:
        self._parts[object_id] = part if isinstance(part, ArrayChunk) else part.deflate()
        children = [self._add(*child) for child in (part.children or {}).items()]
        return ObjectTree(object_id=object_id, children=children)

    def content(self, object_id: str) -> bytes | None:
        part = self._parts.get(object_id)
        return part.deflate() if isinstance(part, ArrayChunk) else part
