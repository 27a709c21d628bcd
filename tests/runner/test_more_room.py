"""A reply that the token limit cut off before its answer is asked again, or else counted."""

import json

import pytest

import tellback
from support import REPOSITORY, entry_of, replies_of
from support.data import answer_charts, judge, read_colors
from support.models import ScriptedLM, stock
from support.server import Raw, completion
from tellback import RunError

SERVED = "local-chat-completions"
ALLOWED = {"allow_unfinished": True}


def limited(script):
    """A server whose every word is a token."""

    def reply(seen):
        words, limit = script(seen).split(" "), seen.settings["max_tokens"]
        return Raw(body=completion(" ".join(words[:limit]), "length" if words[limit:] else "stop"))

    return reply


def chatty(words):
    opening = "Looking at the chart, the mark for A is about 30, and " + "so on, " * (words // 2)
    return lambda seen: f"{opening}so the answer is: {answer_charts(seen)}"


def kinds_in(result):
    return {note["kind"]: note["count"] for note in result["typed_notes"]}


@pytest.fixture
def charts(serve, encqa, tmp_path):
    def run(script, **more):
        run.server = server = serve(limited(script))
        given = {"model": SERVED, "model_args": server.args, "output_path": tmp_path / "run"}
        return tellback.run("encqa", data=encqa, **given | more)

    return run


@pytest.mark.parametrize(("words", "room"), [(100, 256), (300, 1024)])
def test_a_long_opening_gets_more_room_and_a_footnote(charts, tmp_path, words, room):
    result = charts(chatty(words))
    assert result["metrics"]["acc,flexible"] == 0.5  # as for the bare answers
    assert (result["unfinished"], kinds_in(result)["asked_again"]) == ({}, 6)
    record = entry_of(tmp_path / "run", "encqa")
    assert record["generation_kwargs"]["max_gen_toks"] == 64
    assert max(used["max_gen_toks"] for used in record["replies"]["settings"]) == room
    footnotes = tellback.table(tmp_path / "run")["footnotes"].values()
    assert any("asked again with more room" in text for text in footnotes)


def test_a_reply_that_is_still_cut_off_is_unfinished(charts):
    with pytest.raises(RunError, match=r"6 of 6.*unfinished.*max_gen_toks=2048"):
        charts(chatty(2000))
    result = charts(chatty(2000), options=ALLOWED)
    assert (len(result["unfinished"]), result["metrics"]["unparsed,flexible"]) == (6, 1)


def test_a_limit_that_the_user_chose_is_kept(charts):
    with pytest.raises(RunError, match="max_gen_toks=64"):
        charts(chatty(100), gen_kwargs="max_gen_toks=20")
    assert not {80, 320} & {seen.settings["max_tokens"] for seen in charts.server.seen}


@pytest.mark.parametrize(
    ("reply", "is_asked_again"),
    [
        ("Right, this is a question about colour. The answer is {}", True),
        ("Let me think about it. {}", True),
        ("根据 图中 的 选项A 不对 所以 the answer is {}", True),
        ("{}. That is what the caption says", False),
        ("The answer is {} because of the caption", False),
    ],
)
def test_a_reader_keeps_the_authors_limit_if_it_has_answered(
    serve, captionqa, tmp_path, reply, is_asked_again
):
    server = serve(limited(lambda seen: reply.format(read_colors(seen))))
    result = tellback.run(
        "captionqa",
        **{"data": captionqa, "captions": captionqa / "captions.json"},
        **{"reader": SERVED, "reader_args": server.args, "output_path": tmp_path / "run"},
    )
    assert result["metrics"]["acc,flexible"] == 1
    assert ("asked_again" in kinds_in(result)) == is_asked_again
    assert all((len(text.split()) > 4) == is_asked_again for text in replies_of(result).values())


@pytest.mark.parametrize("is_cut_inside", [False, True])
def test_a_judges_json_counts_only_with_all_its_scores(serve, crai, is_cut_inside):
    def script(seen):
        scores, reason = judge(seen)[1:-1], '"reason": "' + "it is fine " * 200 + '"'
        return f"{{{reason}, {scores}}}" if is_cut_inside else f"{{{scores}, {reason}}}"

    result = tellback.run("crai", data=crai, model=SERVED, model_args=serve(limited(script)).args)
    assert result["metrics"]["n_scored,flexible"] == 6
    assert ("asked_again" in kinds_in(result)) == is_cut_inside


def test_a_lenient_filter_never_scores_half_a_list(serve, tmp_path):
    (folder := tmp_path / "tasks/listing").mkdir(parents=True)
    (folder / "hooks.py").write_text(
        "from tellback.tasks.definition import reading\n"
        "from tellback.tasks.metrics import share\n"
        "documents = lambda *_: [{'id': 'a', 'cluster': 'a', 'groups': {}, 'target': ''}]\n"
        "count = reading(lambda reply, doc: [reply.count('true'), reply.count('false')])\n"
        "outcome = lambda doc, read: {'met': read[0][0] / sum(read[0])}\n"
        "metrics = lambda docs: [share('met')]\n"
    )
    (folder / "listing.yaml").write_text(
        f"include: {REPOSITORY / 'tasks/defaults.yml'}\ntask: listing\ndoc_to_text: List them.\n"
        "documents: !function hooks.documents\nprocess_results: !function hooks.outcome\n"
        "metrics: !function hooks.metrics\ngeneration_kwargs: {max_gen_toks: 4}\n"
        "filter_list: [{name: flexible, filter: [{function: custom, filter_fn: !function hooks.count}]}]\n"  # noqa: E501
    )
    server = serve(limited(lambda _: json.dumps([True] * 4 + [False] * 4)))
    result = tellback.run(
        "listing", include_path=folder.parent, model=SERVED, model_args=server.args
    )
    assert result["metrics"]["met,flexible"] == 0.5


def test_a_model_that_never_stops_is_given_up_on_early(serve, captionqa):
    question = {"question": "Which?", "choices": ["red", "blue"], "answer": "red"}
    image = str(captionqa / "red.png")
    rows = [{"id": f"i{n}", "images": [image], "questions": [question]} for n in range(200)]
    server = serve(limited(lambda _: " ".join(f"word{n}" for n in range(400))))
    given = {"data": rows, "captions": {row["id"]: "red" for row in rows}}
    with pytest.raises(RunError, match=r"\b25 .*first 25.*unfinished"):
        tellback.run("captionqa", reader=SERVED, reader_args=server.args, **given)
    assert sum(seen.settings["max_tokens"] == 256 for seen in server.seen) == 25


def test_cut_off_captions_and_a_few_unparsed_replies_are_footnotes(serve, captionqa, tmp_path):
    question = {"question": "Which?", "choices": ["red", "blue"], "answer": "red"}
    rows = [
        {"id": f"i{n}", "images": [str(captionqa / f"{color}.png")], "questions": [question]}
        for n, color in enumerate(["green"] + ["red"] * 19)
    ]
    captioner = serve(limited(lambda seen: "red" if seen.colors[0][0] else "it is green today"))
    reader = ScriptedLM(lambda seen: "Hm." if "it is" in seen.text else seen.letter_of("red"))
    tellback.run(
        "captionqa",
        **{"data": rows, "model": SERVED, "model_args": captioner.args, "reader": reader},
        **{"gen_kwargs": "max_gen_toks=3", "output_path": tmp_path / "run"},
    )
    footnotes = " ".join(tellback.table(tmp_path / "run")["footnotes"].values())
    assert "the limit of 3 tokens cut off replies for 1 of 20 items" in footnotes
    assert "1 of 20 replies are unparsed" in footnotes


def test_a_failed_request_under_the_stock_command_gives_no_score(serve, encqa):
    from lm_eval.models.openai_completions import LocalChatCompletion

    broken = Raw(body={"choices": [{"index": 0, "message": {"content": None}}]})
    server = serve(lambda seen: broken if "longest" in seen.text else answer_charts(seen))
    lm = LocalChatCompletion(base_url=f"{server.url}/v1/chat/completions", model="m")
    with pytest.raises(RunError, match="1 missing"):
        stock("encqa", lm, {"data": str(encqa)})
    results, _ = stock("encqa", lm, {"data": str(encqa)} | ALLOWED)
    assert "[1 unfinished]" in results["alias"]
