"""The SuperLink's Fleet API on loopback, called with a client's own signature."""

import asyncio
import ssl
from pathlib import Path

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MAX_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from google.protobuf.message import Message as Proto

from fedcouple.launch.gateway.signatures import Signature

FLEET_PREFIX = "/v1/fleet/"


def connect(port: int, authority: Path) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=f"https://127.0.0.1:{port}{FLEET_PREFIX}",
        verify=ssl.create_default_context(cafile=authority),
        headers={"content-type": PROTOBUF_MEDIA_TYPE},
        # The SuperLink closes a connection after 5 idle seconds, and a call must not race with that.
        limits=httpx.Limits(max_connections=16, keepalive_expiry=2),
        timeout=120,
        trust_env=False,
    )


def _deflate(message: Message, node: Node) -> tuple[fleet_pb2.PushMessagesRequest, dict[str, bytes]]:
    with no_object_id_recompute():
        envelope = message_to_proto(remove_content_from_message(message))
        envelope.metadata.message_id = message.object_id
        request = fleet_pb2.PushMessagesRequest(
            node=node, messages_list=[envelope], message_object_trees=[get_object_tree(message)]
        )
        return request, {name: part.deflate() for name, part in get_all_nested_objects(message).items()}


class Upstream:
    """One node's calls. They raise `httpx.HTTPError`."""

    def __init__(self, http: httpx.AsyncClient, node_id: int, signature: Signature) -> None:
        self._http = http
        self.node = Node(node_id=node_id)
        self.signature = signature

    async def call(self, route: str, request: Proto) -> bytes:
        body = request.SerializeToString()
        response = await self._http.post(route, content=body, headers=self.signature.headers)
        return response.raise_for_status().content

    async def keep_online(self) -> None:
        """The gateway judges who is present. Unlike activation, this also admits a node that was killed."""
        beat = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=HEARTBEAT_MAX_INTERVAL
        )
        await self.call("send-node-heartbeat", beat)

    async def pull_instruction(self) -> fleet_pb2.PullMessagesResponse:
        answer = await self.call("pull-messages", fleet_pb2.PullMessagesRequest(node=self.node))
        return fleet_pb2.PullMessagesResponse.FromString(answer)

    async def push_reply(self, reply: Message) -> None:
        request, contents = await asyncio.to_thread(_deflate, reply, self.node)
        session = fleet_pb2.PushMessagesResponse.FromString(await self.call("push-messages", request))
        for object_id in dict.fromkeys(session.objects_to_push):
            part = message_pb2.PushObjectRequest(
                node=self.node,
                run_id=reply.metadata.run_id,
                session_id=session.session_id,
                object_id=object_id,
                object_content=contents.pop(object_id),
            )
            await self.call("push-object", part)

    async def release(self, instruction: Message) -> None:
        """Let the SuperLink free an instruction's copy of the model."""
        receipt = message_pb2.ConfirmMessageReceivedRequest(
            node=self.node,
            run_id=instruction.metadata.run_id,
            message_object_id=instruction.metadata.message_id,
        )
        await self.call("confirm-message-received", receipt)
