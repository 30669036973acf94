"""The `[tls]` settings, in the form that each port takes."""

import ssl

from carpool_protos.credentials import CredentialsError, read_certificates, read_key_pair
from carpool_server.settings.server import TlsSettings
from carpool_server.transports.ports import Tls


def read_tls(settings: TlsSettings) -> Tls | None:
    cert, key, client_ca = settings.cert, settings.key, settings.client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise CredentialsError("TLS needs both tls.cert and tls.key (--tls-cert and --tls-key)")
    return Tls(*read_key_pair(cert, key), read_certificates(client_ca) if client_ca else None)


def http_context(settings: TlsSettings, tls: Tls | None) -> ssl.SSLContext | None:
    if not (tls and settings.cert):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.cert, settings.key)
    if tls.client_ca_pem:
        context.load_verify_locations(cadata=tls.client_ca_pem.decode())
        # A kubelet has no certificate. One that is given is verified, and the port then demands
        # one for every route but the probes.
        context.verify_mode = ssl.CERT_OPTIONAL
    return context
