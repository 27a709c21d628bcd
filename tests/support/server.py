import base64
import io
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from more_itertools import chunked
from PIL import Image

from support.models import Seen

PROBE = re.compile(
    r'"(?:content|text|prompt)": "\d{6}\\n'
)  # one that checks the count of prompt tokens
CHECKED = 4  # stored requests that are asked again, to see that the model is the same


@dataclass
class Raw:
    """A response that is not an ordinary completion."""

    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)
    pause: float = 0  # seconds between its bytes


def rejection(message, status=400):
    return Raw(status, {"error": {"message": message}})


def completion(text, ending="stop", **message):
    choice = {"index": 0, "message": {"content": text, **message}, "finish_reason": ending}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}


@contextmanager
def serving(handler, port=0):
    server = ThreadingHTTPServer(("127.0.0.1", port), handler, bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    server.handle_error = lambda *_: None  # clients are killed on purpose
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class ChatServer:
    """An OpenAI-compatible server on loopback whose replies come from `script`."""

    def __init__(self, script):
        self.script, self.seen, self.keys, self.url = script, [], [], None
        self.paths, self.headers = [], []
        self.images = []  # the format and the length in base64 of each
        self.owner = "someone"  # as its list of models gives it
        self.listed = {}  # anything else that this list says of its model
        self.others = []  # the other entries of that list
        self.scripts_probes = False  # or else they get a constant count, and are not in `seen`

    @property
    def args(self):
        return f"base_url={self.url}/v1/chat/completions,model=scripted"

    def handler(self):
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"])).decode()
                if PROBE.search(body) and not owner.scripts_probes:
                    self.respond(Raw(body=completion("OK")))
                    return
                images = re.findall(r'data:image/(\w+);base64,([^"]*)', body)
                owner.images += [(kind, len(content)) for kind, content in images]
                seen = _seen(json.loads(body))
                owner.seen.append(seen)
                owner.paths.append(self.path)
                owner.headers.append(dict(self.headers))
                owner.keys.append(self.headers.get("Authorization"))
                answer = owner.script(seen)
                self.respond(answer if isinstance(answer, Raw) else Raw(body=completion(answer)))

            def do_GET(self):
                own = {"id": "scripted", "owned_by": owner.owner} | owner.listed
                self.respond(Raw(body={"data": [own, *owner.others]}))

            def respond(self, raw):
                body = (raw.body if isinstance(raw.body, str) else json.dumps(raw.body)).encode()
                with suppress(OSError):
                    self.send_response(raw.status)
                    for name, value in {"Content-Type": "application/json", **raw.headers}.items():
                        self.send_header(name, value)
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    for part in chunked(body, 1) if raw.pause else [body]:
                        self.wfile.write(bytes(part))
                        time.sleep(raw.pause)

            def log_message(self, *_):
                pass

        return Handler


def _seen(payload):
    messages, images = payload.pop("messages", [{"content": ""}]), []
    if isinstance(parts := messages[-1]["content"], list):
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        images = [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]
        messages[-1]["content"] = parts[-1]["text"]
    return replace(Seen.of(messages, images, payload), parts=parts)
