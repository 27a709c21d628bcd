"""Scores with shortened captions, and what the verdict makes of them."""

from collections import Counter

import pytest

import tellback
from support.claims import captioner, field, models, read, write_claims
from support.data import name_colors, read_colors
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.utils.words import count_words, truncate_to_words

ALL = "shape is square. size is small. light is even."


def swept(tmp_path, rests, limits, task="claims"):
    return tellback.run(
        "claims",
        task=task,
        data=write_claims(tmp_path / "set", 24),
        model=[ScriptedLM(captioner(rest)) for rest in rests.values()],
        model_args=[{"model": name} for name in rests],
        reader=ScriptedLM(read),
        options={"word_limits": limits},
        output_path=tmp_path / "run",
    )


def test_the_verdict_says_when_a_lead_is_only_length(tmp_path):
    verdict = swept(tmp_path, {"long": ALL, "short": "shape is square."}, "3,6,9")["table"][
        "verdict"
    ]
    assert "long is clearly ahead of short (100.0%" in verdict
    assert (
        "At equal length, the lead of long over short is gone (captions cut to 6 words" in verdict
    )
    assert "Score with shortened captions" in (tmp_path / "run/report.html").read_text()
    assert "the lead of long over short is gone" in tellback.compare(tmp_path / "run")["verdict"]
    assert {row["6 words"] for row in tellback.items(tmp_path / "run")} == {0, 1}


def test_the_verdict_says_when_a_lead_holds(tmp_path):
    verdict = swept(tmp_path, {"full": ALL, "vague": "it looks nice " * 3}, "6")["verdict"]
    assert "full keeps its lead (captions cut to 6 words; +25.0 points" in verdict


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ("6,9", "At equal length, the lead of short over long is gone (captions cut to 6 words"),
        ("9", "With shorter but unequal captions, short keeps its lead"),
    ],
)
def test_shorter_captions_that_lead_are_not_called_equally_long(tmp_path, limits, expected):
    rests = {"short": "shape is square.", "long": "shape is square. size is huge. light is even."}
    verdict = swept(tmp_path, rests, limits, "claims_made")["table"]["verdict"]
    assert "short is clearly ahead of long (100.0%" in verdict
    assert expected in verdict
    assert ("At equal length" in verdict) != ("cut to 9" in verdict)


def test_the_items_give_a_cut_captions_score_or_none_of_it(tmp_path, caplog):
    def reader(seen):
        is_cut_short = "List the claims" in seen.text and field(seen, "Caption").endswith("size is")
        return read(seen) + "\n- size is unknown." * is_cut_short

    tellback.run(
        "claims",
        task="claims_made",
        data=write_claims(tmp_path / "set"),
        options={"word_limits": "5,6"},
        output_path=tmp_path / "run",
        **models(captioner("size is huge. shape is square."), reader),
    )
    rows = tellback.items(tmp_path / "run")
    assert Counter(row["6 words"] for row in rows) == {0: 3, 1: 3, None: 3}
    assert "5 words" not in rows[0]
    assert "control '5 words'" in caplog.text


def test_a_caption_that_fits_is_not_read_again_and_old_limits_go(captionqa, tmp_path):
    def run(limits, **settings):
        used = models(name_colors, read_colors)
        given = {"data": captionqa, "output_path": tmp_path, "options": {"word_limits": limits}}
        return tellback.run("captionqa", **given, **used, **settings), used["reader"].seen

    run(None)
    planned, _ = run("1,2", dry_run=True)
    result, seen = run("1,2")
    assert planned["to_send"] == len(seen) == 2  # the questions about the one caption of two words
    assert list(result["controls"]) == ["1 words", "2 words"]
    run("2")
    names = [column["name"] for column in tellback.table(tmp_path, columns=["headline"])["columns"]]
    assert names == ["score", "2 words", "words"]


def test_faulty_limits_are_refused(captionqa):
    for limits in ("0", "fifty", "50;100"):
        with pytest.raises(InputError, match="Option 'word_limits'"):
            tellback.run("captionqa", data=captionqa, options={"word_limits": limits}, **models())
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    with pytest.raises(InputError, match=r"word_limits.*further"):
        stock("captionqa", ScriptedLM(), options | {"word_limits": "5"})


def test_words_are_counted_in_any_script():
    assert truncate_to_words("One two\n\nthree four", 3) == "One two\n\nthree"
    assert (count_words("一只猫。 A cat"), truncate_to_words("一只猫。在这", 3)) == (5, "一只猫。")
