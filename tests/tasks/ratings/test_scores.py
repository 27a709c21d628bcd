"""Scores that exist already, against human ratings."""

import json
import random
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from scipy import stats as scipy_stats

import tellback
from support.rated import rated_rows, read_table, score, write_table
from tellback import InputError, RunError
from tellback.utils import stats

SCIPY = {
    "spearman": scipy_stats.spearmanr,
    "kendall": scipy_stats.kendalltau,
    "pearson": scipy_stats.pearsonr,
}


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def metric(result, name):
    return result["metrics"][f"{name},flexible"]


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "ratings.csv", rated_rows())


def test_tiny_scores_are_not_rounded_and_errors_go_by_cluster(table):
    result, rows = score(table, cluster="text"), read_table(table)
    for name, function in SCIPY.items():
        assert metric(result, name) == pytest.approx(
            function(column(rows, "clip"), column(rows, "mos")).statistic
        )
        parts = ([row for row in rows if row["text"] != f"prompt {n}"] for n in range(12))
        without = [function(column(p, "clip"), column(p, "mos")).statistic for p in parts]
        assert metric(result, f"{name}_stderr") == pytest.approx(np.std(without) * 11**0.5)
    assert "mae,flexible" not in result["metrics"]


def test_kendall_is_tau_b():
    pairs = [(1, 1), (1, 2), (2, 2), (3, 2), (3, 5), (2, 1)]
    signs = [np.sign(np.subtract(a, b)) for a, b in combinations(pairs, 2)]
    untied = np.abs(signs).sum(axis=0)
    assert stats.kendall(pairs) == pytest.approx(np.prod(signs, 1).sum() / np.prod(untied) ** 0.5)


@pytest.mark.parametrize("name", SCIPY)
@pytest.mark.parametrize(("count", "size"), [(1050, 1), (600, 3)])
def test_a_large_sets_error_is_close_to_the_exact_jackknifes(name, count, size):
    rng, clusters = np.random.default_rng(0), np.arange(count).repeat(size)
    truth = rng.normal(size=count)[clusters] + rng.normal(size=len(clusters))
    pairs = np.stack([(truth + rng.normal(size=len(truth))).round(1), truth.round()], axis=1)
    left_out = [SCIPY[name](*pairs[clusters != at].T)[0] for at in range(count)]
    exact = np.sqrt((count - 1) * np.var(left_out))
    stderr = getattr(stats, name.upper()).stderr(pairs.tolist(), list(map(str, clusters)))
    assert stderr == pytest.approx(exact, rel=0.03)
    assert stderr != pytest.approx(exact, rel=1e-9)  # so the approximation was used


def test_errors_need_one_scale(table):
    rows, scales = read_table(table), {"scale": "1-5", "judge": "noise"}
    assert "add --option judge_scale=1-5" in score(table, **scales)["notes"][0]
    result, gaps = (
        score(table, judge_scale="1 to 5", **scales),
        column(rows, "noise") - column(rows, "mos"),
    )
    assert [metric(result, "mae"), metric(result, "bias")] == pytest.approx(
        [np.abs(gaps).mean(), gaps.mean()]
    )
    assert "mae,flexible" not in score(table, judge_scale="0-10", **scales)["metrics"]


def test_a_repeated_option_never_drops_a_judge(table, cli):
    line = ("score", "ratings", "--data", table, "--predictions", table, "--option", "human=MOS")
    done = cli(*line, "--option", "judge=noise", "--option", "judge=clip")
    assert (done.returncode, done.stdout, "--option judge=A,B" in done.stderr) == (2, "", True)
    assert cli(*line, "--option", "judge=clip", "--option", "judge=clip").returncode == 0


def test_several_judges_give_a_row_each_and_a_paired_test(table, cli, tmp_path):
    other = write_table(tmp_path / "judges.csv", read_table(table)[::-1])
    line = ("score", "ratings", "--data", table, "--predictions", other, "--option", "human=MOS")
    line += ("--option", "judge=noise,clip", "--output_path", tmp_path / "out")
    assert "clip is clearly ahead of noise" in cli(*line).stdout
    printed, rows = json.loads(cli(*line, "--json").stdout), read_table(table)
    noise, clip = (
        scipy_stats.spearmanr(column(rows, n), column(rows, "mos"))[0] for n in ("noise", "clip")
    )
    (pair,) = printed["pairs"]
    assert (pair["a"], pair["b"], pair["diff"]) == ("noise", "clip", pytest.approx(clip - noise))
    assert pair["p"] < 0.001
    assert [row["run"] for row in tellback.table(tmp_path / "out")["rows"]] == ["clip", "noise"]
    again = tellback.score("ratings", tmp_path / "out/clip")
    assert metric(again, "spearman") == pytest.approx(clip)


def test_several_dimensions_are_averaged_on_any_scales(table):
    rows, result = read_table(table), score(table, human="mos,noise", judge="clip+mos")
    each = [
        scipy_stats.pearsonr(column(rows, ours), column(rows, theirs))[0]
        for ours, theirs in (("clip", "mos"), ("mos", "noise"))
    ]
    assert [metric(result, "pearson_mos"), metric(result, "pearson_noise")] == pytest.approx(each)
    assert metric(result, "pearson") == pytest.approx(fmean(each))
    with pytest.raises(InputError, match=r"3 columns.* 2"):
        score(table, human="mos,noise", judge="clip+mos+noise")


def by_raters(items, raters, judge_noise):
    rng, rows = random.Random(0), []
    for item in range(items):
        truth = rng.gauss(0, 1)
        judged = rng.gauss(truth, judge_noise)
        for rater in range(raters):
            rows.append({"id": item, "worker": rater, "mos": rng.gauss(truth, 1), "clip": judged})
    return rows


def test_the_raters_are_set_against_the_others_and_so_is_the_judge(tmp_path):
    rows = by_raters(30, 3, 1)[:-2]  # the last item has one rater
    result = score(
        write_table(tmp_path / "t.csv", rows),
        rater="worker",
        flags={"output_path": tmp_path / "run"},
    )
    human = column(rows[:-1], "mos").reshape(29, 3)
    others, judged = ((human.sum(1, keepdims=True) - human) / 2).ravel(), column(rows[:-1], "clip")
    board = tellback.table(tmp_path / "run")
    cells = {
        c["name"]: x["value"]
        for c, x in zip(board["columns"], board["rows"][0]["cells"], strict=True)
    }
    assert cells["one rater"] == pytest.approx(scipy_stats.spearmanr(human.ravel(), others)[0])
    assert cells["in a rater's place"] == pytest.approx(scipy_stats.spearmanr(judged, others)[0])
    means = [*human.mean(1), rows[-1]["mos"]]
    expected = scipy_stats.spearmanr(column(rows, "clip")[::3], means)[0]
    assert (result["n"], metric(result, "spearman")) == (30, pytest.approx(expected))


@pytest.mark.parametrize(
    ("noise", "said"),
    [(1, "cannot be told apart from"), (0.3, "clearly more"), (3, "clearly less")],
)
def test_a_judge_as_noisy_as_a_rater_is_level_with_them(noise, said, tmp_path):
    table = write_table(tmp_path / "t.csv", by_raters(1200, 2, noise))
    score(table, rater="worker", flags={"output_path": tmp_path / "run"})
    assert said in tellback.table(tmp_path / "run")["verdict"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"human": "mso"}, "'mso'.*'mos'.*generator.*human=COLUMN"),
        ({"human": None}, "clip.* --option human=COLUMN"),
        ({"judge": "clipp"}, "'clipp'.*'clip'.*judge=COLUMN"),
        ({"judge": None}, "--option judge=COLUMN"),
        ({"cluster": "prompt"}, "'prompt'.*clip.*cluster=COLUMN"),
        ({"scale": "1-3"}, r"line \d+.*'mos'.*1 to 3"),
        ({"scale": "5-1"}, "lowest rating first"),
        ({"scale": "five"}, "'five'.*1-5"),
        ({"id": "text"}, "prompt 0.*rows.*rater=COLUMN"),
        ({"id": "text", "rater": "fold"}, "prompt 0 before"),
        ({"id": "text", "rater": "generator"}, "several scores.*clip"),
        ({"id": "text", "rater": "id", "covariate": "generator"}, "several values.*generator"),
        ({"split": "generator"}, "g0.*g1.*g2.*g3.*train"),
        ({"human": "generator"}, "'generator'.*'g0'.*number"),
    ],
)
def test_a_wrong_option_is_refused_with_its_cause(table, options, message):
    with pytest.raises(InputError, match=message):
        score(table, **options)


@pytest.mark.parametrize("label", ["Total", "Average:", "mean"])
def test_a_last_row_of_totals_is_refused(tmp_path, label):
    rows = [{name: row[name] for name in ("id", "mos", "clip")} for row in rated_rows()]
    summary = {"id": label, "mos": 3.1, "clip": 0.2}
    with pytest.raises(InputError, match=rf"line {len(rows) + 2}.*summary"):
        score(write_table(tmp_path / "summed.csv", [*rows, summary]))
    moved = score(write_table(tmp_path / "moved.csv", [summary, *rows]))
    assert moved["n"] == len(rows) + 1


def test_a_category_named_average_is_not_a_summary(table, tmp_path):
    rows = [{"quality": "average"} | row for row in rated_rows()]
    graded = score(write_table(tmp_path / "graded.csv", rows))
    assert metric(graded, "spearman") == metric(score(table), "spearman")


def test_raters_may_have_a_column_each(tmp_path):
    rng = np.random.default_rng(0)
    wide = [
        {"id": n, "clip": rng.random(), **dict(zip("abc", rng.integers(1, 6, 3), strict=True))}
        for n in range(20)
    ]
    wide[0]["b"] = ""
    long = [row | {"rater": name, "mos": row[name]} for row in wide for name in "abc"]
    table = write_table(tmp_path / "wide.csv", wide)
    ours = tellback.score(
        "ratings", table, data=table, options={"raters": "a,b,c", "judge": "clip"}
    )
    means = [np.mean([row[name] for name in "abc" if row[name] != ""]) for row in wide]
    assert metric(ours, "spearman") == pytest.approx(
        scipy_stats.spearmanr(column(wide, "clip"), means)[0]
    )
    by_rows = score(write_table(tmp_path / "long.csv", long))
    assert ours["table"]["rows"][0]["cells"] == by_rows["table"]["rows"][0]["cells"]


def test_a_minus_reverses_a_judge_and_judges_differ_in_nothing_else(table):
    swept = score(table, judge="noise,-noise", scale="1-5", judge_scale="1-5")
    plain, flipped = swept["runs"]
    assert metric(flipped, "spearman") == pytest.approx(-metric(plain, "spearman"))
    rows = rated_rows()
    errors = np.abs(6 - np.array(column(rows, "noise")) - column(rows, "mos"))
    assert metric(flipped, "mae") == pytest.approx(errors.mean())
    assert swept["table"]["footnotes"] == {}


def test_the_kind_of_space_does_not_divide_a_cluster(table, tmp_path):
    rows = rated_rows()
    rows[0]["text"] = rows[0]["text"].replace(" ", "\xa0")
    pasted = write_table(tmp_path / "pasted.csv", rows)
    assert score(pasted, cluster="text")["metrics"] == score(table, cluster="text")["metrics"]


def test_rows_are_never_matched_by_their_order(tmp_path):
    rows = [{k: v for k, v in row.items() if k != "id"} for row in rated_rows()]
    table, other = (write_table(tmp_path / name, rows) for name in ("a.csv", "b.csv"))
    assert score(table)["n"] == 48
    with pytest.raises(InputError, match="cannot be matched"):
        score(table, other)
    assert score(table, other, id="text,generator")["metrics"] == score(table)["metrics"]


def test_gaps_are_left_out_and_counted(tmp_path):
    rows = rated_rows()
    rows[0]["mos"], rows[1]["clip"], rows[2]["clip"] = "NA", "", "nan"
    result = score(write_table(tmp_path / "t.csv", rows))
    expected = scipy_stats.spearmanr(column(rows[3:], "clip"), column(rows[3:], "mos"))[0]
    assert (metric(result, "n_scored"), metric(result, "spearman")) == (45, pytest.approx(expected))
    assert {note["kind"]: note["count"] for note in result["typed_notes"]}.items() >= {
        ("left_out", 2),
        ("unrated", 1),
    }
    with pytest.raises(RunError, match="has no score"):
        score(write_table(tmp_path / "t.csv", rows[:10]))


def test_raters_who_differ_only_in_harshness_agree(tmp_path):
    rng = np.random.default_rng(0)
    quality = rng.uniform(1, 6, 60)
    a, b, c = (quality + offset + rng.normal(0, 0.4, 60) for offset in (0, 2, 4))
    columns = {"a": a, "b": b, "c": c, "j": quality + rng.normal(0, 1, 60)}
    rows = [{name: values[at] for name, values in columns.items()} for at in range(60)]
    table = write_table(tmp_path / "t.csv", rows)
    options = {"raters": "a,b,c", "judge": "j"}
    board = tellback.score("ratings", table, data=table, options=options)["table"]
    cells = {c["name"]: x for c, x in zip(board["columns"], board["rows"][0]["cells"], strict=True)}
    each = [scipy_stats.spearmanr(own, a + b + c - own)[0] for own in (a, b, c)]
    assert cells["one rater"]["value"] == pytest.approx(np.mean(each), abs=0.01)
    assert "clearly less than a human rater" in board["verdict"]
