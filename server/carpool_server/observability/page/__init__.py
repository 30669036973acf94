"""The status page: one response that holds all it needs, and may fetch only from this server."""

import base64
import hashlib
from importlib.resources import files
from string import Template
from typing import NamedTuple

# In order: as each loads, it uses only those before it.
_SCRIPTS = (
    *("elements.js", "charts.js", "details.js", "token.js", "call.js"),
    *("view.js", "server.js", "table.js", "main.js"),
)


class Page(NamedTuple):
    html: str
    content_security_policy: str


def build_page() -> Page:
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    policy = (
        "default-src 'none'",
        f"script-src {_digest(script)}",
        f"style-src {_digest(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # With no policy to make them, the browser refuses to parse any string as markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    html = Template(_read("page.html")).substitute(style=style, script=script)
    return Page(html, "; ".join(policy))


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
