import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

import tellback
from support.rated import rated_rows, read_table, score, write_table
from tellback import InputError

STORED = Path(__file__).parents[2] / "stored"
USUAL = {"cluster": "text", "covariate": "generator", "scale": "1-5"}


def calibrated(tmp_path, rows, name="run", flags=None, **options):
    flags = {"calibrate": True, "output_path": tmp_path / name} | (flags or {})
    result = score(write_table(tmp_path / f"{name}.csv", rows), flags=flags, **USUAL | options)
    return result, read_table(tmp_path / name / "calibrated.csv")


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def test_with_a_split_the_fit_follows_the_normal_equations(tmp_path):
    result, written = calibrated(tmp_path, rows := rated_rows(), flags={"alpha": 2}, split="fold")
    clip, human = column(rows, "clip"), column(rows, "mos")
    x = np.column_stack([clip / clip[:32].std(), np.tile(np.eye(4), (12, 1))])
    centred = x - x[:32].mean(0)
    slopes = np.linalg.solve(
        centred[:32].T @ centred[:32] + 2 * np.eye(5), centred[:32].T @ human[:32]
    )
    expected = np.clip(centred @ slopes + human[:32].mean(), 1, 5)
    assert column(written, "calibrated_mos") == pytest.approx(expected)
    assert column(written, "scored").tolist() == [0] * 32 + [1] * 16
    systems = result["calibration"]["systems"]
    assert systems["calibrated_version"]["mae"] == pytest.approx(
        np.abs(expected - human)[32:].mean()
    )
    assert systems["raw"]["mae"] is None
    assert result["metrics"]["spearman,flexible"] == pytest.approx(
        spearmanr(clip[32:], human[32:])[0]
    )
    board = tellback.table(tmp_path / "run")
    cells = {c["name"]: x for c, x in zip(board["columns"], board["rows"][0]["cells"], strict=True)}
    assert cells["calibrated with generator"]["value"] == pytest.approx(
        spearmanr(expected[32:], human[32:])[0]
    )
    assert cells["generator only"]["n"] == 16
    assert "leave out the 32 of 48 items whose fold is train" in str(board["footnotes"])


def test_without_a_split_no_rating_of_a_cluster_reaches_its_own_predictions(tmp_path):
    result, before = calibrated(tmp_path, rows := rated_rows())
    # Each prompt's items are rated alike. A fit that saw them would rank the prompts perfectly.
    blind, agreements = {"covariate": "text", "judge": "noise"}, []
    for seed in range(8):
        ratings = np.random.default_rng(seed).uniform(1, 5, 40).repeat(4)
        alike = [row | {"mos": x} for row, x in zip(rated_rows(40), ratings, strict=True)]
        _, guessed = calibrated(tmp_path, alike, f"blind{seed}", {"alpha": 0.01}, **blind)
        agreements.append(spearmanr(column(guessed, "control_mos"), ratings)[0])
    assert abs(np.mean(agreements)) < 0.15
    assert result["calibration"]["systems"]["calibrated_version"]["spearman"] == pytest.approx(
        spearmanr(column(before, "calibrated_mos"), column(rows, "mos"))[0]
    )


def test_the_verdict_tells_a_judge_that_sees_from_one_that_knows_the_generator(tmp_path):
    def is_better(seed, signal, **options):
        table = write_table(tmp_path / "t.csv", rated_rows(20, seed, signal))
        result = score(table, flags={"calibrate": True, "alpha": 1}, **USUAL | options)
        return result["calibration"]["difference"]["better"]

    assert sum(is_better(seed, 0) for seed in range(12)) <= 1
    assert sum(is_better(seed, 1) for seed in range(3)) == 3
    assert not is_better(0, 1, judge="noise", covariate=None)


def test_folds_do_not_push_a_useless_control_below_zero(tmp_path):
    def systems(seed, levels):
        rng = np.random.default_rng(seed)
        rows = [
            {"id": f"{text}/{n}", "text": text, "mos": mean + rng.normal(0, 0.3)}
            | {"generator": rng.integers(levels), "clip": rng.random()}
            for text, mean in enumerate(rng.uniform(2, 4, 24))
            for n in range(4)
        ]
        table = write_table(tmp_path / "t.csv", rows)
        given = {"cluster": "text", "covariate": "generator"}
        return score(table, flags={"calibrate": True, "alpha": 10}, **given)["calibration"]

    results = [systems(seed, 3) for seed in range(20)]
    # Folds with their own means give about −0.25.
    assert abs(np.mean([r["systems"]["version_only"]["spearman"] for r in results])) < 0.1
    assert not any(result["difference"]["better"] for result in results)
    assert systems(0, 1)["systems"]["version_only"]["spearman"] is None


def test_a_saved_calibrator_notices_scores_on_another_scale(tmp_path):
    calibrated(tmp_path, rows := rated_rows())
    saved, top = {"calibrator": tmp_path / "run/calibrator.json"}, column(rows, "clip").max()
    with pytest.raises(InputError, match="median"):
        calibrated(tmp_path, [row | {"clip": row["clip"] * 100} for row in rows], "far", saved)
    result, _ = calibrated(tmp_path, [row | {"clip": top * 1.1} for row in rows], "near", saved)
    assert "Check that they are on that scale" in str(result["calibration"]["notes"])


def test_a_saved_calibrator_predicts_unrated_items(tmp_path, cli):
    rows = rated_rows()
    _, first = calibrated(tmp_path, rows[:32] + [row | {"mos": ""} for row in rows[32:]])
    new = write_table(
        tmp_path / "new.csv", [{k: r[k] for k in ("id", "generator", "clip")} for r in rows[32:]]
    )
    done = cli(
        *(
            "score",
            "ratings",
            "--data",
            new,
            "--predictions",
            new,
            "--output_path",
            tmp_path / "new",
        ),
        *("--option", "human=none", "--option", "judge=clip"),
        *("--calibrator", tmp_path / "run/calibrator.json"),
    )
    assert done.returncode == 0, done.stderr
    assert read_table(tmp_path / "new/calibrated.csv") == first[32:]
    saved = {"calibrator": tmp_path / "run/calibrator.json"}
    result, written = calibrated(tmp_path, rows, "all", saved)
    assert column(written, "scored").sum() == result["calibration"]["systems"]["raw"]["n"] == 16
    with pytest.raises(InputError, match=r"noise.*clip"):
        calibrated(tmp_path, rows, "other", saved, judge="noise")
    with pytest.raises(InputError, match="format_version"):
        calibrated(tmp_path, rows, "other", {"calibrator": STORED / "calibrator-1.json"})


def test_a_calibrator_of_format_2_opens(tmp_path):
    stored = STORED / "calibrator-2.json"
    _, written = calibrated(tmp_path, rows := rated_rows(seed=1), flags={"calibrator": stored})
    system = json.loads(stored.read_text())["systems"]["calibrated_version"]
    x = np.column_stack([column(rows, "clip"), np.tile(np.eye(4), (12, 1))])
    expected = np.clip(x @ system["weights"]["mos"] + system["intercepts"]["mos"], 1, 5)
    assert column(written, "calibrated_mos") == pytest.approx(expected)


def test_what_cannot_be_calibrated_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"leak.*g0, g1"):
        calibrated(tmp_path, rated_rows(), split="fold", cluster="generator")
    with pytest.raises(InputError, match=r"least 4\b.* 3\b"):
        calibrated(tmp_path, rated_rows(3))
    assert not (tmp_path / "run").exists()


def test_missing_scores_do_not_put_a_random_judge_ahead(tmp_path):
    rows = rated_rows(40)
    worst = sorted(rows, key=lambda row: row["mos"])[:14]
    blanked = [row | {"noise": ""} if row in worst else row for row in rows]
    result, _ = calibrated(tmp_path, blanked, judge="noise")
    board = result["table"]
    cells = {c["name"]: x for c, x in zip(board["columns"], board["rows"][0]["cells"], strict=True)}
    shown = cells["calibrated with generator"]["value"] - cells["generator only"]["value"]
    assert result["calibration"]["difference"]["spearman"] == pytest.approx(shown)
    assert not result["calibration"]["difference"]["better"]
