import json
from math import log

import pytest

import tellback
from support import SMOLVLM, entry_of, read_lines, replies_of, write_lines
from support.models import ScriptedLM, stock
from support.rated import read_table, redness, write_photos, write_table
from support.server import Raw, completion, rejection
from support.thinker import rating_model
from tellback import InputError, RunError
from tellback.utils.answers.ratings import parse_rating_on_scale

USUAL = {"human": "mos", "scale": "1-5", "rubric": "alignment"}
MEANS, READ = "mean_ratings", "read_ratings"


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def ask(serve, photos, tmp_path):
    def run(script, **options):
        server = serve(script)
        given = {"model": "local-chat-completions", "model_args": server.args, "data": photos}
        given |= {"options": USUAL | options, "output_path": tmp_path / "run", "report": False}
        return tellback.run("ratings", **given), server

    return run


def kinds(result):
    return {note["kind"] for note in result["typed_notes"]}


def means_of(result):
    """The ratings that were scored."""
    return [float(row["filtered_resps"][0]) for row in read_lines(result["files"]["samples"])]


def listing(*steps, ending="stop", text=None, **message):
    """A completion whose tokens are the first keys of `steps`, which hold probabilities."""
    tops = [[{"token": token, "logprob": log(p)} for token, p in step.items()] for step in steps]
    body = completion(text or "".join(top[0]["token"] for top in tops), ending, **message)
    body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top} for top in tops]}
    return Raw(body=body)


def sure(*tokens):
    return [{token: 0.99, "?": 0.01} for token in tokens]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (listing({"4": 0.5, " 4": 0.1, "2": 0.2, "The": 0.1, "7": 0.1}), (2.4 + 0.4) / 0.8),
        (listing({" ": 0.6, "5": 0.4}, {"1": 0.75, "3": 0.25}), 2 + 0.45 + 0.45),
        (listing(*sure("Rating", ":"), {" 3": 0.75, " 5": 0.25}, *sure("/", "5")), 3.5),
        (listing({"2": 0.5, "1": 0.5}, *sure(",", " as", " 3", " cats"), ending="length"), 1.5),
        (listing(*sure("<think>", "1", "</think>"), {"4": 0.5, "5": 0.5}), 4.5),
        (listing(*sure("1", "?"), {"4": 0.5, "5": 0.5}, text="4", reasoning="1?"), 4.5),
        (listing(*sure("1", ".", " Good", ".", " Rating", ":"), {" 4": 0.5, " 5": 0.5}), 4.5),
        (listing(*sure("1", ".", " Bad", ".", " Rating", ":"), {" 1": 0.5, " 2": 0.5}), 1.5),
        (
            listing(*sure("2", " cats", " sit", ",", " so", " I", " say"), {" 2": 0.5, "3": 0.5}),
            2.5,
        ),
        (listing(*sure("2", " of", " the", " 3", " fit", ".\n"), {"3": 0.75, "2": 0.25}), 2.75),
        (listing({"1": 0.75, "2": 0.25}, *sure(".", " It", " is", " blurred", ".")), 1.25),
        (listing({"5": 0.75, "4": 0.25}, *sure("/", "5")), 4.75),
    ],
)
def test_a_servers_top_logprobs_give_the_mean(ask, answer, expected):
    result, server = ask(lambda _: answer)
    assert means_of(result) == pytest.approx([expected] * 6)
    assert server.seen[-1].settings.items() >= {("logprobs", True), ("top_logprobs", 20)}
    assert "expected_over" not in server.seen[-1].settings
    assert MEANS in kinds(result)


@pytest.mark.parametrize(
    "answer",
    [
        listing({"I": 0.99, "1": 0.01}, *sure(" cannot", " say")),
        listing(*sure("I", " see"), {" 2": 0.6, " 3": 0.4}, *sure(" cats")),
        listing({"1": 0.6, "2": 0.4}, *sure("0")),
        listing({"2": 0.6, "3": 0.4}, *sure(" cats", " sit", " there")),
        listing({"1": 0.6, "2": 0.4}, *sure(".", " Cats", "\n", "2", ".", " Dogs")),
    ],
)
def test_a_reply_that_is_no_rating_gets_no_mean(ask, answer):
    result, _ = ask(lambda _: answer, allow_unfinished=True)
    assert result["metrics"]["unparsed,flexible"] == 1


LISTED = [
    "1",
    ".",
    " The",
    " objects",
    " match",
    " their",
    " prompt",
    ",",
    " so",
    " rating",
    " is",
    " ",
]
COUNTED = ["2", " cats", ",", " so", " rating", " is", " "]


def within_the_limit(steps):
    def reply(seen):
        limit = seen.settings["max_tokens"]
        return listing(*steps[:limit], ending="length" if limit < len(steps) else "stop")

    return reply


def test_a_reply_that_is_cut_off_before_its_rating_gets_more_room(ask, tmp_path):
    result, _ = ask(within_the_limit([*sure(*LISTED), {"4": 0.75, "5": 0.25}]))
    assert (means_of(result), "asked_again" in kinds(result)) == ([4.25] * 6, True)
    assert set(replies_of(result).values()) == {"".join(LISTED) + "4"}
    assert tellback.score("ratings", tmp_path / "run")["metrics"] == result["metrics"]


def test_a_list_that_never_reaches_its_rating_gives_no_score(ask):
    with pytest.raises(RunError, match=r"6 cut off.*answer"):
        ask(within_the_limit(sure("1", ".", *[" The", " cat", " sits", "."] * 100)))


@pytest.mark.parametrize(("words", "expected"), [(LISTED, None), (COUNTED, True), ([], None)])
def test_the_packed_path_takes_the_mean_at_the_rating(photos, tmp_path, words, expected):
    result = tellback.run(
        "ratings",
        model_args=f"pretrained={rating_model(tmp_path / 'model', words)}",
        data=photos,
        options=USUAL | {"expected": expected},
        output_path=tmp_path / "run",
        report=False,
    )
    assert means_of(result) == pytest.approx([4.25] * 6, abs=1e-3)
    assert set(replies_of(result).values()) == {"".join(words) + "4"}
    assert entry_of(tmp_path / "run", "ratings")["replies"]["paths"] == ["packed"]


def test_a_mean_at_the_first_digit_is_not_scored_without_a_warning(ask, tmp_path):
    result, _ = ask(lambda _: listing({"4": 0.5, "5": 0.5}))
    old = {"resps": [["1.002000"]], "reply_details": [{"cut_off": False, "is_mean": True}]}
    rows = [row | old for row in read_lines(result["files"]["samples"])]
    scored = tellback.score("ratings", write_lines(tmp_path / "samples_old.jsonl", rows))
    assert scored["metrics"]["bias,flexible"] == pytest.approx(1.002 - 3)
    assert "first_digit_means" in kinds(scored)


def test_a_stored_mean_at_the_first_digit_is_asked_for_again(photos, tmp_path):
    (tmp_path / "replies").mkdir()
    old = {
        "key": "s-902e2324caf124122fcffbeb2f28ac8e",
        "id": "0.png",
        "text": "1.002000",
        "is_mean": True,
    }
    write_lines(tmp_path / "replies/ratings.jsonl", [[old]])
    given = {"model": ScriptedLM(lambda _: "4"), "model_args": "model=m", "data": photos}
    result = tellback.run("ratings", options=USUAL, output_path=tmp_path, report=False, **given)
    assert means_of(result) == [4] * 6


def test_without_probabilities_the_reply_is_read_and_the_result_says_so(ask, tmp_path):
    def refusing(seen):
        return rejection("logprobs is not supported") if "logprobs" in seen.settings else "4/5"

    result, _ = ask(refusing)
    assert READ in kinds(result)
    assert result["metrics"]["bias,flexible"] == pytest.approx(1)
    with pytest.raises(InputError, match="sends none"):
        ask(lambda _: "4", expected=True)


def test_an_own_rubric_places_the_prompt_and_another_scale_is_refused_at_once(photos, tmp_path):
    (rubric := tmp_path / "rubric.txt").write_text("Does it show {prompt}?")
    asked = []
    model = ScriptedLM(lambda seen: asked.append(seen.text) or str(min(5, 1 + redness(seen))))
    given = {"model": model, "data": photos, "options": USUAL | {"rubric": rubric}}
    tellback.run("ratings", calibrate=True, output_path=tmp_path / "fit", report=False, **given)
    assert asked[-1].startswith('<image>Does it show "Something red"?\n')
    asked.clear()
    given["options"]["scale"] = "0-5"
    with pytest.raises(InputError, match=r"rubric.*scale"):
        tellback.run("ratings", calibrator=tmp_path / "fit/calibrator.json", **given)
    assert asked == []


def test_a_server_that_lists_few_tokens_is_asked_for_few(ask):
    def capped(seen):
        if seen.settings.get("top_logprobs", 0) > 5:
            return rejection("top_logprobs must be less than or equal to 5")
        return listing({"1": 0.5, "2": 0.5})

    result, _ = ask(capped)
    assert set(means_of(result)) == {1.5}


def test_crais_expected_rating_comes_from_a_server_too(serve, crai):
    server = serve(lambda _: listing({"3": 0.5, "0": 0.25, "4": 0.25}))
    given = {"model": "local-chat-completions", "model_args": server.args, "data": crai}
    result = tellback.run("crai_dimensions", options={"expected": True}, **given)
    text = tellback.run("crai_dimensions", **given)["metrics"]["bias_cea,flexible"]
    assert result["metrics"]["bias_cea,flexible"] == pytest.approx(text - 0.5 / 4)


def test_each_dimension_gets_its_rubric_also_under_the_stock_command(photos, tmp_path):
    (own := tmp_path / "own.txt").write_text("How sharp is it {really}?")
    options = USUAL | {"human": "mos,sharp", "rubric": f"alignment,{own}", "data": str(photos)}
    lm = ScriptedLM(lambda seen: f"Rating: {max(1, redness(seen))}")
    result = tellback.run("ratings", model=lm, options=options)
    expected = (17 / 17.5) ** 0.5  # the first two ratings tie
    assert result["metrics"]["spearman_mos,flexible"] == pytest.approx(expected)
    assert result["metrics"]["spearman_sharp,flexible"] == pytest.approx(-expected)
    assert READ in kinds(result)
    assert lm.seen[1].text.endswith(
        '"Something red"\n\nHow sharp is it {really}?\n'
        "Give a rating from 1 to 5. Answer with a single number."
    )
    assert not {"expected_over", "may_reply_instead"} & lm.seen[0].settings.keys()
    values, _ = stock("ratings", lm, options)
    assert values["spearman_mos,flexible"] == pytest.approx(expected)


def test_a_reference_goes_first_and_a_wide_scale_is_kept_only_for_an_own_rubric(photos, tmp_path):
    table = write_table(photos, [row | {"real": "5.png"} for row in read_table(photos)])
    lm, options = ScriptedLM(lambda _: "3"), USUAL | {"reference": "real", "scale": "1-10"}
    result = tellback.run("ratings", model=lm, data=table, options=options)
    assert lm.seen[0].colors == [(200, 0, 0), (0, 0, 0)]
    assert "from 1 (not at all) to 5 (exactly)" in lm.seen[0].text
    assert "mae,flexible" not in result["metrics"]
    (own := tmp_path / "own.json").write_text(json.dumps({"MOS": "10 is perfect."}))
    result = tellback.run("ratings", model=lm, data=table, options=options | {"rubric": own})
    assert "from 1 to 10" in lm.seen[-1].text
    assert result["metrics"]["bias,flexible"] == pytest.approx(0)


def test_a_live_judge_is_calibrated_and_compared_with_stored_scores(photos, tmp_path):
    lm = ScriptedLM(lambda seen: str(5 - redness(seen) * 0.5))
    live = {"model": lm, "data": photos, "options": USUAL, "output_path": tmp_path / "live"}
    result = tellback.run("ratings", calibrate=True, alpha=1e-6, **live)
    assert result["calibration"]["systems"]["calibrated_version"]["mae"] < 1e-4
    stored = {"human": "mos", "judge": "sharp"}
    tellback.score("ratings", photos, data=photos, options=stored, output_path=tmp_path / "stored")
    (pair,) = tellback.compare(tmp_path / "live", tmp_path / "stored")["pairs"]
    assert (pair["n"], pair["diff"]) == (6, 0)
    assert len(tellback.items(tmp_path / "live")) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rubric": None}, "to rate"),
        ({"rubric": "qualty"}, "mean 'quality'"),
        ({"human": "mos,sharp"}, "2 dimension.*1 rubric"),
        ({"judge": "sharp"}, "tellback score ratings"),
        ({"image": "file"}, "'file'.*mos.*image=COLUMN"),
        ({"image": "sharp"}, "5.0"),
        ({"expected": True}, "probabilities"),
    ],
)
def test_what_a_live_judge_lacks_is_said_before_it_is_asked(photos, options, message):
    with pytest.raises(InputError, match=message):
        tellback.run("ratings", model=(lm := ScriptedLM()), data=photos, options=USUAL | options)
    assert not lm.seen


@pytest.mark.real_model
def test_smolvlm_rates_photographs_higher_with_their_own_prompts(reference_data, tmp_path):
    prompts = {
        "text.png": "Handwritten formulas on paper",
        "coffee.png": "A cup of coffee on a saucer",
    }
    rows = [
        {"image": name, "prompt": prompt, "mos": 5 if name == own else 1}
        for name in prompts
        for own, prompt in prompts.items()
    ]
    result = tellback.run(
        "ratings",
        model_args=f"pretrained={SMOLVLM}",
        processor_args="do_image_splitting=False",
        data=write_table(tmp_path / "t.csv", rows),
        options=USUAL | {"images": reference_data / "captionqa/images"},
    )
    assert result["metrics"]["kendall,flexible"] == pytest.approx((4 / 6) ** 0.5)
    assert MEANS in kinds(result)


@pytest.mark.parametrize(
    ("reply", "rating"),
    [
        ("Overall: 4\nSharpness score: 2", 4),
        ("Rating: 1. A perfect score is 5.", 1),
        ("Rating: 1. There are 2 flaws.", 1),
        ("Rating: 3. Wait, final rating: 4", 4),
        ("1. Crisp 3D render.", 1),
        ("1. It is not a 5/5.", 1),
        ("3D render, 4", 4),
        ("3D render of a cat.", None),
        ("Rating: 7", None),
    ],
)
def test_another_digit_is_not_taken_for_the_rating(reply, rating):
    assert parse_rating_on_scale(reply, 1, 5) == rating
