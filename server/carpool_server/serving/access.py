"""Who may call what. Every transport asks here, before it reads a request's message."""

import threading
from collections.abc import Callable

from carpool_batching import Code, SessionError
from carpool_server.serving.token_file import REREAD_SECONDS, TokenFile
from carpool_server.settings.server import AuthSettings
from carpool_server.transports.calls import Endpoints

_NO_TOKEN = "this call needs a token, sent as `authorization: Bearer TOKEN`"
_UNKNOWN_TOKEN = "the token is not one that this server knows"
_NOT_A_MANAGER = "loading and unloading models needs a token from `auth.management_tokens_file`"


class Access:
    def __init__(self, settings: AuthSettings) -> None:
        callers, managers = settings.tokens_file, settings.management_tokens_file
        self._callers = TokenFile(callers) if callers else None
        self._managers = TokenFile(managers) if managers else None
        self._files = [file for file in (self._callers, self._managers) if file]
        self._stopped = threading.Event()

    @property
    def has_tokens(self) -> bool:
        return bool(self._files)

    def refusal(self, endpoints: Endpoints, path: str, authorization: str) -> SessionError | None:
        """With `endpoints` bound, this is a `Guard`. A path that nobody declared needs a token."""
        manages = path in endpoints.management
        if path in endpoints.probes or not (manages or self._callers):
            return None
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            return SessionError(Code.UNAUTHENTICATED, _NO_TOKEN)
        if self._callers and token in self._callers:
            if manages and not (self._managers and token in self._managers):
                return SessionError(Code.PERMISSION_DENIED, _NOT_A_MANAGER)
            return None
        if self._managers and token in self._managers:
            return None
        return SessionError(Code.UNAUTHENTICATED, _UNKNOWN_TOKEN)

    def start(self, on_revoked: Callable[[], None]) -> None:
        """Files are read on a thread of their own, since a transport must never wait for a disk."""
        for file in self._files:
            file.complain()
            threading.Thread(
                target=self._follow, args=(file, on_revoked), name="carpool-tokens", daemon=True
            ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _follow(self, file: TokenFile, on_revoked: Callable[[], None]) -> None:
        while not self._stopped.wait(REREAD_SECONDS):
            if file.reread():
                on_revoked()
