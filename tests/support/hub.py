"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """One private repository, with a folder for each revision."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[3:]
        action, revision, *file = parts or ["revision", "main"]
        name = next((n for n, commit in COMMITS.items() if revision in (n, commit)), None)
        if status := self.server.interfere(self.command, action, "/".join(file)):
            return self.answer(status)
        if revision == "main":
            name = self.server.main
        if self.headers["Authorization"] != "Bearer made-up":
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        if name is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        root = self.server.root / name
        files = {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "revision":
            listing = {
                "id": "me/model",
                "sha": COMMITS[name],
                "siblings": [{"rfilename": f} for f in files],
            }
        elif action == "tree":
            listing = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": oids[f]} for f in files
            ]
        elif (path := "/".join(file)) in files:
            if self.server.is_gated:
                return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
            if self.server.takes_ranges and (wanted := self.headers["Range"]):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                self.server.peeked += len(part := files[path][first : last + 1])
                return self.answer(206, part)
            self.server.fetched |= {path} if self.command == "GET" else set()
            return self.answer(
                200, files[path], {"ETag": oids[path], "X-Repo-Commit": COMMITS[name]}
            )
        else:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.answer(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        self.send_header("X-HF-Warning", "unauthenticated; Please set a token")
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path / "hub", set()
        server.is_gated, server.takes_ranges, server.peeked = False, True, 0
        server.main, server.interfere = "main", lambda *_: None
        for revision in COMMITS:
            shutil.copytree(tiny, server.root / revision)
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
