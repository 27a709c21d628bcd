import pytest

import tellback
from support import write_json
from support.data import CRAI_HEADER, judge, write_crai
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.tasks.crai.reading import read_rating, read_scores
from tellback.tasks.crai.scoring import compute_composite

SCORES = {"cea": 0.9, "cc": 0.8, "cs": 0.75, "ci": 1.0, "hp": 0.0}
BODY = '"CEA": 0.9, "CC": 0.8, "CS": 0.75, "CI": 1, "HP": 0'
PAIRS = [[(p, 0, 0), (0, 20 * (2 * p + v), 0)] for p in (1, 2, 3) for v in (1, 2)]


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{{{BODY}}}\n```",
        f"Here is my view.\n{{{BODY},}}",
        f"{{{BODY.lower()}}}",
        '{"CRAI_CEA": "0.9", "CRAI_CC": "0.8", "CRAI_CS": ".75", "CRAI_CI": "1", "CRAI_HP": "0"}',
        "**CEA**: 0.9\nCC: 0.8\nCultural Specificity: 0.75\nCI = 1.0\nHP: 0",
        f"<think>{{{BODY.replace('0.9', '0.1')}}}</think>{{{BODY}}}",
        f"Draft {{{BODY.replace('0.9', '0.1')}}} Final {{{BODY}}}",
        f"Draft {{{BODY.replace('0.75', '0.1')}}} Final {{{BODY}}}",
        f"{{{BODY}}}".replace("0.9", '{"why": "fine", "score": 0.9}'),
    ],
)
def test_judge_replies_that_are_read(reply):
    assert read_scores(reply) == SCORES


@pytest.mark.parametrize("wrong", ["8", "-0.1", "null", '"1/10"', "0,9", '"0-1"', "true", "1%"])
def test_a_bad_score_is_never_filled_in_or_clipped(wrong):
    assert read_scores(f"{{{BODY.replace('0.9', wrong)}}}") is None


def test_incomplete_judge_replies_are_unparsed():
    assert read_scores('{"CEA": 1, "CC": 1, "CS": 1, "CI": 1}') is None
    assert read_scores("{" + BODY) is None  # cut off: "0" may have been going to be "0.5"


def test_ratings():
    replies = [" 3.", "0", "Rating: 2/4", "four", "5", "0.75", "3/5", "2/2", "good"]
    assert list(map(read_rating, replies)) == [0.75, 0, 0.5, 1, None, None, None, None, None]


def test_composite():
    assert compute_composite(SCORES) == 0.78
    assert compute_composite(dict.fromkeys(SCORES, 0) | {"hp": 1}) == -0.1


def test_both_images_arrive_in_order_and_metrics_follow(crai):
    metrics, _ = stock("crai", lm := ScriptedLM(judge), {"data": str(crai)})
    assert sorted(seen.colors for seen in lm.seen) == PAIRS
    assert "Qatari" in lm.seen[0].text
    assert "A dhow at {dusk}" in lm.seen[0].text
    expected = {"spearman": 1, "mae": 0.09, "bias_cea": 0.1, "mae_hp": 0, "n_scored": 6}
    assert {key: metrics[f"{key},flexible"] for key in expected} == pytest.approx(expected)
    assert metrics["spearman_hp,flexible"] is None


def test_dimensions_are_asked_one_at_a_time(crai):
    ratings = {"CEA,": "4", "CC,": "3", "CS,": "2", "CI,": "1", "HP,": "0"}
    lm = ScriptedLM(lambda seen: next(r for key, r in ratings.items() if key in seen.text))
    _, samples = stock("crai_dimensions", lm, {"data": str(crai)})
    assert sorted(seen.colors for seen in lm.seen) == [pair for pair in PAIRS for _ in range(5)]
    first = next(sample for sample in samples if sample["doc"]["id"] == "img_001_v1")
    assert first["spearman"] == (pytest.approx(0.3 + 0.15 + 0.1 + 0.05), 0.27)


def test_unparsed_items_are_counted_and_left_out(crai, tmp_path):
    lm = ScriptedLM(lambda seen: "Nice." if seen.colors == PAIRS[0] else judge(seen))
    given = {"data": crai, "options": {"allow_unfinished": True}}
    result = tellback.run("crai", model=lm, output_path=tmp_path / "run", **given)
    assert "1 of 6 items are unparsed" in result["notes"][1]
    assert "stand on 5 items" in result["notes"][1]
    assert result["metrics"]["mae,flexible"] == pytest.approx(0.09)
    again = tellback.score("crai", tmp_path / "run/predictions.tsv", **given)
    assert again["metrics"] == pytest.approx(result["metrics"])


def test_a_split_without_gold_gives_predictions(tmp_path):
    root = write_crai(tmp_path / "crai", "test", photos=[1], gold=False)
    result = tellback.run(
        "crai", model=ScriptedLM(judge), data=root, split="test", output_path=tmp_path / "run"
    )
    assert result["metrics"]["spearman,flexible"] is None
    header, first, _ = (tmp_path / "run/predictions.tsv").read_text().splitlines()
    assert header == CRAI_HEADER
    assert list(map(float, first.split("\t")[1:])) == [0.4, 0.4, 0.4, 0.4, 0, 0.36]


def test_culture_and_rubric_are_options(crai, tmp_path):
    (text := tmp_path / "rubric.txt").write_text("Judge {culture} dress {{strictly}}.")
    keyed = write_json(tmp_path / "rubric.json", {"CS": "How {culture} is it?"})
    for task, rubric, expected in [
        ("crai", text, "Judge Omani dress {{strictly}}."),
        ("crai_dimensions", text, "Judge Omani dress"),
        ("crai", keyed, "How Omani is it?"),
    ]:
        options = {"data": str(crai), "culture": "Omani", "rubric": str(rubric)}
        stock(task, lm := ScriptedLM(), options | {"allow_unfinished": True})
        assert expected in lm.seen[0].text
        assert "Qatari" not in lm.seen[0].text


def test_a_stated_composite_is_recomputed_and_missing_ids_are_refused(crai, tmp_path):
    rows = [line.split("\t")[:6] for line in (crai / "dev/gold_human.tsv").read_text().split("\n")]
    lines = [CRAI_HEADER, *("\t".join([*row, "0.123"]) for row in rows[1:])]
    (path := tmp_path / "judge.tsv").write_text("\n".join(lines))
    assert tellback.score("crai", path, data=crai)["metrics"]["mae,flexible"] == pytest.approx(0)
    path.write_text("\n".join(lines[:-1]))
    with pytest.raises(InputError, match=r"1 of 6.*img_003_v2"):
        tellback.score("crai", path, data=crai)


def test_a_missing_image_is_named(crai):
    (crai / "dev/imgs/generated/img_002_v1.png").unlink()
    with pytest.raises(InputError, match=r"captions\.tsv, line 4.*img_002_v1"):
        stock("crai", ScriptedLM(), {"data": str(crai)})
