"""Replies that were cut off or refused, from a scripted server."""

import json

import pytest

import tellback
from support import entry_of, read_lines, replies_of, write_json, write_lines
from support.data import RED, answer_charts, is_probe, name_colors, png, read_colors
from support.server import CHECKED, Raw, completion, rejection
from tellback import InputError, RunError

SERVED = "local-chat-completions"
THINKING = Raw(body=completion("<think>Let me take a", "length"))
ALLOWED = {"allow_unfinished": True}


@pytest.fixture
def many(tmp_path):
    """200 images with a question each, whose answer is in the caption."""
    (tmp_path / "red.png").write_bytes(png(RED))
    question = {"question": "Which?", "choices": ["red", "blue"], "answer": "red"}
    rows = [{"id": f"i{n}", "images": ["red.png"], "questions": [question]} for n in range(200)]
    return {
        "data": write_lines(tmp_path / "many.jsonl", rows),
        "captions": write_json(tmp_path / "many.json", {f"i{n}": f"red {n}" for n in range(200)}),
    }


@pytest.fixture
def read(serve, many, tmp_path):
    def with_reader(script, folder="run", first=200, **settings):
        data = write_lines(tmp_path / f"first-{first}.jsonl", read_lines(many["data"])[:first])
        settings = {"data": data} | settings
        server = serve(script) if callable(script) else script
        given = {"reader": SERVED, "reader_args": server.args, "output_path": tmp_path / folder}
        return tellback.run("captionqa", **many | given | settings)

    return with_reader


def failing_on(numbers, response):
    captions = [f"Caption:\nred {number}\n" for number in numbers]
    return lambda seen: response if seen.text.startswith(tuple(captions)) else read_colors(seen)


@pytest.mark.parametrize(
    ("response", "why"),
    [
        (THINKING, "in_reasoning"),
        (Raw(body=completion("", "length")), "in_reasoning"),
        (Raw(body=completion(None, "length", reasoning_content="A, or")), "in_reasoning"),
        (Raw(body=completion("Let me take a", "length")), "no_option"),
    ],
)
def test_a_few_are_named_and_score_as_unparsed_under_every_filter(read, response, why):
    result = read(failing_on([3, 8], response), first=20)
    assert result["unfinished"] == {"i3/0": why, "i8/0": why}
    for name in ("official", "flexible"):
        assert [result["metrics"][f"{m},{name}"] for m in ("acc", "unparsed")] == [0.9, 0.1]


def test_a_reader_that_is_cut_off_after_its_letter_has_finished(read):
    result = read(lambda seen: Raw(body=completion(f"{read_colors(seen)}. It", "length")), first=9)
    assert (result["unfinished"], result["metrics"]["acc,official"]) == ({}, 1)


def test_a_reader_that_is_always_cut_off_in_a_sentence_has_no_score(read):
    with pytest.raises(RunError, match=r"4 cut off.*option"):
        read(lambda _: Raw(body=completion("Hmm, I would say option B seems", "length")), first=4)


def test_the_count_reaches_every_output(serve, read, cli, many, tmp_path):
    read(server := serve(failing_on([3], THINKING)), first=20)
    server.script = read_colors
    read(server, "other", first=20)
    run, warning = tmp_path / "run", "1 of 20 replies are unfinished"
    assert entry_of(run, "captionqa")["unfinished"] == {"i3/0": "in_reasoning"}
    assert warning in (run / "report.html").read_text()
    assert "Let me take a" in (run / "report.html").read_text()
    for command in (
        ["score", "captionqa", "--predictions", run],
        ["compare", run, tmp_path / "other"],
        ["compare", run, tmp_path / "other", "--format", "markdown"],
    ):
        done = cli(*command)
        assert (done.returncode, warning in done.stdout) == (0, True), done.stderr


def test_readers_with_other_budgets_are_not_compared(read, tmp_path):
    read(needing(500), first=4)
    read(needing(500), "other", first=4, reader_gen_kwargs="max_think_toks=600")
    with pytest.raises(InputError, match=r"max_think_toks .*8192.*600"):
        tellback.compare([tmp_path / "run", tmp_path / "other"])


def test_too_many_stop_the_run_early_and_name_the_flags(serve, cli, many, tmp_path):
    server = serve(lambda _: THINKING)
    line = ["run", "captionqa", "--data", many["data"], "--captions", many["captions"], "--json"]
    line += ["--reader", SERVED, "--reader_args", server.args, "--output_path", tmp_path / "run"]
    done = cli(*line)
    assert (done.returncode, done.stdout) == (1, "")
    assert "--reader_gen_kwargs max_think_toks=16384" in done.stderr
    assert "--option allow_unfinished=true" in done.stderr
    assert "enable_thinking" not in done.stderr  # which was sent already
    assert len(server.seen) < 72
    assert not list((tmp_path / "run").glob("results*"))

    result = json.loads(cli(*line, "--option", "allow_unfinished=true").stdout)
    assert (len(result["unfinished"]), result["metrics"]["score,official"]) == (200, 0)
    assert tellback.score("captionqa", tmp_path / "run")["unfinished"] == result["unfinished"]


def test_just_over_a_tenth_bars_a_score(read):
    with pytest.raises(RunError, match=r"3 ended.*reasoning"):
        read(failing_on([1, 2, 3], THINKING), first=29)


def test_an_unlucky_start_does_not_stop_a_sound_run(read):
    assert len(read(failing_on([0, 6, 12, 18], THINKING))["unfinished"]) == 4


def needing(tokens, script=read_colors):
    """A model with no switch, which must think for this long."""

    def reply(seen):
        if seen.settings["max_tokens"] < tokens:
            return Raw(body=completion("", "length", reasoning_content="Hm, A"))
        return Raw(body=completion(script(seen), reasoning_content="Hm, A? No."))

    return reply


def test_a_reasoning_server_gets_a_recorded_budget(read, tmp_path):
    result = read(needing(500), first=12)
    assert (result["metrics"]["acc,official"], result["unfinished"]) == (1, {})
    entry = entry_of(tmp_path / "run", "captionqa")
    used = entry["generation_kwargs"]
    assert (used["max_gen_toks"], used["max_think_toks"]) == (4, 8192)
    assert entry["replies"]["settings"][0]["sent"]["max_tokens"] == 8196
    assert (
        read_lines(result["files"]["samples"])[0]["reply_details"][0]["reasoning"] == "Hm, A? No."
    )


def test_the_advised_flag_asks_again_only_for_the_unfinished(serve, read):
    short, long = needing(500), needing(9000)
    server = serve(lambda seen: (long if "red 1" in seen.text else short)(seen))
    with pytest.raises(RunError, match="max_think_toks=16384"):
        read(server, first=12)
    server.seen.clear()
    unchecked = {"reader_args": f"{server.args},check_server=False"}
    result = read(server, first=12, reader_gen_kwargs="max_think_toks=16384", **unchecked)
    assert result["metrics"]["acc,official"] == 1
    assert {seen.text.split("\n")[1] for seen in server.seen} == {"red 1", "red 10", "red 11"}


def with_a_switch(script):
    def reply(seen):
        is_off = seen.settings.get("chat_template_kwargs") == {"enable_thinking": False}
        if is_off:
            return script(seen)
        if seen.settings["max_tokens"] < 100:  # its template opened the block, so there is no tag
            return Raw(body=completion("A user wants", "length"))
        return f"A user wants a letter.</think>{script(seen)}"

    return reply


def test_a_served_readers_thinking_is_switched_off(read, tmp_path):
    assert read(with_a_switch(read_colors), first=12)["metrics"]["acc,official"] == 1
    entry = entry_of(tmp_path / "run", "captionqa")
    assert entry["generation_kwargs"]["enable_thinking"] is False
    assert entry["replies"]["with_reasoning"] == 0


@pytest.mark.parametrize(("switch", "thoughts"), [("", 6), (",enable_thinking=False", 0)])
def test_a_served_model_thinks_unless_told_not_to(serve, encqa, tmp_path, switch, thoughts):
    arguments = serve(with_a_switch(answer_charts)).args + switch
    result = tellback.run(
        "encqa", model=SERVED, model_args=arguments, data=encqa, output_path=tmp_path
    )
    assert replies_of(result)["0"] == "b."
    assert result["metrics"]["acc,flexible"] == 0.5
    assert entry_of(tmp_path, "encqa")["replies"]["with_reasoning"] == thoughts


def test_a_readers_empty_reply_is_a_failed_request(serve, read):
    server = serve(failing_on([3], ""))
    with pytest.raises(RunError, match=r"1 of 20.*i3/0.*empty"):
        read(server, first=20, options=ALLOWED, reader_args=server.args + ",max_retries=1")


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (Raw(body=completion(None, refusal="I will not.")), "I will not."),
        (Raw(body=completion("", "content_filter")), "content_filter"),
        (rejection("Blocked by our content management policy."), "Blocked by our"),
    ],
)
def test_a_refusal_is_kept_and_can_be_passed_over(serve, read, response, words):
    server = serve(failing_on([3], response))
    with pytest.raises(RunError, match=f"1 refused.*i3/0.*{words}"):
        read(server, first=20)
    server.seen.clear()
    result = read(server, first=20, options=ALLOWED)
    assert (result["unfinished"], len(server.seen)) == ({"i3/0": "refused"}, CHECKED)
    assert result["metrics"]["acc,official"] == 0.95
    assert words in read_lines(result["files"]["samples"])[3]["reply_details"][0]["refusal"]


def test_a_thought_never_becomes_a_caption_or_a_submission(serve, captionqa, tmp_path):
    def caption(seen):
        return THINKING if len(seen.colors) > 1 else f"<think>Gray?</think>{name_colors(seen)}"

    reader = serve(lambda seen: "A" if "Caption:\n\n" in seen.text else read_colors(seen))
    result = tellback.run(
        "captionqa",
        **{"model": SERVED, "model_args": serve(caption).args},
        **{"reader": SERVED, "reader_args": reader.args},
        **{"data": captionqa, "options": ALLOWED, "output_path": tmp_path / "run"},
    )
    captions = json.loads((tmp_path / "run/captions.json").read_text())
    assert captions == {"nat_1": "red", "nat_2": "green", "emb_1": ""}
    assert any("1 of 3 replies are unfinished" in note for note in result["notes"])
    assert sum(map(is_probe, reader.seen)) == 1
    with pytest.raises(InputError, match="emb_1"):
        tellback.export(tmp_path / "run")


def test_saved_replies_that_end_in_reasoning_get_no_score(encqa, tmp_path):
    saved = write_json(tmp_path / "saved.json", {str(n): "<think>B, or 100" for n in range(6)})
    with pytest.raises(RunError, match=r"6 ended.*reasoning"):
        tellback.score("encqa", saved, data=encqa)
    metrics = tellback.score("encqa", saved, data=encqa, options=ALLOWED)["metrics"]
    assert (metrics["acc,official"], metrics["acc,flexible"]) == (0, 0)


@pytest.mark.parametrize("response", [THINKING, ""])
def test_an_audit_calls_such_a_reader_unfit(serve, many, response):
    arguments = serve(lambda _: response).args + ",max_retries=1"
    result = tellback.audit_reader(reader=SERVED, reader_args=arguments, limit=6, **many)
    assert (result["fit"], result["readers"][0]["unparsed"]) == (False, 1)
    assert ("unfinished" in result["verdict"]) == (response is THINKING)
