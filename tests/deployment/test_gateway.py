"""The gateway in front of a real SuperLink. The test plays the ServerApp and each SuperNode."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto, run_from_proto
from flwr.proto import fleet_pb2, message_pb2, run_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.http_grid import HttpGrid

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address
from fedcouple.launch.credentials import ClientCredentials, create_credentials
from fedcouple.launch.gateway import fleet, members
from fedcouple.launch.gateway.service import Gateway
from fedcouple.launch.node import NodeKeeper, fleet_client
from fedcouple.launch.processes import Supervisor, free_port
from fedcouple.launch.server import start_superlink
from fedcouple.server.channel import GatewayChannel
from fedcouple.server.gated_grid import GatedGrid
from tests.deployment.harness import wait_until

pytestmark = pytest.mark.flower


def model(value, size=100):
    return RecordDict({"arrays": ArrayRecord([np.full(size, value, np.float32)])})


def value_of(reply):
    return reply.content["arrays"].to_numpy_ndarrays()[0][0]


class Server:
    def __init__(self, stack, folder):
        self.folder = folder
        self.credentials = create_credentials(folder, 1, ["localhost"])
        self.address = Address("127.0.0.1", free_port())
        self.notices = []
        supervisor = stack.enter_context(Supervisor())
        _, port = start_superlink(supervisor, self.credentials, {}, "--isolation", "process")
        channel_path = supervisor.home / "channel"
        gateway = Gateway(self.address.listen(), self.credentials, port, channel_path, self.notices.append)
        stack.enter_context(gateway)
        gateway.superlink.start_run({})
        self.channel = GatewayChannel(channel_path)
        self.grid = GatedGrid(self._become_server_app(stack, port), self.channel, deadline=60)

    def _become_server_app(self, stack, port):
        target = (f"127.0.0.1:{port}", False, self.credentials.authority.read_bytes())
        with RuntimeHttpClient.from_server_address(*target, []) as runtime:
            wanted = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
            token = runtime.AcquireTask(wanted).token
        runtime = RuntimeHttpClient.from_server_address(*target, [RuntimeTokenHttpInterceptor(token)])
        task = stack.enter_context(runtime).PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self._runtime = runtime
        heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(runtime))
        heartbeat.start()
        stack.callback(heartbeat.stop)
        stack.callback(setattr, TaskIdentity, "run_id", TaskIdentity.run_id)
        stack.callback(setattr, TaskIdentity, "task_id", TaskIdentity.task_id)
        TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
        grid = HttpGrid(*target, token=token)
        stack.callback(grid.close)
        grid.set_run(run_from_proto(task.run))
        return grid

    def stores(self, message):
        wanted = message_pb2.PullObjectRequest(node=Node(node_id=1), object_id=message.metadata.message_id)
        return self._runtime.PullObject(wanted).object_found

    def attendance(self):
        self.channel.catch_up()
        return self.channel.attendance

    def enrol(self):
        credentials = ClientCredentials(self.credentials.enrol(self.folder))
        wait_until(lambda: self.attendance() and credentials.name in self.attendance().enrolled)
        return ScriptedNode(self, credentials)

    def instruct(self, node, deadline=60):
        """The instruction as the node receives it, from a poll that was waiting for it."""
        with ThreadPoolExecutor(1) as thread:
            poll = thread.submit(node.poll)
            wait_until(lambda: node.presence() == "idle")
            self.grid.deadline = deadline
            self.grid.push_messages([Message(model(0), node.id, "train", group_id="nonce")])
            return poll.result()

    def reply_to(self, instruction):
        return wait_until(lambda: self.grid.pull_messages([instruction.metadata.message_id]))[0]


class ScriptedNode:
    def __init__(self, server, credentials):
        self.credentials = credentials
        self.name = credentials.name
        self.fleet = fleet_client(credentials, server.address)
        self.id = self.fleet.ActivateNode(fleet_pb2.ActivateNodeRequest()).node_id
        self.node = Node(node_id=self.id)

    def presence(self):
        return self.fleet.GetRun(run_pb2.GetRunRequest()).run.status.sub_status

    def poll(self):
        offer = self.fleet.PullMessages(fleet_pb2.PullMessagesRequest(node=self.node))
        return message_from_proto(offer.messages_list[0])

    def can_download(self, instruction):
        ids = {"run_id": instruction.metadata.run_id, "object_id": instruction.metadata.message_id}
        return self.fleet.PullObject(message_pb2.PullObjectRequest(node=self.node, **ids)).object_found

    def send(self, reply, objects=None):
        """Whether the objects were taken."""
        request = fleet_pb2.PushMessagesRequest(
            node=self.node,
            messages_list=[message_to_proto(remove_content_from_message(reply))],
            message_object_trees=[get_object_tree(reply)],
        )
        session = self.fleet.PushMessages(request).session_id
        return all(
            self.fleet.PushObject(
                message_pb2.PushObjectRequest(
                    node=self.node, session_id=session, object_id=name, object_content=part.deflate()
                )
            ).stored
            for name, part in itertools.islice(get_all_nested_objects(reply).items(), objects)
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Server(stack, tmp_path_factory.mktemp("credentials"))


def test_a_reply_carries_the_signers_identity_whatever_it_claims(server):
    node = server.enrol()
    instruction = server.instruct(node)
    reply = Message(model(1), reply_to=instruction)
    reply.metadata.__dict__.update(_src_node_id=12345, _group_id="other", _ttl=1e-9)
    assert node.send(reply)
    received = server.reply_to(instruction)
    assert (received.metadata.src_node_id, received.metadata.group_id) == (node.id, "nonce")
    assert value_of(received) == 1
    assert not server.stores(instruction) and not server.stores(received)


def test_a_client_cannot_read_delete_or_answer_anothers_instruction(server):
    honest, hostile = server.enrol(), server.enrol()
    instruction = server.instruct(honest)
    server.instruct(hostile)
    assert not hostile.can_download(instruction)
    assert not hostile.send(Message(model(666), reply_to=instruction))
    ids = {"run_id": instruction.metadata.run_id, "message_object_id": instruction.metadata.message_id}
    hostile.fleet.ConfirmMessageReceived(message_pb2.ConfirmMessageReceivedRequest(node=hostile.node, **ids))
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        hostile.fleet.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=honest.id))
    assert honest.can_download(instruction)
    assert honest.send(Message(model(1), reply_to=instruction))
    assert value_of(server.reply_to(instruction)) == 1


def test_an_oversized_reply_becomes_an_error_and_the_client_may_go_on(server):
    node = server.enrol()
    instruction = server.instruct(node)
    assert not node.send(Message(model(1, size=4_000_000), reply_to=instruction))
    assert "far larger than the model" in server.reply_to(instruction).error.reason
    instruction = server.instruct(node)
    assert node.send(Message(model(2), reply_to=instruction))
    assert value_of(server.reply_to(instruction)) == 2


def test_an_oversized_request_is_refused(server):
    node = server.enrol()
    with pytest.raises(httpx.HTTPStatusError, match="413"):
        node.fleet.ActivateNode(fleet_pb2.ActivateNodeRequest(public_key=bytes(10_000)))


def test_half_a_reply_never_blocks_the_server(server):
    node = server.enrol()
    instruction = server.instruct(node, deadline=2)
    assert node.send(Message(model(1), reply_to=instruction), objects=2)
    assert server.stores(instruction)
    assert not server.grid.pull_messages([instruction.metadata.message_id])
    wait_until(lambda: node.name not in server.attendance().present, timeout=10)
    wait_until(lambda: not server.stores(instruction), timeout=10)
    assert not server.grid.pull_messages([instruction.metadata.message_id])
    assert not node.send(Message(model(1), reply_to=instruction))


def test_a_restarted_node_keeps_its_id_and_gets_its_instruction_again(server):
    node = server.enrol()
    instruction = server.instruct(node)
    restarted = ScriptedNode(server, node.credentials)
    assert restarted.id == node.id
    assert restarted.poll().metadata.message_id == instruction.metadata.message_id
    assert restarted.can_download(instruction)


def test_a_silent_client_does_not_hold_the_round_until_its_deadline(server, monkeypatch):
    instruction = server.instruct(server.enrol(), deadline=600)
    monkeypatch.setattr(members, "SILENCE_SECONDS", 0.5)
    assert "silent" in server.reply_to(instruction).error.reason


def test_a_poll_outlasts_the_time_that_one_request_is_held(server, monkeypatch):
    monkeypatch.setattr(fleet, "HOLD_SECONDS", 0.4)
    node = server.enrol()
    with ThreadPoolExecutor(1) as thread:
        poll = thread.submit(node.poll)
        time.sleep(1.5)
        (pushed,) = server.grid.push_messages([Message(model(0), node.id, "train")])
        assert poll.result().metadata.message_id == pushed


def join(credentials, address):
    NodeKeeper(credentials, address, free_port(), print).keep(threading.Event(), threading.Event())


def test_revoking_a_key_takes_effect_in_mid_round(server):
    node = server.enrol()
    instruction = server.instruct(node)
    server.credentials.revoke(node.name)
    assert "revoked" in server.reply_to(instruction).error.reason
    with pytest.raises(FedcoupleError, match="has been revoked"):
        join(node.credentials, server.address)


def test_a_wrong_authority_and_an_unknown_key_are_named(server, tmp_path):
    create_credentials(tmp_path, 1, ["localhost"])
    with pytest.raises(FedcoupleError, match="fails the check against the CA"):
        join(ClientCredentials(tmp_path / "client-0"), server.address)
    (tmp_path / "client-0" / "ca.crt").write_bytes(server.credentials.authority.read_bytes())
    with pytest.raises(FedcoupleError, match="unknown key"):
        join(ClientCredentials(tmp_path / "client-0"), server.address)
    assert any("unknown key" in notice for notice in server.notices)


def test_a_public_key_is_no_use_without_its_private_key(server, monkeypatch):
    node = server.enrol()
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.sign_message", lambda *_: b"forged")
    with pytest.raises(FedcoupleError, match="signature does not match"):
        join(node.credentials, server.address)


def test_a_wrong_clock_is_named(server, monkeypatch):
    node = server.enrol()
    late = datetime.now(UTC) - timedelta(hours=1)
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: late)
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        node.presence()
    assert "s behind the server's" in refusal.value.response.text
