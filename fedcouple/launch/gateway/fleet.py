"""The Fleet routes that clients may call. A request's path is never passed on, so no other can be reached."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import httpx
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
from fedcouple.launch.gateway.upstream import FLEET_PREFIX
from fedcouple.launch.presence import CURRENT_RUN, Presence

HOLD_SECONDS = 20.0  # a SuperNode gives up on a request after 30
MAX_OPEN_REQUESTS = 8  # for each key; an honest client has at most 4
SMALL_BODY = 4096


class Call(NamedTuple):
    hub: Hub
    member: Member
    message: Any
    request: Request


Answer: TypeAlias = Proto | bytes | Response


async def _activate(call: Call) -> Answer:
    await call.member.upstream.keep_online()
    return fleet_pb2.ActivateNodeResponse(node_id=call.member.upstream.node.node_id)


async def _deactivate(call: Call) -> Answer:
    await call.member.leave("has disconnected")
    return fleet_pb2.DeactivateNodeResponse()


async def _heartbeat(call: Call) -> Answer:
    await call.member.upstream.keep_online()
    return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)


async def _get_run(call: Call) -> Answer:
    member = call.member
    if call.message.run_id != CURRENT_RUN:
        return await member.upstream.call("get-run", call.message)
    if call.hub.run_ended:
        member.knows_run_ended = True
    presence = Presence.IDLE if member.open_polls else Presence.BUSY if member.present else Presence.ABSENT
    status = run_pb2.RunStatus(
        status=Status.FINISHED if member.knows_run_ended else Status.RUNNING,
        sub_status=presence,
        details=str(member.upstream.node.node_id),
    )
    return run_pb2.GetRunResponse(run=run_pb2.Run(status=status))


async def _get_fab(call: Call) -> Answer:
    return await call.member.upstream.call("get-fab", call.message)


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
        await member.leave("has disconnected")
    if member.assignment:
        return member.assignment.offer
    if Signature.read(call.request.headers).age < MAX_AGE - 2 * HOLD_SECONDS:
        return RedirectResponse(f"{FLEET_PREFIX}pull-messages")  # the node asks again at once
    return fleet_pb2.PullMessagesResponse()


async def _pull_object(call: Call) -> Answer:
    assignment = call.member.assignment
    if assignment and call.message.object_id in assignment.object_ids:
        return await call.member.upstream.call("pull-object", call.message)
    return message_pb2.PullObjectResponse(object_found=False)


async def _confirm_message_received(_: Call) -> Answer:
    """Not passed on: the SuperLink would delete whichever message the client names."""
    return message_pb2.ConfirmMessageReceivedResponse()


async def _push_messages(call: Call) -> Answer:
    """Collect the reply here. At the SuperLink, half a reply would block the ServerApp past the deadline."""
    assignment = call.member.assignment
    replies, trees = call.message.messages_list, call.message.message_object_trees
    if not (assignment and replies and trees and replies[0].metadata.reply_to_message_id == assignment.id):
        return fleet_pb2.PushMessagesResponse()  # late, or for another client's instruction
    assignment.upload = Upload(trees[0], assignment.quota)
    return fleet_pb2.PushMessagesResponse(objects_to_push=assignment.upload.missing, session_id=assignment.id)


async def _push_object(call: Call) -> Answer:
    assignment = call.member.assignment
    if not (assignment and assignment.upload and call.message.session_id == assignment.id):
        return message_pb2.PushObjectResponse(stored=False)
    try:
        assignment.upload.add(call.message.object_id, call.message.object_content)
    except ReplyRefusedError as refusal:
        await call.member.refuse(str(refusal))
        return message_pb2.PushObjectResponse(stored=False)
    if not assignment.upload.missing:
        await call.member.accept(assignment.upload)
    return message_pb2.PushObjectResponse(stored=True)


class Endpoint(NamedTuple):
    answer: Callable[[Call], Awaitable[Answer]]
    request_type: type[Proto]
    max_body: int = SMALL_BODY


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
    "push-messages": Endpoint(_push_messages, fleet_pb2.PushMessagesRequest, 1 << 20),
    "push-object": Endpoint(
        _push_object, message_pb2.PushObjectRequest, FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE + SMALL_BODY
    ),
}


async def _read_message(request: Request, endpoint: Endpoint, member: Member) -> Any:
    body = bytearray()
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as patience:
            async for piece in request.stream():
                patience.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
                body += piece
                if len(body) > endpoint.max_body:
                    raise HTTPException(413, "the request is too large")
        return endpoint.request_type.FromString(bytes(body))
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(503, "the request was cut off") from None
    except DecodeError:
        raise HTTPException(400, "the request cannot be decoded") from None
    except HTTPException:
        await member.refuse(TOO_LARGE)
        raise


def _require_own_node(message: Any, member: Member) -> None:
    """Turns away a SuperNode that joined before the server's restart, so that it joins afresh."""
    claimed = message.node.node_id if hasattr(message, "node") else getattr(message, "node_id", 0)
    if claimed not in (0, member.upstream.node.node_id):
        raise HTTPException(401, "the node id does not belong to this key")


def fleet_app(hub: Hub) -> Starlette:
    async def respond(request: Request) -> Response:
        endpoint = ENDPOINTS.get(request.path_params["route"])
        if endpoint is None:
            raise HTTPException(404)
        try:
            member = await hub.identify(Signature.read(request.headers))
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
        except httpx.HTTPStatusError as error:
            raise HTTPException(error.response.status_code, "the SuperLink refused the request") from None
        except httpx.HTTPError:
            raise HTTPException(503, "the SuperLink does not answer") from None
        finally:
            member.open_requests -= 1
        if isinstance(answer, Response):
            return answer
        body = answer if isinstance(answer, bytes) else answer.SerializeToString()
        return Response(body, media_type=PROTOBUF_MEDIA_TYPE)

    app = Starlette(routes=[Route(FLEET_PREFIX + "{route}", respond, methods=["POST"])])
    app.router.redirect_slashes = False
    return app
