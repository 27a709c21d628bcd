"""Items, clusters and joins follow the media, the prompt and the rater, and never an id alone."""

import random
import re
import shutil

import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.stats import spearmanr

import tellback
from support import write_lines
from support.claims import read, values
from support.clips import write_clip
from support.data import png
from support.models import ScriptedLM
from support.rated import write_table
from tellback import InputError

IMAGES, THINGS = 8, ["hat", "cup", "car"]
ROWS = [(image, thing) for thing in THINGS for image in range(IMAGES)]
FIELDS = {
    "captionqa": lambda thing: {
        "question": f"Which {thing}?",
        "A": "red",
        "B": "blue",
        "answer": "A",
    },
    "answers": lambda thing: {"question": f"Which {thing}?", "answer": "red"},
    "claims": lambda thing: {"claim": f"{thing} is red.", "reference": "hat is red. cup is red."},
}
FIELDS["video"] = FIELDS["captionqa"]


def caption(image):
    """It is right about all of an image's things, or about none."""
    return " ".join(f"{thing} is {'red' if image % 2 else 'blue'}." for thing in THINGS)


def reader(seen):
    if "Options:" not in seen.text:
        return read(seen)
    stated = re.search("hat is (red|blue)", seen.text)
    return seen.letter_of(stated[1]) if stated else "A"


def write_set(folder, benchmark, *, ids=False, copies=False):
    column, suffix = ("video", "mp4") if benchmark == "video" else ("image", "png")
    folder.mkdir(exist_ok=True)
    for image in range(IMAGES):
        if column == "video":
            write_clip(folder / f"{image}.mp4", [((30 * image, 0, 0), 200)])
        else:
            (folder / f"{image}.png").write_bytes(png((30 * image, 0, 0)))
    rows = []
    for number, (image, thing) in enumerate(ROWS):
        name = f"{image}.{suffix}"
        if copies and number >= IMAGES:
            name = shutil.copy(folder / name, folder / f"copy{number}.{suffix}").name
        rows.append(({"id": number} if ids else {}) | {column: name} | FIELDS[benchmark](thing))
    return write_table(folder / "set.csv", rows)


def run(benchmark, data, **given):
    """Returns the metrics of each task, and the number of captions that were asked for."""
    model = ScriptedLM(lambda seen: caption(round(seen.colors[0][0] / 30)))
    given |= {} if "captions" in given else {"model": model}
    results = tellback.run(benchmark, data=data, reader=ScriptedLM(reader), **given)
    results = results if isinstance(results, list) else [results]
    return [(result["metrics"], result["words"]) for result in results], len(model.seen)


@pytest.mark.parametrize("benchmark", FIELDS)
def test_row_numbers_and_copies_of_a_file_change_nothing(tmp_path, benchmark):
    plain = write_set(tmp_path / "plain", benchmark)
    expected, captioned = run(benchmark, plain)
    # Half of the images are right throughout, so the error is that of eight coin flips.
    assert next(v for k, v in expected[0][0].items() if "stderr" in k) == pytest.approx(
        (0.25 / (IMAGES - 1)) ** 0.5
    )
    assert captioned == IMAGES
    numbered = write_set(tmp_path / "numbered", benchmark, ids=True)
    assert run(benchmark, numbered) == (expected, IMAGES)
    assert run(benchmark, numbered, limit=5) == run(benchmark, plain, limit=5)
    for ids in (False, True):
        copied = write_set(tmp_path / "copied", benchmark, ids=ids, copies=True)
        assert run(benchmark, copied) == (expected, IMAGES)
    suffix = "mp4" if benchmark == "video" else "png"
    by_image = {f"{image}.{suffix}": caption(image) for image in range(IMAGES)}
    by_row = {str(number): caption(image) for number, (image, _) in enumerate(ROWS)}
    for captions in (by_image, by_row):
        assert run(benchmark, numbered, captions=captions)[0] == expected


@pytest.mark.parametrize("benchmark", ["captionqa", "answers", "claims"])
def test_an_images_several_given_captions_stay_apart_in_one_cluster(tmp_path, benchmark):
    """Only the caption of each image's first row is right."""
    captions = {str(number): caption(number < IMAGES) for number in range(len(ROWS))}
    data = write_set(tmp_path / "set", benchmark, ids=True)
    results, _ = run(benchmark, data, captions=captions, output_path=tmp_path / "run")
    assert next(iter(results[0][0].values())) == pytest.approx(1 / 3)
    if benchmark == "claims":  # two captions, with two of three and none of three claims supported
        assert results[1][0]["precision,flexible"] == pytest.approx(1 / 3)
    items = tellback.items(tmp_path / "run")
    assert {item["cluster"] for item in items} == {f"{image}.png" for image in range(IMAGES)}
    assert "23/0" in {item["id"] for item in items}
    sample, _ = run(benchmark, data, captions=captions, limit=3)
    assert [next(iter(metrics.values())) for metrics, _ in sample] == pytest.approx(
        [1 / 3] * len(results)
    )


def test_whole_items_about_one_image_are_one_cluster(tmp_path):
    write_set(tmp_path, "answers")
    rows = [
        {"id": f"r{number}", "image": f"{image}.png", "questions": [FIELDS["answers"](thing)]}
        for number, (image, thing) in enumerate(ROWS)
    ]
    [(metrics, _)], _ = run("answers", write_lines(tmp_path / "nested.jsonl", rows))
    assert metrics["acc_stderr,flexible"] == pytest.approx((0.25 / (IMAGES - 1)) ** 0.5)


def test_images_inside_a_file_are_compared_even_if_the_captions_are_given(tmp_path):
    rows = [
        {"id": number, "image": {"bytes": png((30 * image, 0, 0))}} | FIELDS["captionqa"](thing)
        for number, (image, thing) in enumerate(ROWS)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), data := tmp_path / "set.parquet")
    written, captioned = run("captionqa", data, output_path=tmp_path / "run")
    assert captioned == IMAGES
    assert run("captionqa", data, captions=tmp_path / "run")[0] == written


def test_captions_and_replies_are_checked_against_what_their_ids_stand_for(tmp_path):
    data = write_set(tmp_path, "answers", ids=True)
    rows = [
        {"id": n, "image": f"pictures/{i}.jpg", "caption": caption(i)}
        for n, (i, _) in enumerate(ROWS)
    ]
    assert run("answers", data, captions=write_table(tmp_path / "c.csv", rows))[1] == 0
    shifted = [row | {"id": (row["id"] + 1) % len(rows)} for row in rows]
    with pytest.raises(InputError, match=r"id 1.*'pictures/0.jpg'.*'1.png'"):
        run("answers", data, captions=write_table(tmp_path / "c.csv", shifted))
    replies = [
        {"id": f"{number}/0", "question": f"Which {thing}?", "response": "red"}
        for number, (_, thing) in enumerate(reversed(ROWS))
    ]
    with pytest.raises(InputError, match=r"id 0/0.*'Which car\?'"):
        tellback.score("answers", write_table(tmp_path / "r.csv", replies), data=data)


def score(tmp_path, rows, predictions=None, **options):
    data = write_table(tmp_path / "data.csv", rows)
    scores = write_table(tmp_path / "scores.csv", predictions) if predictions else data
    return values(tellback.score("ratings", scores, data=data, options={"judge": "j"} | options))


def rated_by_group(column):
    rng = random.Random(0)
    return [
        {"image": f"{group}_{k}.png", column: f"g{group}", "human": human, "j": human + bias}
        for group in range(12)
        for quality, bias in [(rng.gauss(0, 1), rng.gauss(0, 1))]
        for k in range(5)
        for human in [quality + rng.gauss(0, 0.5)]
    ]


@pytest.mark.parametrize("column", ["prompt", "reference", "prompt_id"])
def test_what_repeats_is_the_default_cluster(tmp_path, column):
    rows = rated_by_group(column)
    default = score(tmp_path, rows)["spearman_stderr"]
    assert default == score(tmp_path, rows, cluster=column)["spearman_stderr"]
    apart = score(tmp_path, rows, cluster="image")["spearman_stderr"]
    assert default > 1.5 * apart
    assert score(tmp_path, [row | {column: "same"} for row in rows])["spearman_stderr"] == apart


def test_a_calibrator_still_scores_new_images_of_its_prompts(tmp_path):
    rows = rated_by_group("prompt")
    given = {
        "options": {"judge": "j"},
        "data": write_table(tmp_path / "a.csv", rows[::5] + rows[1::5]),
    }
    tellback.score("ratings", given["data"], calibrate=True, output_path=tmp_path / "fit", **given)
    given["data"] = write_table(tmp_path / "b.csv", rows)
    fit = tmp_path / "fit/calibrator.json"
    result = tellback.score("ratings", given["data"], calibrator=fit, **given)["calibration"]
    assert result["systems"]["raw"]["n"] == 36


@pytest.mark.parametrize("options", [{}, {"id": "id"}])
def test_a_row_for_each_rater_is_one_item_whatever_its_id(tmp_path, options):
    rng = random.Random(0)
    rows = [
        {"id": 3 * item + rater, "image": f"{item}.png", "rater": rater}
        | {"human": item / 10 + rng.gauss(0, 1), "j": item}
        for item in range(30)
        for rater in range(3)
    ]
    means = [sum(row["human"] for row in rows[3 * item : 3 * item + 3]) for item in range(30)]
    expected = pytest.approx(spearmanr(means, range(30))[0])
    assert score(tmp_path, rows, **options)["spearman"] == expected
    respelt = [row | {"image": "./" * row["rater"] + row["image"]} for row in rows]
    spaces = [" ", "\N{NO-BREAK SPACE}", "  "]
    respelt = [row | {"prompt": f"A{spaces[row['rater']]}cat"} for row in respelt]
    assert score(tmp_path, respelt, **options)["spearman"] == expected
    by_row = [{"id": row["id"], "j": row["j"]} for row in rows]
    assert score(tmp_path, rows, by_row, **options)["spearman"] == expected
    unnamed = [{"worker" if k == "rater" else k: v for k, v in row.items()} for row in rows]
    with pytest.raises(InputError, match="add --option rater=COLUMN"):
        score(tmp_path, unnamed)


def test_rows_that_a_judge_scored_differently_stay_apart_in_their_images_cluster(tmp_path):
    rows = [
        row | {"id": n, "image": row.pop("group")} for n, row in enumerate(rated_by_group("group"))
    ]
    assert score(tmp_path, rows) == score(tmp_path, rows, id="id", cluster="image")
    assert score(tmp_path, rows)["n_scored"] == 60


@pytest.mark.parametrize("column", ["image", "filename", "prompt"])
def test_a_join_by_id_is_checked(tmp_path, column):
    rows = [{"id": n, column: f"{n}.png", "human": n} for n in range(12)]
    scores = [{"id": n, column: f"/elsewhere/{n}.png", "j": n} for n in range(12)]
    assert score(tmp_path, rows, scores)["spearman"] == 1
    names = sorted(row[column] for row in rows)
    scores = [{"id": n, column: name, "j": name[:-4]} for n, name in enumerate(names)]
    with pytest.raises(InputError, match=r"id 2.*'10.png'.*'2.png'"):
        score(tmp_path, rows, scores)


def test_files_of_one_name_in_several_folders_are_told_apart(tmp_path):
    names = [f"{folder}/{n}.png" for folder in "ab" for n in range(3)]
    rows = [{"id": n, "image": name, "human": n} for n, name in enumerate(names)]
    scores = [{"id": n, "image": name, "j": n} for n, name in enumerate(names[3:] + names[:3])]
    with pytest.raises(InputError, match=r"'b/0.png'.*'a/0.png'"):
        score(tmp_path, rows, scores)


@pytest.mark.parametrize(
    ("rescale", "options", "is_refused"),
    [
        (lambda x: 20 * x, {}, True),
        (lambda x: 20 * x, {"scale": "0-100"}, True),
        (lambda x: 2 * x, {}, True),
        (lambda x: (x - 1) / 4, {}, True),
        (lambda x: min(x, 3), {}, False),
        (lambda x: min(x, 2), {"scale": "1-5"}, False),
        (lambda x: 1, {}, False),
    ],
)
def test_raters_on_two_scales_are_refused(tmp_path, rescale, options, is_refused):
    wide = [
        {"image": f"{n}.png", "a": 1 + n % 5, "b": rescale(1 + n % 5), "j": n % 5}
        for n in range(30)
    ]
    long = [
        {"image": row["image"], "rater": name, "human": row[name], "j": row["j"]}
        for row in wide
        for name in "ab"
    ]
    for rows, layout in ((wide, {"raters": "a,b"}), (long, {})):
        if is_refused:
            with pytest.raises(InputError, match="different scales"):
                score(tmp_path, rows, **layout, **options)
        else:
            assert score(tmp_path, rows, **layout, **options)["spearman"] == 1


def test_one_mistyped_rating_does_not_hide_two_scales(tmp_path):
    rows = [
        {"a": 1 + n % 5, "b": 2 + 2 * (n % 5), "c": 1 + n % 5 if n else 44, "j": n}
        for n in range(30)
    ]
    with pytest.raises(InputError, match=r"b rates.*\b2\b.*\b10\b.*a rates.*\b1\b.*\b5\b"):
        score(tmp_path, rows, raters="a,b,c")
