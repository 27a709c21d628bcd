"""Which key goes to which server. Only servers on loopback are ever sent a request."""

import json

import pytest
from lm_eval.models.openai_completions import LocalChatCompletion

import tellback
from support.data import answer_charts, encqa_rows, name_colors, one_question
from support.server import Raw, rejection
from tellback import InputError, RunError
from tellback.models import stock
from tellback.models.backends.server_keys import build_headers

SERVED = "local-chat-completions"
OPENAIS, OTHER = "sk-of-openai-0123456789", "of-another-host-0123456789"
NO_TOKENIZER = ",tokenizer_backend=none,tokenized_requests=False,max_retries=1"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", OPENAIS)
    monkeypatch.setenv("OTHER_HOST", f"{OTHER}\n")


@pytest.fixture
def run():
    return lambda args, model=SERVED: tellback.run(
        "encqa", model=model, model_args=args, data=encqa_rows()[:1]
    )


@pytest.fixture
def read():
    given = one_question()
    return lambda reader, args: tellback.run("captionqa", reader=reader, reader_args=args, **given)


@pytest.mark.parametrize(
    ("model", "extra", "sent"),
    [
        (SERVED, "", None),
        (SERVED, ",api_key_env=OTHER_HOST", f"Bearer {OTHER}"),
        (SERVED, ",api_key_env=OPENAI_API_KEY", f"Bearer {OPENAIS}"),
        ("openai-chat-completions", "", f"Bearer {OPENAIS}"),
        ("openai-chat-completions", ",api_key_env=OTHER_HOST", f"Bearer {OTHER}"),
    ],
)
def test_a_chat_server_gets_only_the_key_that_was_chosen(serve, run, model, extra, sent):
    run((server := serve(answer_charts)).args + extra, model)
    assert server.keys == [sent]


def test_a_harness_model_in_memory_does_not_send_openais_key_either(serve, run):
    server = serve(answer_charts)
    run(None, LocalChatCompletion(base_url=f"{server.url}/v1/chat/completions"))
    assert server.keys == [None]


@pytest.mark.parametrize("concurrent", [1, 2])  # the harness has a client for each
@pytest.mark.parametrize("reader", ["local-completions", "openai-completions"])
def test_the_harnesss_client_gets_only_the_key_that_was_chosen(serve, read, reader, concurrent):
    answer = Raw(body={"choices": [{"index": 0, "text": "A"}]})
    server = serve(lambda _: answer if server.keys[-1] else rejection("Who are you?", 401))
    arguments = f"{server.args}{NO_TOKENIZER},num_concurrent={concurrent}"
    with pytest.raises(RunError, match=r"401.*OpenAI.*api_key_env=NAME"):
        read(reader, arguments)
    assert read(reader, arguments + ",api_key_env=OTHER_HOST")["n"] == 1
    assert set(server.keys) == {None, f"Bearer {OTHER}"}


def test_anthropics_back_end_sends_the_named_variable(serve, read):
    server = serve(lambda _: Raw(body={"content": [{"type": "text", "text": "A"}]}))
    read("anthropic-chat", server.args + ",api_key_env=OTHER_HOST")
    assert {headers["x-api-key"] for headers in server.headers} == {OTHER}


@pytest.mark.parametrize(
    ("address", "is_openais"),
    [
        ("https://api.openai.com", True),
        ("https://eu.api.openai.com:443", True),
        ("http://api.openai.com", False),
        ("https://api.openai.com.example", False),
        ("https://api.openai.com@host.example", False),
        ("https://host.example/api.openai.com", False),
    ],
)
def test_the_header_has_openais_key_only_for_its_own_host(address, is_openais):
    lm = LocalChatCompletion(base_url=f"{address}/v1/chat/completions")  # it sends nothing
    assert build_headers(lm) == ({"Authorization": f"Bearer {OPENAIS}"} if is_openais else {})
    assert len(stock.list_warnings(lm)) == (not is_openais)


def test_no_key_follows_a_redirect_to_another_host(serve, run):
    other = serve(answer_charts)
    first = serve(lambda _: Raw(307, headers={"Location": f"{other.url}/v1/chat/completions"}))
    run({"base_url": first.url, "api_key_env": "OPENAI_API_KEY", "header": {"api-key": OTHER}})
    assert (first.keys, first.headers[0]["api-key"]) == ([f"Bearer {OPENAIS}"], OTHER)
    assert [key for key in (OPENAIS, OTHER) if key in json.dumps(other.headers)] == []
    assert len(other.seen) == 1


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("", "OPENAI_API_KEY.*api_key_env=NAME"),
        (",api_key_env=OTHER_HOST", "OTHER_HOST"),
    ],
)
def test_a_denial_says_which_key_was_sent(serve, run, captionqa, status, extra, words):
    server = serve(lambda _: rejection(f"Not {server.keys[-1]}", status))
    models = {"model": SERVED, "model_args": serve(name_colors).args, "reader": SERVED}
    with pytest.raises(RunError, match=words) as of_the_model:
        run(server.args + extra)
    with pytest.raises(RunError, match=f"trial question.*{words}") as of_the_reader:
        tellback.run("captionqa", data=captionqa, reader_args=server.args + extra, **models)
    assert OTHER not in f"{of_the_model.value} {of_the_reader.value}"


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("api_key_env=NO_SUCH_KEY", "NO_SUCH_KEY"),
        (f"api_key_env={OTHER}", r"without.*\$"),
        (f"api_key_env=OTHER_HOST,api_key={OTHER}", r"api_key_env.*\bapi_key\b"),
        ("api_key_evn=OTHER_HOST", "Use 'api_key_env'"),
    ],
)
def test_a_wrong_variable_is_refused_before_any_request(serve, run, extra, words):
    server = serve(answer_charts)
    with pytest.raises(InputError, match=words) as raised:
        run(f"{server.args},{extra}")
    assert (OTHER in str(raised.value), server.seen) == (False, [])
