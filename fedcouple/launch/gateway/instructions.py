"""An instruction as clients download it, and the reply that the ServerApp waits for."""

import secrets
import time
from concurrent.futures import Future

from flwr.app import Error, Message, RecordDict
from flwr.common.serde import message_from_proto
from flwr.proto.fleet_pb2 import PullMessagesResponse

from fedcouple.launch.gateway.uploads import Upload
from fedcouple.launch.objects import Objects


class Instruction:
    """It is offered until it is answered, so a client that restarts gets it again."""

    def __init__(self, message: Message, quota: int, seconds: float) -> None:
        self.objects = Objects(message)
        self.offer = PullMessagesResponse(
            messages_list=[self.objects.envelope], message_object_trees=[self.objects.tree]
        )
        self.id, self.node_id = message.metadata.message_id, message.metadata.dst_node_id
        self.quota = quota
        self.upload: Upload | None = None
        self.reply: Future[Message] = Future()
        self._due_at = time.monotonic() + seconds

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._due_at

    def answer(self, outcome: RecordDict | Error) -> None:
        """The reply gets the instruction's metadata, so no client speaks for another."""
        reply = Message(outcome, reply_to=message_from_proto(self.objects.envelope))
        reply.metadata.__dict__["_message_id"] = secrets.token_hex(32)
        self.reply.set_result(reply)
