"""Reads a file in protobuf's text format."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format

from carpool_server.models.remote.single_file import RemoteFile
from carpool_server.settings import SettingsError
from carpool_server.settings.reading import read_text

File = Path | RemoteFile


def read_text_proto(
    file: File, message_class: Any, complaint: str = "", *, is_secret: bool = False, **unset: Any
) -> Any:
    """`unset` are values for fields that the file leaves out. Raises `SettingsError`."""
    text = read_text(file) if isinstance(file, Path) else file.read_text()
    try:
        # Unlike Merge, Parse refuses a field that is given twice.
        message = text_format.Parse(text, message_class())
        return text_format.Merge(text, message_class(**unset)) if unset else message
    except text_format.ParseError as error:
        # The parser's own message quotes the line, which may be a private key.
        reason = f"at line {error.GetLine()}" if is_secret else " ".join(str(error).split())
        complaint = complaint or f"Error parsing text-format {message_class.DESCRIPTOR.full_name}"
        raise SettingsError(f"{file}: {complaint}: {reason:.300}") from None
