import csv
import io
import json

import numpy as np
import pytest
from scipy import stats as scipy_stats

import tellback
from support import command, sweeps, write_json, write_lines
from support.data import GREEN, answer_charts, judge, name_colors, png, read_colors
from support.models import ScriptedLM
from support.racing import Field, is_right, write_set
from support.server import Raw
from tellback import InputError
from tellback.utils.render import tables


@pytest.fixture
def charts(encqa, tmp_path):
    def run(name, script=answer_charts, **settings):
        given = {"data": encqa, "output_path": tmp_path / name, "report": False} | settings
        tellback.run("encqa", model=ScriptedLM(script), model_args={"model": name}, **given)
        return tmp_path / name

    return run


def better(seen):
    return {"shortest": "C", "largest": "A"}.get(
        seen.text.split("?")[0].split()[-1]
    ) or answer_charts(seen)


def test_a_pair_on_three_charts_is_too_small_to_test(charts):
    runs = [charts("old"), charts("new", better)]
    compared = tellback.compare(*runs)
    (pair,) = compared["pairs"]
    assert [pair[key] for key in ("a", "b", "benchmark", "metric")] == [
        "old",
        "new",
        "encqa",
        "acc,official",
    ]
    # It gains on two charts, and two coins agree half the time.
    assert [pair["diff"], pair["p"]] == pytest.approx([1 / 3, 0.5])
    assert (pair["ci95"][0] < 0, pair["ci95"][1]) == (True, 1)
    assert (pair["detectable"], pair["too_small"]) == (None, True)
    assert compared["verdict"].endswith("(p = 0.5; about 12 charts would settle it).")

    three = tellback.compare([*runs, charts("same")])
    assert [pair["p_uncorrected"] for pair in three["pairs"]] == pytest.approx([0.5, 1, 0.5])
    assert [pair["p"] for pair in three["pairs"]] == [1, 1, 1]
    cells = {
        g["label"]: g["diff"] for g in three["groups"] if g["group"] == "cell" and g["b"] == "new"
    }
    assert cells["find_extrema/area"] == 1


def test_judges_are_compared_on_spearman(crai, tmp_path):
    def contrary(seen):
        return judge(seen).replace("0.4", "1").replace("0.9", "0")

    for script in (judge, contrary):
        tellback.run(
            "crai",
            model=ScriptedLM(script),
            data=crai,
            output_path=tmp_path / script.__name__,
            report=False,
        )
    (pair,) = tellback.compare(tmp_path / "judge", tmp_path / "contrary")["pairs"]
    assert pair["diff"] == pytest.approx(
        scipy_stats.spearmanr([6, 2, 3, 4, 5, 1], range(6)).statistic - 1
    )
    assert (pair["a"], pair["b"]) == ("judge", "contrary")


def test_other_data_prompts_or_versions_are_refused_by_name(charts):
    first, later = charts("first"), charts("later")
    samples = next(later.glob("samples_*"))
    samples.write_text(samples.read_text().replace('"version":4', '"version":99'))
    for other, named in [
        (charts("part", limit=2), r"data \(2 item"),
        (charts("reasoning", task="encqa_cot"), r"task .*encqa .*encqa_cot"),
        (later, r"version .*\b4 .*\b99\b"),
    ]:
        with pytest.raises(InputError, match=named):
            tellback.compare(first, other)
        assert "WARNING" in tellback.compare(first, other, allow_different=True)["notes"][0]
    mixed = tellback.compare(first, first.with_name("reasoning"), allow_different=True)
    assert mixed["pairs"][0]["metric"] == "acc,flexible"


def test_other_images_or_rubrics_are_refused(crai, tmp_path):
    def run(name, **options):
        tellback.run(
            "crai",
            model=ScriptedLM(judge),
            data=crai,
            options=options,
            output_path=tmp_path / name,
            report=False,
        )
        return tmp_path / name

    first, omani = run("first"), run("omani", culture="Omani")
    (crai / "dev/imgs/ref/img_001.png").write_bytes(png(GREEN))
    with pytest.raises(InputError, match="differ in prompts"):
        tellback.compare(first, omani)
    with pytest.raises(InputError, match=r"images.* 2 item.*img_001_v1"):
        tellback.compare(first, run("retouched"))


def test_stock_outputs_compare_with_run_folders_of_the_same_reader(captionqa, serve, tmp_path):
    reader = serve(read_colors)
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    command(
        *("--include_path", tellback.path(), "--tasks", "captionqa", "--apply_chat_template"),
        *("--model", "local-chat-completions", "--model_args", reader.args, "--log_samples"),
        *("--metadata", json.dumps({"tellback": options}), "--output_path", tmp_path / "stock"),
        module="lm_eval",
        check=True,
    )
    options["captions"] = write_json(
        tmp_path / "red.json", dict.fromkeys(["nat_1", "nat_2", "emb_1"], "red")
    )
    for name, suffix in (("same", ""), ("other", "-large")):
        tellback.run(
            "captionqa",
            reader="local-chat-completions",
            reader_args=reader.args + suffix,
            options=options,
            output_path=tmp_path / name,
            report=False,
        )
    (pair,) = tellback.compare(tmp_path / "stock", tmp_path / "same")["pairs"]
    assert (pair["a"], pair["b"], pair["diff"]) == ("captions", "red", pytest.approx(-2 / 3))
    with pytest.raises(InputError, match=r"readers .*scripted .*scripted-large"):
        tellback.compare(tmp_path / "stock", tmp_path / "other")


def test_every_format_keeps_names_as_text(charts, cli):
    runs = [charts("a"), charts("b", better)]
    index = runs[1] / "run.json"
    index.write_text(index.read_text().replace('"name": "b"', r'"name": "=x|<b>\\input{y}_%"'))

    def printed(name):
        return cli("compare", *runs, "--format", name).stdout

    assert r"| =x\|\<b\>\\input{y}\_% |" in printed("markdown")
    assert r"=x\textbar{}\textless{}b\textgreater{}\textbackslash{}input\{y\}\_\% &" in printed(
        "latex"
    )
    pair = next(
        row for row in csv.DictReader(io.StringIO(printed("csv"))) if row["kind"] == "pairs"
    )
    assert (pair["b"], float(pair["diff"])) == (r"'=x|<b>\input{y}_%", pytest.approx(1 / 3))
    assert json.loads(printed("json"))["pairs"][0]["b"] == r"=x|<b>\input{y}_%"
    assert tables.to_csv([["-3.5", "-x", -1]]) == "-3.5,'-x,-1\r\n"


def test_many_checkpoints_load_the_reader_once_and_outlive_a_failure(
    captionqa, serve, cli, tmp_path, caplog
):
    scripts = {"good": name_colors, "broken": lambda _: Raw(400), "poor": lambda _: "red"}
    listing = [{"name": name, "model_args": serve(script).args} for name, script in scripts.items()]
    listing.append({"model": "hf-multimodal", "model_args": "pretrained=/no/such/step-9"})
    done = cli(
        *("run", "captionqa", "--data", captionqa, "--output_path", tmp_path / "runs", "--json"),
        *(
            "--model",
            "local-chat-completions",
            "--models",
            write_json(tmp_path / "models.yaml", listing),
        ),
        *(
            "--reader",
            "local-chat-completions",
            "--reader_args",
            serve(read_colors).args + "-reader",
        ),
    )
    result = json.loads(done.stdout)
    assert (done.returncode, sorted(result["failed"])) == (1, ["broken", "step-9"])
    assert [(pair["a"], pair["b"], round(pair["diff"], 3)) for pair in result["pairs"]] == [
        ("good", "poor", -0.667)
    ]
    assert caplog.messages.count("Loading scripted-reader") == 1
    assert (tmp_path / "runs/report.html").is_file()
    assert tellback.compare(tmp_path / "runs")["pairs"] == result["pairs"]
    assert "captionqa is incomplete" in caplog.text


def test_repeated_arguments_name_several_checkpoints(encqa, serve, cli, tmp_path):
    done = cli(
        *("run", "encqa", "--data", encqa, "--model", "local-chat-completions", "--no_report"),
        *("--model_args", serve(answer_charts).args, "--model_args", serve(better).args),
        *("--output_path", tmp_path / "runs"),
    )
    assert "scripted-2 leads, but cannot be told apart from scripted-1 (66.7%" in done.stdout


def test_a_file_that_is_no_run_is_refused(charts, tmp_path):
    with pytest.raises(InputError, match="samples file"):
        tellback.compare(
            charts("a"), write_lines(tmp_path / "p.jsonl", [{"id": 0, "response": "A"}])
        )


def test_another_metric_is_compared_in_place_of_the_headline(tmp_path, cli):
    data = sweeps.write_sets(tmp_path / "sets")
    sweeps.sweep({"weak": 4, "strong": 20}, data, tmp_path / "sweep", report=False)
    compared = tellback.compare(tmp_path / "sweep", metric="cannot")
    (pair,) = compared["pairs"]  # EncQA has no such metric
    assert (pair["metric"], pair["a"]) == ("cannot,official", "strong")
    assert pair["diff"] == pytest.approx((20 - 4) / 96)
    assert "strong is clearly ahead of weak (4.2%, lower is better;" in compared["table"]["verdict"]
    both = json.loads(
        cli("compare", tmp_path / "sweep", "--metric", "acc,flexible", "--json").stdout
    )
    assert [pair["diff"] for pair in both["pairs"]] == pytest.approx([-32 / 96, -16 / 24])
    done = cli("compare", tmp_path / "sweep", "--metric", "canot")
    assert (done.returncode, "cannot" in done.stderr) == (2, True)


def test_an_unclear_difference_says_how_many_images_would_settle_it(tmp_path):

    field = Field({"a": 0.5, "b": 0.56}, write_set(tmp_path / "set", 200), tmp_path / "sweep")
    (pair,) = (compared := field.run())["pairs"]
    gaps = np.array([is_right(0.56, n) - is_right(0.5, n) for n in range(200)])
    textbook = ((1.96 + 0.8416) * gaps.std(ddof=1) / gaps.mean()) ** 2
    assert (pair["p"] > 0.05, textbook <= pair["needed"] <= 1.1 * textbook) == (True, True)
    assert f"about {pair['needed']:,} images would settle it" in compared["verdict"]
    field.models["b"].script = field.models["a"].script
    assert field.run(output_path=tmp_path / "equal")["pairs"][0]["needed"] is None
