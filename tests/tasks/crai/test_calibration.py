import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

import tellback
from support.data import judge, write_crai
from support.models import ScriptedLM
from support.ratings import write_ratings
from tellback import InputError
from tellback.tasks.crai.calibration import fit as calibration
from tellback.tasks.crai.calibration.judges import CraiJudge
from tellback.tasks.crai.data import Triple
from tellback.tasks.crai.scoring import DIMENSIONS

WEIGHTS = np.array([0.3, 0.2, 0.2, 0.2, -0.1])
STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture
def ratings(tmp_path):
    return write_ratings(tmp_path / "ratings")


def calibrate(root, split="dev", name="judge.tsv", **settings):
    given = {"train": root / "train" / name, "apply": root / split / name, "alpha": 1} | settings
    return tellback.calibrate(data=root, split=split, **given)


def table(path):
    return np.loadtxt(path, skiprows=1, usecols=range(1, 7))


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_the_reference_systems(reference_data):
    expected = json.loads((reference_data / "crai/expected.json").read_text())
    systems = calibrate(reference_data / "crai", name="gold_llm.tsv")["systems"]
    assert len(systems) == 5
    for name, figures in systems.items():
        assert {k: figures[k] for k in ("spearman", "mae")} == pytest.approx(
            expected[name], abs=1e-3
        )


def test_predictions_follow_the_normal_equations(ratings, tmp_path):
    result = calibrate(ratings, output_path=tmp_path / "out.tsv")

    def features(split):
        raw = table(ratings / split / "judge.tsv")[:, :5]
        return np.hstack([raw, np.tile(np.eye(5), (len(raw) // 5, 1))])

    x, y = features("train"), table(ratings / "train/gold_human.tsv")[:, :5]
    centred = x - x.mean(0)
    slopes = np.linalg.solve(centred.T @ centred + np.eye(10), centred.T @ y)
    expected = np.clip((features("dev") - x.mean(0)) @ slopes + y.mean(0), 0, 1)
    written, human = table(tmp_path / "out.tsv"), table(ratings / "dev/gold_human.tsv")[:, 5]
    assert written[:, :5] == pytest.approx(expected, abs=1e-8)
    assert written[:, 5] == pytest.approx(expected @ WEIGHTS, abs=5.1e-5)
    system = result["systems"]["calibrated_version"]
    assert system["spearman"] == pytest.approx(spearmanr(written[:, 5], human).statistic)
    within = result["within"]["v2"]["calibrated_version"]["spearman"]
    assert within == pytest.approx(spearmanr(written[1::5, 5], human[1::5]).statistic)
    assert system["dimensions"]["hp"]["spearman"] is None
    assert result["systems"]["train_mean"]["spearman"] is None
    assert "8 reference images are too few" in result["notes"][0]


@pytest.mark.parametrize("alpha", [1, None])
def test_the_evaluated_splits_gold_changes_no_prediction(ratings, tmp_path, alpha):
    before = calibrate(ratings, alpha=alpha, output_path=tmp_path / "a.tsv")
    shutil.copy(ratings / "dev/judge.tsv", ratings / "dev/gold_human.tsv")
    after = calibrate(ratings, alpha=alpha, output_path=tmp_path / "b.tsv")
    assert after["systems"]["raw"]["mae"] == 0 != before["systems"]["raw"]["mae"]
    assert (tmp_path / "a.tsv").read_text() == (tmp_path / "b.tsv").read_text()


def test_a_saved_calibrator_applies_to_a_split_with_no_gold(ratings, tmp_path):
    calibrate(ratings, output_path=tmp_path / "fit.json")
    shutil.rmtree(ratings / "train")
    (ratings / "dev/gold_human.tsv").unlink()
    saved = {"train": (), "alpha": None, "calibrator": tmp_path / "fit.json"}
    result = calibrate(ratings, output_path=tmp_path / "later.tsv", **saved)
    assert (tmp_path / "later.tsv").read_text() == (tmp_path / "fit.tsv").read_text()
    assert "no gold" in result["verdict"]
    edit(tmp_path / "fit.json", '"format_version": 1', '"format_version": 2')
    with pytest.raises(InputError, match="format_version"):
        calibrate(ratings, **saved)


def test_a_calibrator_of_format_1_opens(ratings, tmp_path):
    stored = STORED / "calibrator-1.json"
    calibrate(ratings, train=(), alpha=None, calibrator=stored, output_path=tmp_path / "old.tsv")
    calibrate(ratings, output_path=tmp_path / "new.tsv")
    assert table(tmp_path / "old.tsv") == pytest.approx(table(tmp_path / "new.tsv"), abs=1e-6)


def test_stacked_judges(ratings):
    both = {
        s: [ratings / f / "judge.tsv", ratings / f / "gold_human.tsv"]
        for s, f in [("train", "train"), ("apply", "dev")]
    }
    result = calibrate(ratings, alpha=None, **both)
    assert result["systems"]["calibrated"]["mae"] < 0.005
    assert result["difference"]["better"]
    with pytest.raises(InputError, match="2 judge"):
        calibrate(ratings, train=both["train"])


def test_an_unparsed_item_is_predicted_from_its_version(ratings, tmp_path):
    lines = (ratings / "dev/judge.tsv").read_text().split("\n")
    (ratings / "dev/judge.tsv").write_text(
        "\n".join([lines[0], "img_025_v1\t\t\t\t\t\t", *lines[2:]])
    )
    result = calibrate(ratings, alpha=1e-6, output_path=tmp_path / "out.tsv")
    assert result["from_covariate_alone"] == ["img_025_v1"]
    assert [result["systems"][name]["n"] for name in ("raw", "calibrated_version")] == [39, 40]
    first_versions = table(ratings / "train/gold_human.tsv")[::5, :5]
    assert table(tmp_path / "out.tsv")[0, :5] == pytest.approx(first_versions.mean(0))


def test_any_column_is_a_covariate_and_an_unseen_level_is_reported(ratings):
    edit(ratings / "dev/captions.tsv", "people", "camels")
    result = calibrate(ratings, covariate="Category")
    assert (result["unseen_levels"], list(result["within"])) == (["camels"], ["camels", "objects"])
    assert "against the category alone" in result["verdict"]
    with pytest.raises(InputError, match=r"line 2: .*'style'"):
        calibrate(ratings, covariate="style")


def test_leakage_is_refused_by_id_and_by_content(ratings):
    for split, name in (("train", "img_001"), ("dev", "img_026")):
        (ratings / split / "imgs/ref").mkdir(parents=True)
        (ratings / split / "imgs/ref" / f"{name}.jpg").write_bytes(b"same photo")
    edit(ratings / "dev/captions.tsv", "\timg_025\t", "\timg_002\t")
    with pytest.raises(InputError, match=r"leakage.*img_002, img_026"):
        calibrate(ratings)


def test_a_penalty_of_zero_is_refused(ratings):
    with pytest.raises(InputError, match="--alpha is 0"):
        calibrate(ratings, alpha=0)


def test_an_input_is_never_overwritten(ratings):
    with pytest.raises(InputError, match="overwritten"):
        calibrate(ratings, output_path=ratings / "dev/judge.tsv")


def simulated_verdict(seed, signal):
    """CRAI-Bench's sizes. Photos and items vary; the judge sees `signal` times that variation."""
    rng, splits = np.random.default_rng(seed), []
    for name, photos in (("train", range(24)), ("dev", range(24, 32))):
        triples, judged = [], {}
        for photo in photos:
            shared, judge_shift = rng.normal(0, 0.08, 2)
            for version in range(5):
                prior, own = 0.75 - 0.12 * version, shared + rng.normal(0, 0.12)
                human = np.clip(prior + own + rng.normal(0, 0.05, 5), 0, 1)
                seen = prior + signal * own + (1 - signal) * judge_shift + rng.normal(0, 0.08, 5)
                gold = dict(zip(DIMENSIONS, human, strict=True)) | {"composite": human @ WEIGHTS}
                item = f"{photo}_{version}"
                triples.append(Triple(item, str(photo), "", {"version": str(version)}, gold, None))
                judged[item] = dict(zip(DIMENSIONS, np.clip(seen, 0, 1), strict=True))
        splits.append(
            (calibration.Split(Path(name), triples), [CraiJudge(source=name, scores=judged)])
        )
    fitted, _ = calibration.fit(*splits[0], "version", None)
    return calibration.predict_split(fitted, *splits[1])[1]["verdict"]


def test_the_verdict_tells_a_version_prior_from_real_signal():
    blind = sum(
        "is not clearly better than the control" in simulated_verdict(s, 0) for s in range(60)
    )
    seeing = sum("is better than the control" in simulated_verdict(s, 1) for s in range(30))
    print(f"not better: {blind} of 60; better: {seeing} of 30")
    assert blind >= 54
    assert seeing > 15


def test_run_judges_both_splits_then_fits_and_exports(cli, serve, tmp_path):
    root = write_crai(tmp_path / "crai", "train", photos=range(1, 5))
    write_crai(root, "test", photos=[5, 6], gold=False)
    server = serve(lambda seen: "Hm." if seen.colors == [(5, 0, 0), (0, 0, 0)] else judge(seen))
    done = cli(
        *("run", "crai", "--calibrate", "--data", root, "--split", "test", "--json"),
        *("--model", "local-chat-completions", "--model_args", server.args),
        *("--output_path", tmp_path / "run"),
    )
    assert json.loads(done.stdout)["calibration"]["from_covariate_alone"] == ["img_005_v1"]
    assert len(server.seen) == 12
    assert cli("export", tmp_path / "run", "--raw").returncode == 2
    assert cli("export", tmp_path / "run", "--output_path", tmp_path / "sub").returncode == 0
    done = cli(
        *("calibrate", "--data", root, "--split", "test", "--output_path", tmp_path / "again.tsv"),
        *("--train", tmp_path / "run", "--apply", tmp_path / "run"),
    )
    assert "version only" in done.stdout
    assert (tmp_path / "again.tsv").read_text() == (tmp_path / "sub/predictions.tsv").read_text()


def test_run_finds_leakage_before_it_judges(crai):
    write_crai(crai, "train", photos=[3, 4])
    with pytest.raises(InputError, match=r"leakage.*img_003"):
        tellback.run("crai", model=(lm := ScriptedLM(judge)), data=crai, calibrate=True)
    assert not lm.seen


def test_cross_validation_does_not_favour_a_random_judge_over_the_control(tmp_path):
    leads = []
    for seed in range(10):
        systems = calibrate(write_ratings(tmp_path, seed, judge_noise=None), alpha=None)["systems"]
        system, control = (systems[name]["cv"] for name in ("calibrated_version", "version_only"))
        leads.append(system["spearman"] - control["spearman"])
    assert np.mean(leads) < 0
