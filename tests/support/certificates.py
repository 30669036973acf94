"""Certificate authorities that last for one test.

The certificates have the extensions that RFC 5280 requires, as Python insists from 3.13 on.
"""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class Authority:
    """Its own certificate is the file `cert`."""

    def __init__(self, folder, name="authority"):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        is_authority = x509.BasicConstraints(ca=True, path_length=None)
        self.cert = self._sign(name, self._key, is_authority, _SIGNS_CERTIFICATES)

    def issue(self, name, passphrase=None):
        """The files of a certificate for 127.0.0.1 and `name`, and of its key."""
        key, key_file = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        locked = passphrase and serialization.BestAvailableEncryption(passphrase)
        form = serialization.PrivateFormat.PKCS8
        key_file.write_bytes(key.private_bytes(_PEM, form, locked or serialization.NoEncryption()))
        names = [x509.DNSName(name), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        return self._sign(name, key, x509.SubjectAlternativeName(names)), key_file

    def _sign(self, name, key, *extensions):
        now, hour = datetime.datetime.now(datetime.UTC), datetime.timedelta(hours=1)
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (self._name, name))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - hour, now + hour
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        signed = builder.sign(self._key, hashes.SHA256())
        file = self._folder / f"{name}.crt"
        file.write_bytes(signed.public_bytes(_PEM))
        return file
