"""The gateway over TLS on loopback. The test plays the ServerApp and each client."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, message_pb2, run_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.task_identity import TaskIdentity

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address, bypass_proxy
from fedcouple.launch.client import Site, take_part
from fedcouple.launch.credentials import ClientCredentials, create_credentials
from fedcouple.launch.gateway import fleet, members
from fedcouple.launch.gateway.grid import GatewayGrid
from fedcouple.launch.gateway.service import Gateway
from fedcouple.launch.node import Mailbox, fleet_client
from fedcouple.launch.presence import BUILT_IN
from fedcouple.launch.processes import free_port
from fedcouple.launch.server import COMPONENTS
from tests.deployment.harness import wait_until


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
        bypass_proxy("127.0.0.1")
        stack.callback(setattr, TaskIdentity, "run_id", TaskIdentity.run_id)
        app = {
            "app_id": BUILT_IN,
            "version": "1.0",
            "components": COMPONENTS,
            "run_config": {},
            "series_id": 1,
        }
        self.gateway = Gateway(self.address.listen(), self.credentials, self.notices.append, **app)
        self.attendance = stack.enter_context(self.gateway).attendance
        self.grid = GatewayGrid(self.gateway)

    def enrol(self):
        credentials = ClientCredentials(self.credentials.enrol(self.folder))
        wait_until(lambda: credentials.name in self.attendance().enrolled)
        return ScriptedNode(self, credentials)

    def instruct(self, node, deadline=60):
        """The instruction as the node receives it, from a poll that was waiting for it."""
        with ThreadPoolExecutor(1) as thread:
            poll = thread.submit(node.poll)
            wait_until(lambda: node.presence() == "idle")
            self.grid.push_messages([Message(model(0), node.id, "train", group_id="nonce", ttl=deadline)])
            return poll.result()

    def reply_to(self, instruction):
        return wait_until(lambda: self.grid.pull_messages([instruction.metadata.message_id]))[0]


class ScriptedNode:
    def __init__(self, server, credentials):
        self.credentials = credentials
        self.name = credentials.name
        self.fleet = fleet_client(credentials, server.address, 30)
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
    assert not node.can_download(instruction)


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
    assert not server.grid.pull_messages([instruction.metadata.message_id])
    wait_until(lambda: node.name not in server.attendance().present, timeout=10)
    assert "missed the deadline" in server.reply_to(instruction).error.reason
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


def test_instructions_to_one_client_wait_their_turn_and_stay_as_they_were_pushed(server):
    node = server.enrol()
    node.send(Message(model(1), reply_to=server.instruct(node)))
    content, ids = RecordDict({"config": ConfigRecord()}), []
    for step in range(3):
        content["config"]["step"] = step
        ids += server.grid.push_messages([Message(content, node.id, "query")])
    mailbox = Mailbox(node.fleet, print)
    for _ in ids:
        mailbox.answer_next(lambda message, _: Message(message.content, reply_to=message))
    assert [reply.content["config"]["step"] for reply in server.grid.pull_messages(ids)] == [0, 1, 2]


def test_the_first_pull_after_a_push_waits_for_the_reply(server, monkeypatch):
    monkeypatch.setattr("fedcouple.launch.gateway.grid.POLL_SECONDS", 60)
    node = server.enrol()
    instruction = server.instruct(node)
    with ThreadPoolExecutor(1) as thread:
        pulled = thread.submit(server.grid.pull_messages, [instruction.metadata.message_id])
        node.send(Message(model(1), reply_to=instruction))
        (reply,) = pulled.result()
    assert reply.metadata.reply_to_message_id == instruction.metadata.message_id


def test_a_reply_whose_upload_breaks_is_sent_again_but_not_made_again(server, monkeypatch):
    node, made = server.enrol(), []
    instruction, mailbox = server.instruct(node), Mailbox(node.fleet, print)

    def respond(message, _):
        made.append(message)
        return Message(model(len(made)), reply_to=message)

    def break_off(_):
        raise httpx.WriteError("reset")

    with monkeypatch.context() as patch, pytest.raises(httpx.WriteError):
        patch.setattr(node.fleet, "PushObject", break_off)
        mailbox.answer_next(respond)
    mailbox.answer_next(respond)
    assert value_of(server.reply_to(instruction)) == len(made) == 1


def test_a_ban_ends_the_wait_for_a_client_and_stops_the_reply_that_it_has_sent(server):
    slow, quick = server.enrol(), server.enrol()
    instructions = [server.instruct(slow, deadline=600), server.instruct(quick)]
    assert quick.send(Message(model(1), reply_to=instructions[1]))
    server.gateway.hub.banned = {slow.name: "", quick.name: ""}
    assert all("banned by the operator" in server.reply_to(asked).error.reason for asked in instructions)


def join(credentials, address, app_id=BUILT_IN, **options):
    site = Site(lambda: None)
    site.app_id = app_id
    take_part(site, credentials, address, print, **options)


def test_a_client_with_another_app_or_without_patience_says_so(server):
    credentials = server.enrol().credentials
    with pytest.raises(FedcoupleError, match="runs the built-in task, but this client runs 'me/mine'"):
        join(credentials, server.address, "me/mine")
    with pytest.raises(FedcoupleError, match="has been away for 1 s"):
        join(credentials, Address("127.0.0.1", free_port()), patience=1)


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
    node.fleet = fleet_client(node.credentials, server.address, 30)  # it has no signature yet
    late = datetime.now(UTC) - timedelta(hours=1)
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: late)
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        node.presence()
    assert "s behind the server's" in refusal.value.response.text
