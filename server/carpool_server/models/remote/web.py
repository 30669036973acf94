"""Files on a web server. Importing it imports fsspec."""

from pathlib import Path
from typing import Any

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

SILENCE_SECONDS = 60.0
"""A download may take any time, but not go for longer than this without a byte."""


class WebFiles(HTTPFileSystem):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        super().__init__(client_kwargs={"timeout": timeout, "trust_env": True}, **options)

    def resume(self, url: str, target: Path, details: dict[str, Any], progress: Any) -> None:
        """Completes `target`, which holds the start of the file that `details` describe.

        It goes on after a cut for as long as each try gets further than the last.
        """
        target.touch()
        while True:
            had = target.stat().st_size
            try:
                sync(self.loop, self._fetch_rest, url, target, details, progress)
            except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError, TimeoutError):
                if target.stat().st_size <= had:
                    raise
            else:
                return

    async def _fetch_rest(
        self, url: str, target: Path, details: dict[str, Any], progress: Any
    ) -> None:
        etag, start = details.get("ETag", "W/"), target.stat().st_size
        # Without a strong validator, the rest might be another file's.
        validator = details.get("Last-Modified") if etag.startswith("W/") else etag
        headers = {"Accept-Encoding": "identity"}
        if validator and 0 < start < (details["size"] or 0):
            headers |= {"Range": f"bytes={start}-", "If-Range": validator}
        session = await self.set_session()
        async with session.get(self.encode_url(url), headers=headers) as response:
            self._raise_not_found_for_status(response, url)
            got = response.headers
            if response.status != 206:
                start = 0
            elif got.get("ETag") != details.get("ETag") or not got.get(
                "Content-Range", ""
            ).startswith(f"bytes {start}-"):
                target.unlink()
                raise OSError("the server sent a part of it that was not asked for")
            progress.set_size(details["size"])
            progress.absolute_update(start)
            with target.open("ab" if start else "wb") as stream:
                async for chunk in response.content.iter_any():
                    stream.write(chunk)
                    progress.relative_update(len(chunk))
