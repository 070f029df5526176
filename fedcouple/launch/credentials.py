"""The folders that `fedcouple init` writes: one for the server, one for each client."""

import contextlib
import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

from fedcouple.config import MAX_CLIENTS
from fedcouple.errors import FedcoupleError
from fedcouple.launch.certificates import issue_server_identity, new_key

FORMAT = 1
MANIFEST = "credentials.json"
AUTHORITY = "ca.crt"
CLIENT_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, UnsupportedAlgorithm) as error:
        raise FedcoupleError(f"{failure}: {error}") from error


def _require_unused(folder: Path) -> None:
    # An empty folder is fine: it may be a container's volume.
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedcoupleError(f"{folder} already exists, and credentials are never overwritten.")


def _write_private(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    for name, content in files.items():
        with os.fdopen(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)


def _manifest(role: str, **entries: str | int) -> bytes:
    return json.dumps({"format": FORMAT, "role": role, **entries}, indent=2).encode() + b"\n"


def _read_manifest(folder: Path, role: str) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        example = "server" if role == "server" else "client-0"
        raise FedcoupleError(f"{folder} holds no credentials. Give DIR/{example}, from `fedcouple init DIR`.")
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] != FORMAT:
        raise FedcoupleError(f"{folder} has format {manifest['format']}; this version reads format {FORMAT}.")
    if manifest["role"] != role:
        raise FedcoupleError(f"{folder} holds a {manifest['role']}'s credentials, not a {role}'s.")
    return manifest


class ClientCredentials:
    def __init__(self, folder: Path) -> None:
        self.authority = folder.absolute() / AUTHORITY
        self.key_file = folder.absolute() / "client.key"
        with _explained(f"Cannot read the credentials in {folder}"):
            manifest = _read_manifest(folder, "client")
            self.name = str(manifest["name"])
            self.index = int(manifest["index"])
            self.federation_size = int(manifest["clients"])  # when this client was enrolled
            ssl.create_default_context(cafile=self.authority)
            key = load_ssh_private_key(self.key_file.read_bytes(), password=None)
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError(f"{self.key_file.name} is not an ECDSA key")
            self.key = key


class ServerCredentials:
    """The server's certificate and the clients' public keys. It holds no client's private key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.authority = self.folder / AUTHORITY
        self.certificate = self.folder / "server.crt"
        self.key_file = self.folder / "server.key"
        with _explained(f"Cannot read the credentials in {folder}"):
            _read_manifest(folder, "server")
            ssl.create_default_context(cafile=self.authority).load_cert_chain(self.certificate, self.key_file)

    def _keys(self, kind: str) -> dict[str, bytes]:
        keys = {}
        for file in sorted((self.folder / kind).glob("*.pub")):
            with contextlib.suppress(FileNotFoundError):  # revoked since the listing
                keys[file.stem] = file.read_bytes()
        return keys

    def enrolled(self) -> dict[str, bytes]:
        """Each client's public key, in the PEM form that Flower sends with a request."""
        return self._keys("clients")

    def revoked(self) -> dict[str, bytes]:
        return self._keys("revoked")

    def enrol(self, parent: Path, name: str | None = None) -> Path:
        """Let one more client in, and write its folder under `parent`."""
        taken = self.enrolled() | self.revoked()
        name = name or f"client-{len(taken)}"
        if not CLIENT_NAME.fullmatch(name):
            raise FedcoupleError(f"{name!r} is not a client name: use up to 64 letters, digits, - _ and .")
        if name in taken:
            raise FedcoupleError(f"The name {name} is taken. Evidence is kept by name, so none is reused.")
        with _explained(f"Cannot enrol {name}"):
            _require_unused(parent / name)
            self._write_client(parent / name, index=len(taken), federation_size=len(taken) + 1)
        return parent / name

    def _write_client(self, folder: Path, index: int, federation_size: int) -> None:
        key = new_key()
        files = {
            AUTHORITY: self.authority.read_bytes(),
            "client.key": key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
            MANIFEST: _manifest("client", name=folder.name, index=index, clients=federation_size),
        }
        _write_private(folder, files)
        public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        _write_private(self.folder / "clients", {f"{folder.name}.pub": public})

    def revoke(self, name: str) -> None:
        if name not in self.enrolled():
            raise FedcoupleError(f"No enrolled client is called {name}; see {self.folder / 'clients'}.")
        with _explained(f"Cannot revoke {name}"):
            (self.folder / "revoked").mkdir(mode=0o700, exist_ok=True)
            (self.folder / "clients" / f"{name}.pub").rename(self.folder / "revoked" / f"{name}.pub")


def create_credentials(parent: Path, clients: int, hosts: Sequence[str]) -> ServerCredentials:
    """Write `parent/server` and `parent/client-0`, `parent/client-1`, ..."""
    if not 1 <= clients <= MAX_CLIENTS:
        raise FedcoupleError(f"The number of clients must be from 1 to {MAX_CLIENTS}, not {clients}.")
    identity = issue_server_identity(hosts)
    client_folders = [parent / f"client-{index}" for index in range(clients)]
    with _explained(f"Cannot write credentials to {parent}"):
        for folder in (parent / "server", *client_folders):
            _require_unused(folder)
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = {
            AUTHORITY: identity.authority,
            "server.crt": identity.certificate,
            "server.key": identity.key,
            MANIFEST: _manifest("server"),
        }
        _write_private(parent / "server", files)
        server = ServerCredentials(parent / "server")
        for index, folder in enumerate(client_folders):
            server._write_client(folder, index, clients)
    return server
