"""The image's health check: exits with 0 if the server is ready, and otherwise says why not.

It runs every few seconds beside the server, so it imports none of Carpool and writes no file.
"""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 4


def why_not_ready(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.scheme == "https":
        # The certificate names the service, not this address, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(parts.netloc, timeout=TIMEOUT_SECONDS, context=context)
    elif parts.scheme == "http":
        connection = HTTPConnection(parts.netloc, timeout=TIMEOUT_SECONDS)
    else:
        return "expected a URL that starts with http:// or https://"
    connection.request("GET", "/v2/health/ready")
    response = connection.getresponse()
    if response.status == 200:
        return None
    return f"{response.status} {response.read(200).decode(errors='replace').strip()}"


def main() -> str | None:
    port = os.environ.get("CARPOOL_HTTP_PORT") or 8501
    url = os.environ.get("HEALTHCHECK_URL") or f"http://127.0.0.1:{port}"
    try:
        reason = why_not_ready(url)
    except (OSError, HTTPException, ValueError) as error:
        reason = f"{error}; if the server has TLS or another port, set HEALTHCHECK_URL"
    return reason and f"{url}: {reason}"


if __name__ == "__main__":
    sys.exit(main())
