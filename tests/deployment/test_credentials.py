import json
import stat

import pytest

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address
from fedcouple.launch.credentials import ClientCredentials, ServerCredentials, create_credentials


@pytest.fixture
def server(tmp_path):
    return create_credentials(tmp_path, 2, ["example.org"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_file_is_private(server, tmp_path):
    assert sorted(path.name for path in tmp_path.iterdir()) == ["client-0", "client-1", "server"]
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_each_folder_holds_one_private_key_of_its_own(server, tmp_path):
    keys = {path: content for path, content in contents(tmp_path).items() if b"PRIVATE KEY" in content}
    assert sorted(path.parent.name for path in keys) == ["client-0", "client-1", "server"]
    assert len(set(keys.values())) == 3


def test_nothing_is_written_when_any_folder_is_in_use(tmp_path):
    (tmp_path / "client-1").mkdir()
    (tmp_path / "client-1" / "client.key").write_text("mine")
    with pytest.raises(FedcoupleError, match="client-1 already exists"):
        create_credentials(tmp_path, 2, ["example.org"])
    assert contents(tmp_path) == {tmp_path / "client-1" / "client.key": b"mine"}


@pytest.mark.parametrize(
    ("clients", "host", "message"),
    [(0, "a", "number of clients"), (1, "a:9092", "port"), (1, "", "host name"), (1, "0.0.0.0", "dial")],
)
def test_bad_arguments_write_nothing(tmp_path, clients, host, message):
    with pytest.raises(FedcoupleError, match=message):
        create_credentials(tmp_path / "keys", clients, [host])
    assert not (tmp_path / "keys").exists()


def test_a_revoked_name_is_never_given_out_again(server, tmp_path):
    server.revoke("client-1")
    added = ClientCredentials(server.enrol(tmp_path))
    assert (added.name, added.index) == ("client-2", 2)
    assert (list(server.enrolled()), list(server.revoked())) == (["client-0", "client-2"], ["client-1"])
    with pytest.raises(FedcoupleError, match="is taken"):
        server.enrol(tmp_path / "elsewhere", "client-1")


@pytest.mark.parametrize("name", ["../up", "server", "a b"])
def test_a_name_cannot_reach_another_folder(server, tmp_path, name):
    before = contents(tmp_path)
    with pytest.raises(FedcoupleError):
        server.enrol(tmp_path, name)
    with pytest.raises(FedcoupleError, match="No enrolled client"):
        server.revoke(name)
    assert contents(tmp_path) == before


def test_the_wrong_folder_is_named_as_such(server, tmp_path):
    with pytest.raises(FedcoupleError, match="a server's credentials, not a client's"):
        ClientCredentials(tmp_path / "server")
    with pytest.raises(FedcoupleError, match="Give DIR/server"):
        ServerCredentials(tmp_path)


def test_a_later_format_and_a_damaged_key_are_refused(server, tmp_path):
    (tmp_path / "server" / "credentials.json").write_text(json.dumps({"format": 2, "role": "server"}))
    with pytest.raises(FedcoupleError, match="has format 2"):
        ServerCredentials(tmp_path / "server")
    (tmp_path / "client-0" / "client.key").write_text("damaged")
    with pytest.raises(FedcoupleError, match="Cannot read the credentials"):
        ClientCredentials(tmp_path / "client-0")


@pytest.mark.parametrize("text", ["example.org:9092", "10.0.0.1:1", "[::1]:9092"])
def test_an_address_reads_back_as_written(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["example.org", ":9092", "a:0", "a:70000", "https://a:1", "a:1/b", "::1:9"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(FedcoupleError, match="HOST:PORT"):
        Address.parse(text)
