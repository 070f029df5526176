"""A private certificate authority and the one server certificate that it signs."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedcouple.errors import FedcoupleError

LIFETIME = timedelta(days=3650)
LOOPBACK = ("localhost", "127.0.0.1")  # the server's own processes check the certificate too
HOST_NAME = re.compile(r"(?!-)[\w-]{1,63}(\.(?!-)[\w-]{1,63})*", re.ASCII)


@dataclass(frozen=True)
class ServerIdentity:
    """PEM files. The authority's key is thrown away, so nobody can sign a second server."""

    authority: bytes
    certificate: bytes
    key: bytes


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        if HOST_NAME.fullmatch(host):
            return x509.DNSName(host)
        raise FedcoupleError(f"{host!r} is not a host name or IP address. Leave out any port.") from None
    if address.is_unspecified:
        raise FedcoupleError(f"Clients cannot dial {host}. Give the name or address that they will use.")
    return x509.IPAddress(address)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def issue_server_identity(hosts: Sequence[str]) -> ServerIdentity:
    names = [_alternative_name(host) for host in dict.fromkeys([*hosts, *LOOPBACK])]
    authority_key, server_key = new_key(), new_key()
    authority_name = _name(f"fedcouple authority {secrets.token_hex(4)}")

    def sign(subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        is_authority = key is authority_key
        usage = x509.KeyUsage(
            digital_signature=not is_authority,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder(authority_name, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + LIFETIME)
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
            .add_extension(usage, critical=True)
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    return ServerIdentity(
        authority=sign(authority_name, authority_key),
        certificate=sign(
            _name("fedcouple server"),
            server_key,
            x509.SubjectAlternativeName(names),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        ),
        key=server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )
