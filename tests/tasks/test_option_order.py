"""Questions whose options refer to each other keep their order."""

import pytest

import tellback
from support import write_json, write_lines
from support.data import RED, png
from support.models import ScriptedLM
from tellback import InputError
from tellback.captions import mcqa
from tellback.captions.option_order import depends_on_order
from tellback.tasks.captionqa import data as captionqa_data

CHOICES = ["red", "round", "Both A and B", "None of the above"]
WRITTEN = "A. red\nB. round\nC. Both A and B\nD. None of the above\n"
REFERRING = """Both A and B|A or C|Neither 1 nor 2|(a) and (b)|a & b|A, B, and C|AB|A-C|Only B
|B only|Same as (a)|Option 2|both a and c are correct|1 and 3|The first two|the second option
|None of the above|All of the above.|all above|All the above are true|None of these|Neither|Both
|None of the other options|以上都不是|以上皆是|A和B|A、B都对|①和②|上記のすべて|위의 모든 것
|Todas las anteriores|A y B|Aucune des réponses ci-dessus|Keine der oben genannten
|Все перечисленное|A и B|جميع ما سبق"""  # noqa: RUF001
PLAIN = """A dog|A man and a dog|Above the table|The lamp is above|Vitamin C|7 or 8|X and Y|None
|T-shirt|A T-shirt|It's a cat|3.5|1,250|Both hands|The first man|(a) red|50以上|0 or 1|All of it"""


@pytest.mark.parametrize("option", REFERRING.replace("\n", "").split("|"))
def test_an_option_that_refers_to_others_is_found(option):
    assert depends_on_order("Which?", ["red", "green", "blue", option])


@pytest.mark.parametrize("option", PLAIN.replace("\n", "").split("|"))
def test_an_ordinary_option_is_not(option):
    assert not depends_on_order("Which?", ["red", "green", "blue", option])


@pytest.fixture
def given(tmp_path):
    """Six questions whose answer is C, and then an ordinary one."""
    (tmp_path / "a.png").write_bytes(png(RED))
    asked = [
        {"question": f"Which, {n}?", "choices": CHOICES, "answer": CHOICES[2]} for n in range(6)
    ]
    asked.append({"question": "What colour?", "choices": ["red", "x", "y", "z"], "answer": "red"})
    row = {"images": ["a.png"], "video": "a.mp4", "questions": asked}
    data = write_lines(tmp_path / "set.jsonl", [{"id": "a", **row}, {"id": "b", **row}])
    return {"data": data, "captions": write_json(tmp_path / "c.json", {"a": "Red.", "b": "Round."})}


def faultless(seen):
    """It goes by what the options mean, so C is right only after the two that it names."""
    if "What colour?" in seen.text:
        return next(line[0] for line in seen.text.split("\n") if line[3:] == "red")
    return "C" if WRITTEN in seen.text else "unsure"


def kinds_of(result):
    return {note["kind"]: note["count"] for note in result["typed_notes"]}


@pytest.mark.parametrize(
    ("benchmark", "options"), [("captionqa", {}), ("video", {"abstention": 1})]
)
def test_a_faultless_reader_scores_one(given, benchmark, options):
    reader = ScriptedLM(faultless)
    result = tellback.run(benchmark, reader=reader, options=options, **given)
    assert result["metrics"][result["headline"]] == 1
    assert sum(f"{WRITTEN}E. Cannot answer from" in seen.text for seen in reader.seen) == 12
    assert kinds_of(result)["kept_order"] == 12


def test_the_controls_and_the_audit_keep_the_order(given):
    lm, reader = (ScriptedLM(lambda s: faultless(s) if "?" in s.text else "Red.") for _ in "ab")
    controls = {"blind": True, "direct": True}
    tellback.run("captionqa", data=given["data"], model=lm, reader=reader, options=controls)
    tellback.audit_reader("captionqa", reader=reader, **given)
    asked = [seen.text for seen in lm.seen + reader.seen if "Which," in seen.text]
    assert all(WRITTEN in text for text in asked)
    assert {text.split(WRITTEN)[1][:9] for text in asked} == {"E. Cannot", "\nAnswer:", "Answer wi"}


def test_the_public_set_keeps_its_authors_shuffle(given, monkeypatch):
    monkeypatch.setattr(captionqa_data, "is_public_set", lambda *_: True)
    result = tellback.run("captionqa", reader=(reader := ScriptedLM()), **given)
    # random.Random(0) first shuffles five places to 2, 1, 0, 4, 3.
    first = next(
        seen.text for seen in reader.seen if "Which, 0?" in seen.text and "Red." in seen.text
    )
    assert "A. Both A and B\nB. round\nC. red\nD. Cannot answer" in first
    assert not kinds_of(result).keys() & {"kept_order", "lost_order"}


def test_a_run_that_shuffled_them_is_marked_and_asks_only_those_again(given, tmp_path, monkeypatch):
    given |= {"reader_args": "model=m"}
    with monkeypatch.context() as before:
        before.setattr(mcqa, "depends_on_order", lambda *_: False)
        tellback.run("captionqa", reader=ScriptedLM(faultless), output_path=tmp_path / "r", **given)
    footnotes = tellback.table(tmp_path / "r")["footnotes"].values()
    assert any("12 question(s) were asked with shuffled options" in text for text in footnotes)
    reader = ScriptedLM(faultless)
    result = tellback.run("captionqa", reader=reader, output_path=tmp_path / "r", **given)
    assert (len(reader.seen), result["metrics"]["acc,official"]) == (12, 1)


def test_a_blank_choice_may_not_shift_the_letters(tmp_path):
    (path := tmp_path / "set.csv").write_text("id,question,A,B,C,D,answer\n1,Q,x,,y,A and C,D")
    with pytest.raises(InputError, match=r"line 2: .*shift"):
        tellback.score("captionqa", write_json(tmp_path / "r.json", {"1/0": "C"}), data=path)
