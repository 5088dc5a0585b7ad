"""A fleet's authority: the NATS operator, an account for each worker, and the issuer of the servers' certificates.

Every key but a user's is derived from one secret. So that secret and the workers' rows are the whole backup.
"""

import hmac
import secrets
from datetime import UTC, datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pinfold.protocols.fleet.join import SERVER_NAME, JoinToken
from pinfold.protocols.fleet.nkeys import Key, Role

#: The limits of one worker's account. The worker and the daemon need four connections, and a flapping network leaves
#: dead ones behind for a while.
MAX_CONNECTIONS = 64
MAX_SUBSCRIPTIONS = 1024
MAX_MESSAGE_BYTES = 2**20

#: These stand in for issue times. Servers that disagree on an account keep the later claim, so a revocation always
#: wins.
_ENROLLED, _REVOKED = 1, 2
_NO_LIMIT = -1
_SYSTEM = "system"
_AUTHORITY_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Pinfold fleet authority")])
#: RFC 5280's way to say that a certificate does not expire.
_VALID_FROM, _VALID_UNTIL = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


class Authority:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._operator = Key(Role.OPERATOR, self._derive("operator"))
        self._tls_key = Ed25519PrivateKey.from_private_bytes(self._derive("tls authority"))
        self.system_account = self._account_key(_SYSTEM).public
        #: The authority's own certificate, in PEM.
        self.certificate = self._own_certificate()

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")

    def _account_key(self, account: str) -> Key:
        return Key(Role.ACCOUNT, self._derive(f"account {account}"))

    def operator_jwt(self) -> str:
        claims = {"type": "operator", "system_account": self.system_account}
        return self._operator.issue(self._operator, "pinfold", _ENROLLED, claims)

    def system_jwt(self) -> str:
        return self._account_jwt(_SYSTEM, _ENROLLED, subscriptions=_NO_LIMIT, connections=_NO_LIMIT)

    def account_jwt(self, worker_id: str, *, revoked: bool = False) -> str:
        """Return the JWT of a worker's account. It imports and exports nothing, so no message enters or leaves it."""
        if revoked:
            # A revoked user would be told only "Authorization Violation", as by a server that is not up to date.
            # This way the worker learns at each try that it has been removed.
            return self._account_jwt(worker_id, _REVOKED, subscriptions=0, connections=0)
        return self._account_jwt(worker_id, _ENROLLED, MAX_SUBSCRIPTIONS, MAX_CONNECTIONS)

    def _account_jwt(self, account: str, issued_at: int, subscriptions: int, connections: int) -> str:
        limits = {"subs": subscriptions, "conn": connections, "data": _NO_LIMIT, "payload": _NO_LIMIT}
        claims = {"type": "account", "limits": limits}
        return self._operator.issue(self._account_key(account), account, issued_at, claims)

    def join_token(self, worker_id: str, name: str, servers: tuple[str, ...]) -> JoinToken:
        """Make a join token for a new user in the worker's account.

        Its seed is not kept, so it cannot be shown again.
        """
        user = Key(Role.USER, secrets.token_bytes(32))
        claims = {"type": "user", "subs": _NO_LIMIT, "data": _NO_LIMIT, "payload": _NO_LIMIT}
        jwt = self._account_key(worker_id).issue(user, name, _ENROLLED, claims)
        return JoinToken(name, servers, self.certificate, jwt, user.seed)

    def system_token(self, servers: tuple[str, ...]) -> JoinToken:
        """Make the token for the system account, through which the daemon tells the servers about accounts."""
        return self.join_token(_SYSTEM, "daemon", servers)

    def _certificate(self, subject: x509.Name, key: Ed25519PrivateKey) -> x509.CertificateBuilder:
        public = key.public_key()
        serial = int.from_bytes(public.public_bytes_raw()[:16])
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._tls_key.public_key())
        return (
            x509.CertificateBuilder(_AUTHORITY_NAME, subject, public, serial, _VALID_FROM, _VALID_UNTIL)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(issuer, critical=False)
        )

    def _own_certificate(self) -> str:
        usage = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        certificate = (
            self._certificate(_AUTHORITY_NAME, self._tls_key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(self._tls_key, None)
        )
        return certificate.public_bytes(Encoding.PEM).decode()

    def server_identity(self, host: str) -> str:
        """A server's certificate and its private key, in PEM. Other servers check `host`, and clients do not."""
        key = Ed25519PrivateKey.from_private_bytes(self._derive(f"server {host}"))
        own_name: x509.GeneralName
        try:
            own_name = x509.IPAddress(ip_address(host))
        except ValueError:
            own_name = x509.DNSName(host)
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        certificate = (
            self._certificate(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, SERVER_NAME)]), key)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME), own_name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .sign(self._tls_key, None)
        )
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return (certificate.public_bytes(Encoding.PEM) + private).decode()
