"""A hub on loopback that holds data sets, and can break a download off."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from huggingface_hub import constants

from support.server import serving

REVISION = "5" * 40


class Hub:
    def __init__(self):
        self.sets = {}  # by repository, each file's bytes by its name
        self.asked = []  # each download's name and first byte
        self.most_bytes = None  # that it sends of an archive before it hangs up
        self.takes_ranges, self.damages = True, False
        self.is_gated = False  # it then hides the checksums of large files, and refuses those

    @contextmanager
    def in_place(self, monkeypatch):
        """Serves its sets, and points the hub's client at them."""
        with serving(self.handler()) as url:
            template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(constants, "ENDPOINT", url)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            yield

    def listing(self, repository):
        def entry(name, content):
            blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            large = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
            if self.is_gated:
                large["sha256"] = "*" * 64
            lfs = {"lfs": large | {"pointerSize": 130}} if name.endswith(".zip") else {}
            return {"rfilename": name, "size": len(content), "blobId": blob, **lfs}

        siblings = [entry(*file) for file in self.sets[repository].items()]
        return json.dumps({"id": repository, "sha": REVISION, "siblings": siblings}).encode()

    def handler(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                listed = re.match(r"/api/datasets/([^?]+)", self.path)
                if listed and listed[1] in hub.sets:
                    return self.respond(200, hub.listing(listed[1]))
                if not (file := re.match(f"/datasets/(.+)/resolve/{REVISION}/(.+)", self.path)):
                    return self.respond(404, b"{}")
                if hub.is_gated and file[2].endswith(".zip"):
                    return self.respond(401, b"{}")
                start = int(re.search(r"\d+", self.headers["Range"])[0]) * hub.takes_ranges
                hub.asked.append((file[2], start))
                content = hub.sets[file[1]][file[2]][start:]
                content = content[::-1] if hub.damages else content
                sent = hub.most_bytes if file[2].endswith(".zip") else None
                return self.respond(206 if hub.takes_ranges else 200, content, sent)

            def respond(self, status, content, sent=None):
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content[:sent])

            def log_message(self, *_):
                pass

        return Handler
