import base64
import json
import logging
import pickle
import shlex
import subprocess
from urllib.parse import quote

import pytest

import tellback
from support import command_line, entry_of
from support.data import answer_charts, name_colors, read_colors
from support.server import rejection
from support.stand_ins import run_lm_eval
from tellback import InputError
from tellback.models.generation import Decoding
from tellback.models.spec import ModelSpec
from tellback.utils.secrets import sanitize_arguments

KEY = "k3y/with+odd=signs-{}"
ADDRESS = "http://{user}127.0.0.1:{port}{path}/v1/chat/completions{query}"
PLACES = {
    "user": {"user": "{quoted}@"},
    "password": {"user": "me:{quoted}@"},
    "query": {"query": "?api-version=7&code={quoted}"},
    "path": {"path": "/{quoted}"},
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
    parts = {"user": "", "path": "", "query": "", "port": server.url.rpartition(":")[2]} | PLACES[
        place
    ]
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


SERVED = "local-chat-completions"
PRIVATE = "zq81PrivateValue7"


def text_in(folder):
    return "".join(path.read_text("latin-1") for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def run(cli, encqa, tmp_path):
    given = ("--data", encqa, "--output_path", tmp_path / "run", "--model", SERVED)
    return lambda *more: cli("run", "encqa", *given, *more)


@pytest.mark.parametrize(
    "extra", [{"hub_token": PRIVATE}, {"anything": PRIVATE}, {"more": [{"inner": PRIVATE}]}]
)
def test_an_unknown_argument_is_recorded_as_a_digest(serve, run, tmp_path, extra):
    address = f"{serve(answer_charts).url}/v1/chat/completions"
    ordinary = {"base_url": address, "model": "m", "max_retries": 2, "truncate": False}
    done = run("--model_args", json.dumps(ordinary | extra), "--json")
    assert done.returncode == 0, done.stderr
    assert PRIVATE not in text_in(tmp_path / "run") + done.stdout + done.stderr
    stored = entry_of(tmp_path / "run", "encqa")["model"]["args"]
    assert stored.keys() == (ordinary | extra).keys()
    assert ordinary.items() <= stored.items()


@pytest.mark.parametrize(
    "address",
    [
        f"http://h/{PRIVATE}/v1/chat/completions",
        f"http://h/v1/chat/completions;api_key={PRIVATE}",
        f"http://h/v1/chat/completions#{PRIVATE}",
        f"http://h/v1?{PRIVATE}==",
        f"http://h/v1?api-version=7;key={PRIVATE}",
        f"http://me:{PRIVATE}/x@h/v1",
        f"http://h api_key={PRIVATE}",
        f"me:{PRIVATE}@h/v1",
    ],
)
def test_no_part_of_an_address_shows_a_key(address):
    record = ModelSpec(SERVED, {"base_url": address}).describe()
    assert PRIVATE not in record.model_dump_json()
    assert sanitize_arguments(record.args) == record.args


def test_identities_are_those_that_the_release_gave():
    arguments = {"base_url": "http://h/a/v1#b", "model": "m", "hub_token": "c"}
    assert ModelSpec(SERVED, arguments).identity == "3913a6f5d11d5c7c3f03cf25bc9e87d2"


@pytest.mark.parametrize(
    "words",
    [
        *([f"{{}}{between}api_key={PRIVATE}"] for between in (" ", ";", "; ", "&", "", ",;")),
        [f"{{}} other={PRIVATE}"],
        [f"{{}},api_key:{PRIVATE}=="],
        [f"{{}},base_url=http://127.0.0.1:1/v1;api_key={PRIVATE}"],
        [json.dumps({"model": f"m hub_token={PRIVATE}"})],
        ["{}", f"api_key={PRIVATE}"],
        ["{},", f"api_key={PRIVATE}"],
        ["{},api_key=", PRIVATE],
    ],
)
def test_a_mistyped_separator_is_refused_without_the_key(serve, run, tmp_path, words):
    server = serve(answer_charts)
    done = run("--model_args", *(word.replace("{}", server.args) for word in words))
    assert (done.returncode, "with commas" in done.stderr, server.seen) == (2, True, [])
    assert PRIVATE not in done.stderr + text_in(tmp_path / "run")


def test_a_key_in_another_flag_is_not_quoted(cli, encqa, tmp_path):
    line = ("run", "encqa", "--data", encqa, "--output_path", tmp_path / "run")
    done = cli(*line, "--model", f"{SERVED},api_key=zq81InTheName")
    assert (done.returncode, "zq81InTheName" in done.stderr) == (2, False)


def test_a_value_may_hold_a_space_and_an_equals_sign(serve, run, tmp_path):
    (folder := tmp_path / "lr=1 wd=0").mkdir()
    server = serve(answer_charts)
    done = run("--model_args", f"{server.args},model={folder}", "--gen_kwargs", "until='so x='")
    assert done.returncode == 0, done.stderr
    assert (server.seen[0].settings["model"], server.seen[0].settings["stop"]) == (
        str(folder),
        ["so x="],
    )


def test_a_recorded_command_does_not_run_with_a_digest_for_a_value(serve, run, cli, tmp_path):
    run("--model_args", f"{serve(answer_charts).args},hub_token={PRIVATE}")
    done = cli(*shlex.split(entry_of(tmp_path / "run", "encqa")["command"])[1:])
    assert (done.returncode, "hub_token in --model_args" in done.stderr) == (2, True)


def test_a_comparison_tells_addresses_apart_by_their_digests(serve, captionqa, tmp_path):
    url, given = serve(read_colors).url, {"data": captionqa, "reader": SERVED}
    for name in "ab":
        given |= {"reader_args": f"base_url={url}/{PRIVATE}{name}/v1/chat/completions"}
        tellback.run(
            "captionqa", captions=captionqa / "captions.json", output_path=tmp_path / name, **given
        )
    with pytest.raises(InputError, match="reader's base_url") as raised:
        tellback.compare(tmp_path / "a", tmp_path / "b")
    assert PRIVATE not in str(raised.value)


@pytest.mark.parametrize("extra", [f",hub_token={PRIVATE}", f" api_key={PRIVATE}"])
def test_a_key_in_the_stock_commands_output_goes_no_further(
    serve, cli, encqa, tmp_path, monkeypatch, extra
):
    run_lm_eval(
        monkeypatch,
        *("--model", SERVED, "--model_args", serve(answer_charts).args + extra),
        *("--tasks", "encqa", "--include_path", tellback.path(), "--apply_chat_template"),
        *("--metadata", json.dumps({"tellback": {"data": str(encqa)}})),
        *("--log_samples", "--output_path", tmp_path / "stock"),
    )
    assert PRIVATE in text_in(tmp_path / "stock")
    table = cli("table", tmp_path / "stock", "--json")
    report = cli("report", tmp_path / "stock", "--output_path", tmp_path / "shared/report.html")
    assert (table.returncode, report.returncode) == (0, 0)
    assert PRIVATE not in table.stdout + table.stderr + text_in(tmp_path / "shared")


def test_weights_and_biases_gets_the_command_without_its_keys(
    serve, encqa, tmp_path, offline_wandb
):
    line = ["run", "encqa", "--data", encqa, "--output_path", tmp_path / "run", "--no_report"]
    line += ["--model", SERVED, "--wandb_args", "project=p", "--log_samples", "--model_args"]
    line += [f"{serve(answer_charts).args},api_key={PRIVATE},hub_token={PRIVATE}"]
    subprocess.run(command_line(*line), check=True, capture_output=True)
    logged = text_in(tmp_path / "wandb")
    assert ("model=scripted" in logged, PRIVATE in logged) == (True, False)


def test_an_unknown_generation_setting_is_sent_and_never_written(serve, run, tmp_path):
    server = serve(answer_charts)
    arguments = {"base_url": server.url, "chat_template_args": {"who": PRIVATE}}
    settings = ("--gen_kwargs", f"user={PRIVATE},reasoning_effort=low")
    done = run("--model_args", json.dumps(arguments), *settings, "--json")
    assert (done.returncode, server.seen[0].settings["user"]) == (0, PRIVATE)
    assert PRIVATE not in text_in(tmp_path / "run") + done.stdout + done.stderr
    assert entry_of(tmp_path / "run", "encqa")["generation_kwargs"]["reasoning_effort"] == "low"


def test_a_key_that_an_earlier_release_stored_goes_no_further(serve, cli, captionqa, tmp_path):
    served = {"model": SERVED, "model_args": serve(name_colors).args, "data": captionqa}
    tellback.run("captionqa_caption", output_path=tmp_path / "old", **served)
    index = json.loads((tmp_path / "old/run.json").read_text())
    model = index["tasks"]["captionqa_caption"]["model"]
    model["name"] = model["args"]["model"] = f"m api_key={PRIVATE}"
    model["args"] |= {"hub_token": PRIVATE, "base_url": f"http://h/{PRIVATE}/v1"}
    (tmp_path / "old/run.json").write_text(json.dumps(index))
    done = cli(
        *("run", "captionqa", "--data", captionqa, "--captions", tmp_path / "old", "--json"),
        *("--reader", SERVED, "--reader_args", serve(read_colors).args),
        *("--output_path", tmp_path / "new"),
    )
    assert done.returncode == 0, done.stderr
    assert PRIVATE not in text_in(tmp_path / "new") + done.stdout + done.stderr
