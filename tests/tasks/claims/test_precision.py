"""The headline of a caption's own claims, and the metrics that an unfit reader is denied."""

import json
import re
import shutil

import pytest

import tellback
from support import REPOSITORY, write_json
from support.claims import captioner, field, models, read, see, values, write_claims
from support.models import ScriptedLM, stock
from tellback import InputError

NEED_ALL_VERDICTS = {"factuality", "mentioned", "f1", "invented", "unverified"}
TRUTHFUL = "shape is square. size is small. light is even."


@pytest.fixture
def claims(tmp_path):
    return write_claims(tmp_path / "set")


def withheld(*results):
    pairs = (pair for result in results for pair in values(result).items())
    return {name for name, value in pairs if value is None and not re.search("_(cat|std)", name)}


def test_every_image_counts_once_however_many_claims_it_has(claims, tmp_path):
    padding = " ".join(f"thing{number} is here." for number in range(9))
    captions = {"p0": "colour is red.", "p1": f"colour is green. {padding}", "p2": ""}
    reader = ScriptedLM(read)
    given = {"data": claims, "captions": captions, "output_path": tmp_path / "run"}
    result = tellback.run("claims", task="claims_made", reader=reader, **given)
    shares = [1, 1 / 10, 0]
    assert values(result)["precision"] == pytest.approx(sum(shares) / 3)
    squares = sum((share - sum(shares) / 3) ** 2 for share in shares)
    assert values(result)["precision_stderr"] == pytest.approx((squares / 2 / 3) ** 0.5)
    assert not any('Claim: ""' in seen.text for seen in reader.seen)
    assert "No claim was listed for 1 of 3 captions" in str(result["table"]["footnotes"])


def test_a_verdict_that_cannot_be_read_does_not_raise_the_precision(tmp_path):
    def mumbling(seen):
        is_odd = "Claim: " in seen.text and field(seen, "Claim") == "colour is green."
        return "Hmm." if is_odd else read(seen)

    given = {"data": write_claims(tmp_path), "task": "claims_made"}
    result = tellback.run("claims", **given, **models(captioner(TRUTHFUL), mumbling))
    assert values(result)["precision"] == pytest.approx(11 / 12)


def one_line(seen):
    return read(seen).replace("\n", " ")


@pytest.mark.parametrize(
    ("reader", "expected"),
    [
        (read, set()),
        (lambda seen: read(seen).replace("contradicted", "unmentioned"), NEED_ALL_VERDICTS),
        (lambda seen: read(seen).replace("unmentioned", "contradicted"), NEED_ALL_VERDICTS),
        (
            lambda seen: "supported" if "Claim: " in seen.text else read(seen),
            NEED_ALL_VERDICTS | {"coverage", "precision"},
        ),
        (one_line, {"precision", "invented", "unverified", "claims"}),
        (
            lambda seen: "none" if "List the claims" in seen.text else read(seen),
            {"precision", "invented", "unverified", "claims"},
        ),
    ],
    ids=["sound", "never contradicts", "never unmentioned", "accepts all", "one line", "no lists"],
)
def test_what_a_reader_cannot_do_is_withheld(claims, tmp_path, reader, expected):
    given = {"data": claims, "output_path": tmp_path / "run"}
    results = tellback.run("claims", **given, **models(reader=reader))
    assert withheld(*results) == expected
    rescored = (
        tellback.score("claims", tmp_path / "run", task=task) for task in ("claims", "claims_made")
    )
    assert withheld(*rescored) == expected
    board = tellback.table(tmp_path / "run", columns=["coverage,precision,invented,factuality"])
    cells = zip(board["columns"], board["rows"][0]["cells"], strict=True)
    blank = {column["name"] for column, cell in cells if cell["value"] is None}
    assert blank == expected & {"coverage", "precision", "invented", "factuality"}
    assert ("the reader fails a test" in str(board["footnotes"])) == bool(expected)
    tellback.run("claims", **given, **(again := models(reader=reader)))
    assert again["reader"].seen == []


def test_a_truthful_captioner_keeps_its_zero(claims):
    given, made = tellback.run("claims", data=claims, **models(captioner(TRUTHFUL)))
    assert (values(given)["factuality"], values(made)["invented"]) == (1, 0)


def test_a_checker_that_accepts_everything_gives_no_precision(claims):
    given = {"data": claims, "task": "claims_checked"}
    assert withheld(tellback.run("claims", checker=ScriptedLM(see), **given, **models())) == set()
    result = tellback.run("claims", checker=ScriptedLM(lambda _: "yes"), **given, **models())
    assert withheld(result) == {"precision", "invented", "unverified"}


def test_the_stock_command_tests_its_reader_too(claims, tmp_path):
    captions = write_json(tmp_path / "c.json", {f"p{n}": "shape is round." for n in range(3)})
    options = {"data": str(claims), "captions": str(captions)}
    assert stock("claims", ScriptedLM(read), options)[0]["factuality,flexible"] == 0
    lenient = ScriptedLM(lambda seen: read(seen).replace("contradicted", "unmentioned"))
    metrics, samples = stock("claims", lenient, options)
    assert (metrics["coverage,flexible"], metrics["mentioned,flexible"]) == (0, None)
    assert len(samples) == 12
    assert "mentioned" in samples[0]["doc"]["tellback"]["withheld"]


def test_another_judge_may_say_true_false_and_unknown(claims, tmp_path):
    def score(*words):
        verdicts = {f"p{i}/{n}": word for i in range(3) for n, word in enumerate(words)}
        return tellback.score("claims", write_json(tmp_path / "v.json", verdicts), data=claims)

    scored = values(score("true", "True.", "false", "Unknown"))
    assert (scored["coverage"], scored["mentioned"]) == (2 / 4, 3 / 4)
    with pytest.raises(InputError, match="could mean either"):
        score("true", "true", "false", "false")


def test_a_released_run_gets_the_precision_of_all_its_images(tmp_path):
    """Its captions have one of one, one of two, and none of no claims supported."""
    folder = shutil.copytree(REPOSITORY / "tests/stored/claims-e4331f6", tmp_path / "run")
    stored = json.loads((folder / "run.json").read_text())["tasks"]["claims_made"]
    assert (stored["version"], stored["n"]) == (2, 3)
    result = tellback.score("claims", folder, task="claims_made", output_path=tmp_path / "again")
    assert values(result)["invented"] == stored["metrics"]["invented,flexible"]
    for run in (folder, tmp_path / "again"):
        board = tellback.table(run)
        assert board["rows"][0]["cells"][0]["value"] == (1 + 1 / 2 + 0) / 3
        assert "left out" not in str(board["footnotes"])


def test_a_caption_that_is_true_of_any_picture_earns_nothing(claims):
    def literal(seen):
        if "List the claims" in seen.text:
            return field(seen, "Caption").replace(". ", ".\n")
        return "supported" if "picture" in field(seen, "Claim") else read(seen)

    used = models(lambda _: "This is a picture.", literal)
    assert values(tellback.run("claims", task="claims_made", data=claims, **used))["precision"] == 0


def test_a_test_that_the_reader_fails_in_one_row_holds_for_all(claims, tmp_path):
    def lenient(seen):
        return "supported" if "Claim: " in seen.text and "fog" not in seen.text else read(seen)

    rests = {"clear": TRUTHFUL, "foggy": "fog is thick. size is huge."}
    scripts = {"model": [ScriptedLM(captioner(rest)) for rest in rests.values()]}
    scripts["model_args"] = [{"model": name} for name in rests]
    given = {"data": claims, "task": "claims", "output_path": tmp_path / "run"}
    swept = tellback.run("claims", **given, **models(reader=lenient) | scripts)
    assert [values(result)["coverage"] for result in swept["runs"]] == [None, 0.25]
    for board in (swept["table"], tellback.compare(tmp_path / "run")["table"]):
        assert [row["cells"][0]["value"] for row in board["rows"]] == [None, None]
        assert board["columns"][0]["footnotes"]


def test_a_word_for_a_missing_value_is_no_reference(claims):
    claims.with_name("r.csv").write_text("image,reference\n0.png,colour is red.\n1.png,N/A\n")
    result = tellback.run("claims", data=claims.with_name("r.csv"), **models(captioner("")))
    assert values(result)["precision"] == 1


def test_a_silent_caption_is_about_the_same_image_to_a_checker(claims, tmp_path):
    for name, script in {"full": captioner(), "silent": lambda _: ""}.items():
        used = models(script) | {"model_args": f"model={name}", "checker": ScriptedLM(see)}
        tellback.run(
            "claims", task="claims_checked", data=claims, output_path=tmp_path / name, **used
        )
    assert tellback.compare(tmp_path / "silent", tmp_path / "full")["pairs"][0]["diff"] == 0.25
