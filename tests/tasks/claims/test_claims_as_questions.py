"""A claim that is a yes/no question has its own prompt and its own words."""

import pytest

import tellback
from support import write_json, write_lines
from support.claims import field, values
from support.data import RED, png
from support.models import ScriptedLM, stock
from tellback.tasks.claims import reading

REPLIES = {
    "It is red.": "supported",
    "Is it red?": "true",
    "Does the caption mention that it is blue?": "False.",
    "它是圆的吗\N{FULLWIDTH QUESTION MARK}": "unknown",
    "Does the caption mention a dog?": "unknown",
}


def read(seen):
    label = "Question" if "false: the caption" in seen.system + seen.text else "Claim"
    return REPLIES[field(seen, label)]


def prompts(model):
    return {f"{seen.system}\n\n{seen.text}".strip() for seen in model.seen}


@pytest.fixture
def given(tmp_path):
    (tmp_path / "red.png").write_bytes(png(RED))
    data = write_lines(tmp_path / "set.jsonl", [{"image": "red.png", "claims": [*REPLIES]}])
    return {
        "data": str(data),
        "captions": str(write_json(tmp_path / "c.json", {"red.png": "Red."})),
    }


def test_both_forms_are_scored_together_by_both_commands(given, tmp_path):
    expected = {"coverage": 2 / 5, "factuality": 2 / 3, "mentioned": 3 / 5, "unparsed": 0}
    ours, theirs = ScriptedLM(read), ScriptedLM(read)
    result = tellback.run("claims", reader=ours, output_path=tmp_path / "run", **given)
    for found in (values(result), values({"metrics": stock("claims", theirs, given)[0]})):
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert prompts(ours) == prompts(theirs)
    assert [row["picked"] for row in tellback.items(tmp_path / "run")] == [
        *("supported", "supported", "contradicted", "unmentioned", "unmentioned")
    ]


def test_a_model_that_sees_is_not_asked_about_a_caption_that_it_lacks(given):
    model = ScriptedLM(lambda _: "yes")
    models = {"model": model, "reader": ScriptedLM(read), "reader_args": "model=reader"}
    tellback.run("claims", data=given["data"], options={"direct": True}, **models)
    told = {field(s, "Claim") for s in model.seen if "take it to ask what you see" in s.text}
    assert told == REPLIES.keys() - {"It is red."}


@pytest.mark.parametrize(
    ("reply", "of_a_question", "of_a_statement"),
    [
        ("**True**", "supported", None),
        ("Yes.", "supported", "supported"),
        ("false: the", "contradicted", "not supported"),
        ("Answer: unknown", "unmentioned", None),
        ("Not mentioned", "unmentioned", "unmentioned"),
        ("No", "not supported", "not supported"),
        ("not true", None, None),
        ("true or false", None, None),
    ],
)
def test_no_stays_open_in_both_forms(reply, of_a_question, of_a_statement):
    docs = [{"is_question": True}, {}]
    assert reading.parse_verdict_or_denial([[reply]] * 2, docs) == [of_a_question, of_a_statement]
