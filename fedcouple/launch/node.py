"""A client's side of Flower's Fleet API. It takes the place of a SuperNode, and listens on no port."""

import ssl
import time
from collections.abc import Callable

import httpx
from flwr.app import Message
from flwr.common.serde import run_from_proto
from flwr.proto import fleet_pb2
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
    push_object_contents_from_iterable,
)
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supercore.run import Run
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedcouple.launch.address import Address
from fedcouple.launch.credentials import ClientCredentials
from fedcouple.launch.objects import Objects

SIGNATURE_SECONDS = 10.0


class _Signer(NodeAuthHttpInterceptor):
    """Flower's signature covers only the time, so one serves for all the objects of a model."""

    _signed: tuple[float, dict[str, str]] = (float("-inf"), {})

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        signed_at, headers = self._signed
        if 0 <= time.time() - signed_at < SIGNATURE_SECONDS:
            context.request.headers.update(headers)
            return call_next(context)
        signed_at, unsigned = time.time(), set(context.request.headers)

        def keep(signed: ProtobufRequestContext) -> httpx.Response:
            self._signed = signed_at, {k: v for k, v in signed.request.headers.items() if k not in unsigned}
            return call_next(signed)

        return super().intercept(context, keep)


def fleet_client(credentials: ClientCredentials, server: Address, timeout: float) -> FleetHttpClient:
    return FleetHttpClient(
        f"https://{server}",
        interceptors=[_Signer(credentials.key, credentials.key.public_key())],
        verify=ssl.create_default_context(cafile=credentials.authority),
        timeout=timeout,
    )


class Mailbox:
    """Fetches instructions and sends replies. Its calls raise `httpx.HTTPError` when they are cut short."""

    def __init__(self, fleet: FleetHttpClient, say: Callable[[str], None]) -> None:
        self._fleet, self._say = fleet, say
        self._run: Run | None = None
        self._unsent: Objects | None = None

    def answer_next(self, respond: Callable[[Message, Run], Message]) -> bool:
        """Wait for an instruction and answer it. False if the server had none."""
        offer = self._fleet.PullMessages(fleet_pb2.PullMessagesRequest())
        if not offer.messages_list:
            return False
        asked, tree = offer.messages_list[0].metadata, offer.message_object_trees[0]
        node = Node(node_id=asked.dst_node_id)
        # After a break in the upload the reply is sent again: making it twice would change the node's state.
        if not (self._unsent and self._unsent.envelope.metadata.reply_to_message_id == tree.object_id):
            self._unsent = None
            if self._run is None or self._run.run_id != asked.run_id:
                self._run = run_from_proto(self._fleet.GetRun(GetRunRequest(run_id=asked.run_id)).run)
            pull = make_pull_object_fn_protobuf(self._fleet.PullObject, node, asked.run_id)
            try:
                message = pull_and_inflate_object_from_tree(tree, pull, lambda _: None, return_type=Message)
            except ObjectPullError:  # the server has withdrawn it
                return True
            message.metadata.__dict__["_message_id"] = tree.object_id
            self._unsent = Objects(respond(message, self._run))
        if not self._send(self._unsent, node):
            self._say(
                "The server did not take the reply. It was late or too large, or this client is banned."
            )
        self._unsent = None
        return True

    def _send(self, reply: Objects, node: Node) -> bool:
        request = fleet_pb2.PushMessagesRequest(
            messages_list=[reply.envelope], message_object_trees=[reply.tree]
        )
        session = self._fleet.PushMessages(request)
        push = make_push_object_fn_protobuf(self._fleet.PushObject, node, 0, session.session_id)
        try:
            push_object_contents_from_iterable(
                ((name, reply.content(name) or b"") for name in session.objects_to_push), push
            )
        except ObjectPushError:
            return False
        return bool(session.session_id)
