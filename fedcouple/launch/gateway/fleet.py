"""The routes of Flower's Fleet API that clients need. The server has no others."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE, Status
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from fedcouple.launch.gateway.hub import Hub
from fedcouple.launch.gateway.members import SILENCE_SECONDS, Member
from fedcouple.launch.gateway.signatures import MAX_AGE, Signature
from fedcouple.launch.gateway.uploads import TOO_LARGE, ReplyRefusedError, Upload
from fedcouple.launch.presence import CURRENT_RUN, Presence

FLEET_PREFIX = "/v1/fleet/"
HOLD_SECONDS = 20.0  # a SuperNode gives up on a request after 30
MAX_OPEN_REQUESTS = 8  # for each key; an honest client has at most 4
SMALL_BODY = 4096
LARGEST_OBJECT = 32 << 20  # only arrays travel in chunks


class Call(NamedTuple):
    hub: Hub
    member: Member
    message: Any
    request: Request


type Answer = Proto | Response


async def _activate(call: Call) -> Answer:
    return fleet_pb2.ActivateNodeResponse(node_id=call.member.node_id)


async def _deactivate(call: Call) -> Answer:
    call.member.leave("has disconnected")
    return fleet_pb2.DeactivateNodeResponse()


async def _heartbeat(_: Call) -> Answer:
    return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)


async def _get_run(call: Call) -> Answer:
    member, run = call.member, call.hub.run
    if call.message.run_id != CURRENT_RUN:
        return run_pb2.GetRunResponse(run=run)
    if call.hub.run_ended:
        member.knows_run_ended = True
    presence = Presence.IDLE if member.open_polls else Presence.BUSY if member.present else Presence.ABSENT
    status = run_pb2.RunStatus(
        status=Status.FINISHED if member.knows_run_ended else Status.RUNNING, sub_status=presence
    )
    return run_pb2.GetRunResponse(run=run_pb2.Run(fab_id=run.fab_id, status=status))


async def _get_fab(call: Call) -> Answer:
    return fab_pb2.GetFabResponse(fab=call.hub.fab)


async def _pull_messages(call: Call) -> Answer:
    """Hold the request until there is work, because an empty answer puts a SuperNode to sleep for 3 s."""
    member = call.member
    member.arrive()
    work = asyncio.create_task(member.has_work.wait())
    hang_up = asyncio.ensure_future(call.request.receive())
    member.open_polls += 1
    try:
        done, _ = await asyncio.wait({work, hang_up}, timeout=HOLD_SECONDS, return_when="FIRST_COMPLETED")
    finally:
        member.open_polls -= 1
        work.cancel()
        hang_up.cancel()
    if hang_up in done and not member.open_polls:
        member.leave("has disconnected")
    if member.instruction:
        return member.instruction.offer
    if not call.hub.run_ended and Signature.read(call.request.headers).age < MAX_AGE - 2 * HOLD_SECONDS:
        return RedirectResponse(f"{FLEET_PREFIX}pull-messages")  # the node asks again at once
    return fleet_pb2.PullMessagesResponse()


async def _pull_object(call: Call) -> Answer:
    instruction = call.member.instruction
    content = instruction.objects.content(call.message.object_id) if instruction else None
    if content is None:
        return message_pb2.PullObjectResponse(object_found=False)
    return message_pb2.PullObjectResponse(object_found=True, object_available=True, object_content=content)


async def _confirm_message_received(_: Call) -> Answer:
    return message_pb2.ConfirmMessageReceivedResponse()


async def _push_messages(call: Call) -> Answer:
    asked, replies, trees = (
        call.member.instruction,
        call.message.messages_list,
        call.message.message_object_trees,
    )
    if not (asked and replies and trees and replies[0].metadata.reply_to_message_id == asked.id):
        return fleet_pb2.PushMessagesResponse()  # late, or for another client's instruction
    asked.upload = Upload(trees[0], asked.quota)
    return fleet_pb2.PushMessagesResponse(objects_to_push=asked.upload.missing, session_id=asked.id)


async def _push_object(call: Call) -> Answer:
    asked = call.member.instruction
    if not (asked and asked.upload and call.message.session_id == asked.id):
        return message_pb2.PushObjectResponse(stored=False)
    try:
        asked.upload.add(call.message.object_id, call.message.object_content)
    except ReplyRefusedError as refusal:
        call.member.refuse(str(refusal))
        return message_pb2.PushObjectResponse(stored=False)
    if not asked.upload.missing:
        await call.member.accept(asked.upload)
    return message_pb2.PushObjectResponse(stored=True)


def _object_limit(member: Member) -> int:
    quota = member.instruction.quota if member.instruction else 0
    return max(FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE, min(quota, LARGEST_OBJECT)) + SMALL_BODY


class Endpoint(NamedTuple):
    answer: Callable[[Call], Awaitable[Answer]]
    request_type: type[Proto]
    max_body: Callable[[Member], int] = lambda _: SMALL_BODY


ENDPOINTS = {
    "activate-node": Endpoint(_activate, fleet_pb2.ActivateNodeRequest),
    "deactivate-node": Endpoint(_deactivate, fleet_pb2.DeactivateNodeRequest),
    "send-node-heartbeat": Endpoint(_heartbeat, heartbeat_pb2.SendNodeHeartbeatRequest),
    "get-run": Endpoint(_get_run, run_pb2.GetRunRequest),
    "get-fab": Endpoint(_get_fab, fab_pb2.GetFabRequest),
    "pull-messages": Endpoint(_pull_messages, fleet_pb2.PullMessagesRequest),
    "pull-object": Endpoint(_pull_object, message_pb2.PullObjectRequest),
    "confirm-message-received": Endpoint(
        _confirm_message_received, message_pb2.ConfirmMessageReceivedRequest
    ),
    "push-messages": Endpoint(_push_messages, fleet_pb2.PushMessagesRequest, lambda _: 1 << 20),
    "push-object": Endpoint(_push_object, message_pb2.PushObjectRequest, _object_limit),
}


async def _read_message(request: Request, endpoint: Endpoint, member: Member) -> Any:
    pieces, room = [], endpoint.max_body(member)
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as patience:
            async for piece in request.stream():
                patience.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
                pieces.append(piece)
                if (room := room - len(piece)) < 0:
                    raise HTTPException(413, "the request is too large")
        return endpoint.request_type.FromString(b"".join(pieces))
    except TimeoutError, ClientDisconnect:
        raise HTTPException(503, "the request was cut off") from None
    except DecodeError:
        raise HTTPException(400, "the request cannot be decoded") from None
    except HTTPException:
        member.refuse(TOO_LARGE)
        raise


def _require_own_node(message: Any, member: Member) -> None:
    claimed = message.node.node_id if hasattr(message, "node") else getattr(message, "node_id", 0)
    if claimed not in (0, member.node_id):
        raise HTTPException(401, "the node id does not belong to this key")


def fleet_app(hub: Hub) -> Starlette:
    async def respond(request: Request) -> Response:
        endpoint = ENDPOINTS.get(request.path_params["route"])
        if endpoint is None:
            raise HTTPException(404)
        try:
            member = hub.identify(Signature.read(request.headers))
        except HTTPException as refusal:
            hub.say_once(f"Refused {request.client.host if request.client else 'a peer'}: {refusal.detail}")
            raise
        if member.open_requests >= MAX_OPEN_REQUESTS:
            raise HTTPException(503, "this key has too many requests open")
        member.open_requests += 1
        try:
            message = await _read_message(request, endpoint, member)
            _require_own_node(message, member)
            answer = await endpoint.answer(Call(hub, member, message, request))
        finally:
            member.open_requests -= 1
        if isinstance(answer, Response):
            return answer
        return Response(answer.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)

    app = Starlette(routes=[Route(FLEET_PREFIX + "{route}", respond, methods=["POST"])])
    app.router.redirect_slashes = False
    return app
