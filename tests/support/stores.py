"""A web server and a Hugging Face hub on loopback, whose files and faults a test sets."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "c" * 40


class Site(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.statuses = {}
        """Files that are answered with this status instead."""
        self.has_etags = self.has_ranges = True
        self.most_bytes = None
        """Each answer's body is cut off after this many."""
        self.after_a_cut = lambda: None
        self.sent = []
        """The name of each body's file, and where in it the body began."""


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(unquote(urlsplit(self.path).path).lstrip("/"))

    do_HEAD = do_GET

    def answer(self, name, **headers):
        site = self.server
        if name in site.statuses or name not in site.files:
            return self.reply(site.statuses.get(name, 404), b"")
        content, start = site.files[name], 0
        etag = f'"{blob_id(content)}"'
        if site.has_etags:
            headers["ETag"] = etag
        if site.has_ranges and self.headers["Range"] and self.headers["If-Range"] in (None, etag):
            start = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if self.command == "GET":
            site.sent.append((name, start))
        return self.reply(206 if start else 200, content[start:], **headers)

    def reply(self, status, body, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(part := body[: self.server.most_bytes])
            if part != body:
                self.server.after_a_cut()

    def log_message(self, *_):
        pass


class Hub(Files):
    """Has one repository, `owner/m`."""

    def answer(self, name):
        api, files = "api/models/owner/m", self.server.files
        if name.startswith("owner/m/resolve/"):
            return super().answer(name.split("/", 4)[4], **{"X-Repo-Commit": COMMIT})
        if not name.startswith(f"{api}/tree/"):
            return self.reply(200, json.dumps({"id": "owner/m", "sha": COMMIT}).encode())
        folder = name.removeprefix(f"{api}/tree/").partition("/")[2]
        entries = [self.entry(path) for path in self.paths() if path.rpartition("/")[0] == folder]
        if not entries and files:
            return self.reply(404, b"", **{"X-Error-Code": "EntryNotFound"})
        return self.reply(200, json.dumps(entries).encode())

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.command = "GET"
        entries = [self.entry(path) for path in self.paths() if f"paths={path}&" in f"{asked}&"]
        self.reply(200, json.dumps(entries).encode())

    def paths(self):
        steps = [name.split("/") for name in self.server.files]
        return sorted({"/".join(each[: n + 1]) for each in steps for n in range(len(each))})

    def entry(self, path):
        content = self.server.files.get(path)
        if content is None:
            return {"type": "directory", "path": path, "oid": COMMIT}
        return {"type": "file", "path": path, "size": len(content), "oid": blob_id(content)}


def blob_id(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def site(handler=Files):
    with Site(handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def hub(cache):
    with site(Hub) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import constants

        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(constants, name, value)
        yield server
