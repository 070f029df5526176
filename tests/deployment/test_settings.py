"""What `server` and `client` make of their arguments before they start anything."""

import pytest

from fedcouple.client.deployed import site_app
from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address
from fedcouple.launch.credentials import create_credentials
from fedcouple.launch.processes import free_port
from fedcouple.launch.server import prepare_job
from fedcouple.launch.serving import Deployment
from fedcouple.launch.sizing import sized
from fedcouple.settings import load_config


def prepare(overrides, credentials, out, **options):
    return prepare_job(
        "digits", overrides, Deployment(credentials, Address("localhost", 1), None, out, **options)
    )


def size(source, *overrides, enrolled=6):
    federation = load_config(str(source), sized(str(source), overrides, enrolled)).federation
    return federation.clients, federation.per_round


def test_a_preset_is_fitted_to_the_credentials():
    assert size("digits") == (6, 6)
    assert size("digits", enrolled=50) == (50, 10)


def test_numbers_that_the_user_wrote_stand(tmp_path):
    assert size("digits", "federation.clients=3") == (3, 3)
    assert size("digits", "federation.per-round=2") == (6, 2)
    (tmp_path / "own.toml").write_text("[federation]\nclients = 20\n")
    assert size(tmp_path / "own.toml") == (20, 10)
    with pytest.raises(FedcoupleError, match=r"federation\.clients"):
        size("digits", "federation.clients=many")


def test_a_run_resumes_after_a_client_was_enrolled(tmp_path):
    credentials = create_credentials(tmp_path / "keys", 2, ["localhost"])
    job = prepare([], credentials, tmp_path / "run")
    credentials.enrol(tmp_path / "keys")
    assert prepare([], credentials, tmp_path / "run", resume=True) == job


@pytest.mark.parametrize(
    ("overrides", "out", "message"),
    [
        (["federation.exclude=client-9"], "run", "no client is called 'client-9'"),
        ([], "keys/server/ca.crt/run", "Cannot create the run folder"),
        ([], "keys", "already exists"),
    ],
)
def test_a_server_refuses_to_start(tmp_path, overrides, out, message):
    credentials = create_credentials(tmp_path / "keys", 2, ["localhost"])
    with pytest.raises(FedcoupleError, match=message):
        prepare(overrides, credentials, tmp_path / out)
    assert not (tmp_path / "run").exists()


def test_a_port_in_use_is_named():
    address = Address("127.0.0.1", free_port())
    with address.listen(), pytest.raises(FedcoupleError, match=f"Cannot listen on {address}"):
        address.listen()


@pytest.mark.parametrize(
    ("overrides", "part", "message"),
    [
        ([], 30, "no partition 30"),
        ([], -1, "no partition -1"),
        (["data.path=missing"], None, "does not exist"),
    ],
)
def test_a_client_refuses_to_start(overrides, part, message):
    with pytest.raises(FedcoupleError, match=message):
        site_app(load_config("digits", overrides), 0, part, False, print)
