"""A server is known by what it serves and answers, and its senseless replies are caught."""

import json
import random
from types import SimpleNamespace

import pytest
from PIL import Image

import tellback
from support import entry_of, read_lines, replies_of
from support.models import ScriptedLM, stock
from support.server import ChatServer, Raw, completion, serving
from tellback.models.reply import Reply
from tellback.runner.server_check import verify_same_model

SERVED = "local-chat-completions"
OPENING = "The image shows a scene in which "


@pytest.fixture
def many(captionqa):
    """Forty images with a question each."""
    question = {"question": "Which?", "choices": ["a", "b"], "answer": "a"}
    for number in range(40):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(captionqa / f"{number}.png")
    return [
        {"id": f"i{n}", "images": [str(captionqa / f"{n}.png")], "questions": [question]}
        for n in range(40)
    ]


@pytest.fixture
def caption(many, tmp_path):
    def run(server, more="", **settings):
        server.seen.clear()
        given = {"model": SERVED, "model_args": server.args + more, "data": many} | settings
        return tellback.run("captionqa_caption", output_path=tmp_path / "run", **given)

    return run


def saying(word):
    return lambda seen: f"{OPENING}{word} number {seen.colors[0][0]} stands."


def test_the_same_model_is_asked_only_a_few_requests_again(caption, serve):
    first = caption(server := serve(saying("kite")))
    again = caption(server)
    assert (len(server.seen), again["notes"], replies_of(again)) == (4, [], replies_of(first))
    caption(server, ",check_server=False")
    assert server.seen == []


@pytest.mark.parametrize("first_limit", [None, 10])
def test_other_weights_under_the_same_name_are_refused(caption, serve, tmp_path, first_limit):
    caption(server := serve(saying("kite")), limit=first_limit)
    before = (tmp_path / "run/captions.json").read_text()
    server.script = saying("boat")
    with pytest.raises(tellback.InputError, match=r"boat.*kite.*revision=NAME"):
        caption(server)
    if first_limit is None:
        assert entry_of(tmp_path / "run", "captionqa_caption")["status"] == "complete"
        assert (tmp_path / "run/captions.json").read_text() == before
    assert all("boat" in text for text in replies_of(caption(server, ",revision=new")).values())


def test_a_long_opening_that_all_captions_share_hides_no_change(caption, serve):
    opening = "The image shows a quiet street in soft daylight. " * 4
    caption(server := serve(lambda seen: opening + saying("kite")(seen)))
    server.script = lambda seen: opening + saying("boat")(seen)
    with pytest.raises(tellback.InputError, match=r"boat.*kite"):
        caption(server)


def test_a_reader_with_other_weights_is_refused(captionqa, serve, cli, tmp_path):
    server = serve(lambda _: "A")
    command = ("run", "captionqa", "--data", captionqa, "--captions", captionqa / "captions.json")
    command += ("--reader", SERVED, "--reader_args", server.args, "--output_path", tmp_path / "run")
    assert cli(*command).returncode == 0
    server.script = lambda _: "B"
    done = cli(*command)
    assert (done.returncode, done.stdout, "in --reader_args" in done.stderr) == (2, "", True)


def test_what_a_server_lists_tells_even_if_its_replies_do_not(caption, serve, tmp_path):
    server = serve(saying("kite"))
    server.listed = {"root": "out/checkpoint-1", "created": 1}
    caption(server)
    server.listed["created"] = 2
    caption(server)
    record = entry_of(tmp_path / "run", "captionqa_caption")
    assert record["model"]["revisions"] == {"served": "out/checkpoint-1"}
    server.listed["root"] = "out/checkpoint-2"
    with pytest.raises(tellback.InputError, match=r"checkpoint-1.*out/checkpoint-2"):
        caption(server)


def varying(word, choices, seed):
    """Each image has its own draws, so the order in which requests arrive changes nothing."""
    draws = [random.Random(f"{seed} {word} {image}") for image in range(40)]
    return lambda image: f"{OPENING}{word} number {draws[image].randrange(choices)} stands."


def drifting(word, chance, seed):
    """As a server that batches: at any word, a near-tie may fall the other way."""
    draws = [random.Random(f"{seed} {word} {image}") for image in range(40)]

    def reply(image):
        words = [str(image), *("an" if draws[image].random() < chance else "a" for _ in range(28))]
        words[1 + image % 20] = word
        return " ".join(words)

    return reply


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("choices", [2, 1000])
def test_a_server_that_varies_is_told_from_one_that_has_changed(caption, serve, seed, choices):
    reply = varying("kite", choices, seed)
    first = caption(server := serve(lambda seen: reply(seen.colors[0][0])))
    assert replies_of(caption(server)) == replies_of(first)
    assert len(server.seen) <= 96
    reply = varying("boat", choices, seed)
    with pytest.raises(tellback.InputError, match="no longer"):
        caption(server)


def is_refused(then, now, count):
    stored = {str(image): Reply(then(image)) for image in range(count)}
    spec = SimpleNamespace(name="scripted", flag="--model_args")
    try:
        verify_same_model(spec, stored, lambda keys: {key: Reply(now(int(key))) for key in keys})
    except tellback.InputError:
        return True
    return False


# At levels of 10% and 1%, 400 trials give more false alarms with a chance below 0.5%.
@pytest.mark.parametrize(("count", "most"), [(5, 56), (40, 10)])
@pytest.mark.parametrize(("server", "amount"), [(varying, 2), (drifting, 0.01)])
def test_how_often_a_server_that_varies_is_refused(server, amount, count, most):
    same = [server("kite", amount, seed) for seed in range(400)]
    assert sum(is_refused(reply, reply, count) for reply in same) <= most
    changed = [[server(word, amount, seed) for word in ("kite", "boat")] for seed in range(40)]
    assert sum(is_refused(*pair, count) for pair in changed) >= 38


@pytest.mark.parametrize(("count", "least"), [(1, 1), (2, 2), (8, 2), (9, 3), (16, 4)])
def test_a_steady_server_is_refused_once_a_quarter_of_its_replies_change(count, least):
    def changing(first):
        return lambda image: f"{'boat' if image < first else 'kite'} number {image}"

    assert is_refused(changing(0), changing(least), count)
    assert not is_refused(changing(0), changing(least - 1), count)


def test_a_changed_server_that_answers_only_one_request_is_refused(caption, serve):
    caption(server := serve(saying("kite")))
    server.script = lambda seen: Raw(400) if seen.colors[0][0] else saying("boat")(seen)
    with pytest.raises(tellback.InputError, match=r"1 of 1\b"):
        caption(server)


def test_a_server_that_stops_answering_during_the_check_is_not_trusted(caption, serve):
    first = caption(server := serve(saying("kite")), ",max_retries=1,max_wait=1")
    server.script = lambda seen: saying("boat")(seen) if len(server.seen) <= 16 else Raw(500)
    again = caption(server, ",max_retries=1,max_wait=1")
    assert replies_of(again) == replies_of(first)
    assert [note["kind"] for note in again["typed_notes"]] == ["unchecked_server"]


def test_a_near_tie_that_falls_the_other_way_is_allowed(caption, serve):
    caption(server := serve(saying("kite")))
    server.script = lambda seen: saying("boat" if seen.colors[0][0] in (0, 2) else "kite")(seen)
    assert caption(server)["notes"] == []
    assert len(server.seen) > 4


def test_a_server_that_is_gone_leaves_the_result_with_a_warning(caption):
    server = ChatServer(saying("kite"))
    with serving(server.handler()) as server.url:
        first = caption(server, ",max_retries=1")
    again = caption(server, ",max_retries=1")
    assert replies_of(again) == replies_of(first)
    assert [note["kind"] for note in again["typed_notes"]] == ["unchecked_server"]


@pytest.mark.parametrize(
    ("text", "ending"), [("!!!!", "length"), ("!" * 64, "stop"), ("the " * 30, "length")]
)
def test_one_token_over_and_over_is_no_caption(caption, serve, text, ending):
    server = serve(lambda _: Raw(body=completion(text, ending)))
    with pytest.raises(tellback.RunError, match=r"one token.*bfloat16"):
        caption(server)
    server.script = saying("kite")  # it has been put right, and nothing senseless is reused
    assert all("kite" in reply for reply in replies_of(caption(server)).values())


def test_a_few_such_captions_are_counted_and_left_empty(caption, serve, tmp_path):
    odd = {0: "!" * 64, 1: "Ha ha ha ha", 2: "1111"}
    result = caption(serve(lambda seen: odd.get(seen.colors[0][0], "A kite.")))
    assert result["unfinished"] == {"i0": "repeats"}
    captions = json.loads((tmp_path / "run/captions.json").read_text())
    assert [captions[name] for name in ("i0", "i1", "i2")] == ["", "Ha ha ha ha", "1111"]
    assert read_lines(result["files"]["samples"])[0]["reply_details"][0]["repeats"]


def test_the_stock_command_catches_them_too(encqa):
    with pytest.raises(tellback.RunError, match="one token"):
        stock("encqa", ScriptedLM(lambda _: "!" * 64), {"data": str(encqa)})
