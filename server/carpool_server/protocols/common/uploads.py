"""Files as a request, for a model whose only input is bytes: the body itself, or a form's files."""

import re
from email.message import EmailMessage

import numpy as np

from carpool_batching import InvalidInput, SessionSpec
from carpool_batching.core.dtypes import Array
from carpool_server.protocols.common.limits import too_many
from carpool_server.serving.served import ServedVersion

_MOST_PARTS = 4096
_AN_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_A_REQUEST = re.compile(rb'"(?:instances|inputs|dataframe_records|dataframe_split)"')
_A_FILE = re.compile(rb"^content-disposition:.*;\s*filename\*?=", re.IGNORECASE | re.MULTILINE)
# What curl, Python and browsers call a body when they are not told.
_UNTYPED = ("", "application/x-www-form-urlencoded", "text/plain")


def upload_input(spec: SessionSpec) -> str | None:
    names = list(spec.required)
    return names[0] if len(names) == 1 and spec.inputs[names[0]].dtype == "bytes" else None


def upload_spec(version: ServedVersion, content_type: str, body: bytes) -> SessionSpec | None:
    """The signature that takes the body as files, unless it is JSON, which has many types."""
    kind = content_type.partition(";")[0].strip().lower()
    if not body or kind.endswith("json") or version.default_signature is None:
        return None
    if not upload_input(spec := version.signature().spec):
        return None
    is_json = _AN_OBJECT.match(body) and (kind in _UNTYPED or _A_REQUEST.search(body))
    return None if is_json else spec


def upload_feeds(content_type: str, body: bytes, spec: SessionSpec) -> dict[str, Array]:
    """Each file is a row."""
    name = upload_input(spec)
    assert name is not None
    header = EmailMessage()
    header.set_raw("Content-Type", content_type[:1024])
    is_form = header.get_content_type() == "multipart/form-data"
    files = _files_of_form(header.get_boundary(""), body) if is_form else [body]
    tensor = spec.inputs[name]
    shape = [len(files), *(1 for _ in (tensor.shape or ())[1:])]
    if tensor.shape == () and len(files) == 1:
        shape = []
    if not tensor.accepts_shape(shape):
        raise InvalidInput(f"the request has {len(files)} files, and input {name!r} is {tensor}")
    return {name: np.fromiter(files, object).reshape(shape)}


def _files_of_form(boundary: str, body: bytes) -> list[bytes]:
    """Its other fields, such as a button, are left out. Without a file, every field is one."""
    if not (boundary and boundary.isascii()):
        raise InvalidInput("the form's Content-Type has no boundary")
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(), _MOST_PARTS + 2)
    if len(parts) > _MOST_PARTS + 1:
        raise too_many(_MOST_PARTS, "parts")
    if not (parts and parts.pop().startswith(b"--")):
        raise InvalidInput("the form ends before its last boundary")
    fields = [part.partition(b"\r\n\r\n") for part in parts]
    if not fields or not all(gap for _, gap, _ in fields):
        raise InvalidInput("the form has no file, or a part without headers")
    files = [content for head, _, content in fields if _A_FILE.search(head)]
    return files or [content for _, _, content in fields]
