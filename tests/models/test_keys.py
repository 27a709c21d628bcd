import base64
import json
import logging
import pickle
from urllib.parse import quote

import pytest

from support.data import answer_charts
from support.server import rejection
from tellback.models.generation import Decoding
from tellback.models.spec import ModelSpec

KEY = "k3y/with+odd=signs-{}"
ADDRESS = "http://{user}127.0.0.1:{port}/v1/chat/completions{query}"
PLACES = {
    "user": {"user": "{quoted}@"},
    "password": {"user": "me:{quoted}@"},
    "query": {"query": "?api-version=7&code={quoted}"},
    "generation": {"gen_kwargs": {"api_key": "{key}"}},
    "nested": {"gen_kwargs": {"extra_headers": {"X-Pass": "{key}"}}},
}


@pytest.mark.parametrize("place", PLACES)
def test_a_key_is_sent_and_never_written(serve, cli, encqa, tmp_path, caplog, place):
    caplog.set_level(logging.INFO)
    key = KEY.format(place)
    spelt = {"key": key, "quoted": quote(key, safe="")}
    basic = [base64.b64encode(login.encode()).decode() for login in (f"{key}:", f"me:{key}")]
    server = serve(
        lambda seen: rejection(f"Not {server.keys[-1]} {server.paths[-1]} {seen.settings}", 401)
    )
    parts = {"user": "", "query": "", "port": server.url.rpartition(":")[2]} | PLACES[place]
    settings = json.dumps(parts.pop("gen_kwargs", {})).replace("{key}", key)
    address = ADDRESS.format(**parts).format(**spelt)
    written = ""
    for status in (1, 0):
        done = cli(
            *("run", "encqa", "--data", encqa, "--output_path", tmp_path / "run", "--json"),
            *("--model", "local-chat-completions", "--gen_kwargs", settings),
            *("--model_args", json.dumps({"base_url": address, "model": "m"})),
        )
        assert done.returncode == status, done.stderr
        files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
        written += done.stdout + done.stderr + "".join(path.read_text("latin-1") for path in files)
        server.script = answer_charts
    spellings = [*spelt.values(), *basic]
    received = f"{server.keys[-1]} {server.paths[-1]} {server.seen[-1].settings}"
    assert any(spelling in received for spelling in spellings)
    assert [spelling for spelling in spellings if spelling in written + caplog.text] == []
    assert "HTTP 401" in written


def test_a_held_key_is_in_no_spelling_of_its_holder():
    spec = ModelSpec("local-chat-completions", {"api_key": "abc", "base_url": "http://h/?c=abc"})
    decoding = Decoding.parse({"api_key": "abc"})
    for value in (spec, decoding, pickle.loads(pickle.dumps(spec))):
        assert "abc" not in repr(value)
    assert "abc" not in spec.describe().model_dump_json() + json.dumps(decoding.as_kwargs())


def test_a_query_that_may_choose_the_model_is_part_of_its_identity():
    def identity(query):
        return ModelSpec("local-chat-completions", {"base_url": f"http://h/?{query}"}).identity

    assert identity("deployment=a") != identity("deployment=b")
    assert identity("api_key=a") == identity("api_key=b")
