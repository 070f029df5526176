"""Runs a SuperNode's tasks in this process, in the place of `flower-superexec`.

Flower's executor starts Python and imports torch for each message, then runs whatever app the server sent.
This one keeps the data loaded and runs only the ClientApp that it is given.
"""

import contextlib
import threading
import time

import httpx
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import context_from_proto
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PushTaskOutputRequest,
    SendTaskHeartbeatRequest,
)
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, RuntimeVersionHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import push_message

from fedcouple.errors import FedcoupleError

POLL_SECONDS = 0.15  # a SuperNode looks for the reply every 0.5 s, so asking more often gains little
HAND_OVER_SECONDS = 1.0  # for it to pass a last reply on
_CUT_SHORT = (httpx.HTTPError, ObjectPullError, ObjectPushError)


def _connect(port: int, *interceptors: ProtobufClientInterceptor) -> RuntimeHttpClient:
    version = RuntimeVersionHttpInterceptor(component_name="flwr-clientapp")
    return RuntimeHttpClient(f"http://127.0.0.1:{port}", interceptors=[version, *interceptors], verify=False)


def _receive(runtime: RuntimeHttpClient) -> tuple[Message, Context]:
    context = context_from_proto(runtime.PullTaskInput(PullTaskInputRequest()).context)
    while not (trees := runtime.PullMessages(PullAppMessagesRequest()).message_object_trees):
        pass  # the SuperNode stores the message just after it announces the task
    node = Node(node_id=context.node_id)
    message = pull_and_inflate_object_from_tree(
        trees[0],
        make_pull_object_fn_protobuf(runtime.PullObject, node, context.run_id),
        make_confirm_message_received_fn_protobuf(runtime.ConfirmMessageReceived, node, context.run_id),
        return_type=Message,
        max_tries_per_object=None,
        initial_backoff=0.02,  # the model may still be on its way; Flower's default waits a whole second
        backoff_cap=0.25,
    )
    message.metadata.__dict__["_message_id"] = trees[0].object_id  # as Flower's executor does
    return message, context


def _run_task(app: ClientApp, runtime: RuntimeHttpClient) -> None:
    def beat() -> bool:
        with contextlib.suppress(httpx.HTTPError):
            return bool(runtime.SendTaskHeartbeat(SendTaskHeartbeatRequest()).success)
        return False

    heartbeat = HeartbeatSender(beat)
    heartbeat.start()
    try:
        message, context = _receive(runtime)
        try:
            reply = app(message, context)
        except Exception as error:
            # The text may quote the site's files, so only its kind leaves the site.
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"training raised {type(error).__name__}")
            with contextlib.suppress(*_CUT_SHORT):
                push_message(runtime, Message(failure, reply_to=message), context)
                time.sleep(HAND_OVER_SECONDS)
            raise FedcoupleError(f"Training failed: {error}") from error
        push_message(runtime, reply, context)
        runtime.PushTaskOutput(PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))
    finally:
        heartbeat.stop()


def serve(app: ClientApp, port: int, stop: threading.Event) -> None:
    """Work for the SuperNode on `port`, which may come and go, until `stop` is set or training fails."""
    request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
    with _connect(port) as supernode:
        while not stop.wait(POLL_SECONDS):
            # The server offers an unanswered instruction again, so a task that is cut short is not lost.
            with contextlib.suppress(*_CUT_SHORT):
                if token := supernode.AcquireTask(request).token:
                    with _connect(port, RuntimeTokenHttpInterceptor(token)) as runtime:
                        _run_task(app, runtime)
