"""The cache that Hugging Face's own libraries fill. Carpool reads it, and never writes to it."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


class HubCache:
    def __init__(self, kind: str | None, owner: str, repository: str, revision: str | None) -> None:
        self._name = f"{kind or 'models'}--{owner}--{repository}"
        self._revision = unquote(revision or "main")

    def snapshot(self) -> Path:
        """The revision's files, as far as they have been downloaded."""
        folder = self._folder()
        reference = folder / "refs" / self._revision
        commit = reference.read_text("ascii").strip() if reference.is_file() else self._revision
        if not (snapshot := folder / "snapshots" / commit).is_dir():
            raise ConnectionError(f"HF_HUB_OFFLINE is set, and {str(folder)!r} does not have it")
        return snapshot

    def blob(self, details: dict[str, Any]) -> Path | None:
        """A copy of the file that the hub has described."""
        name = getattr(details.get("lfs"), "sha256", None) or details.get("blob_id") or ""
        blob = self._folder() / "blobs" / name
        is_whole = name.isalnum() and blob.is_file() and blob.stat().st_size == details["size"]
        return blob if is_whole else None

    def _folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, self._name)
