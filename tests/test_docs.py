"""Every command in the docs runs as it is written, on small data and with stand-in models."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import datasets
import pytest

import tellback
from support import REPOSITORY, command_line, data, logs, mixed, release, tiny, write_json
from support.models import ScriptedLM
from support.stand_ins import replace_back_ends, run_lm_eval
from tellback.tasks.encqa import data as encqa_data

PAGES = [
    str(path.relative_to(REPOSITORY))
    for pattern in ("*.md", "docs/*.md", "tasks/*/README.md", "examples/**/*.md")
    for path in sorted(REPOSITORY.glob(pattern))
]
SEVERAL_PROCESSES = "docs/speed.md"
VERDICT_IDS = ("red.png/0", "red.png/1", "green.png/0")
SMALLER = {
    "--per_cell 50": "--per_cell 1",
    "node 8": "node 2",
    "auto --workers 16": "local --workers 2",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.M | re.S)


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for large, small in (SMALLER | {"$(tellback path)": str(tellback.path())}).items():
        text = text.replace(large, small)
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    return [line for line in lines if line and line[0] != "make"]  # .ci/run is `make test`


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def answer(seen):
    if "Give a rating" in seen.text:
        return "4" if "red" in seen.text else "2"
    if "List the claims" in seen.text:
        return "It is plain."
    if "true, false if" in seen.text:
        return "true"
    if "Claim: " in seen.text:
        return "supported"
    if "Given answer: " in seen.text:
        return "correct"
    if 'Caption: "' in seen.text:
        return "A"
    if "Caption:\n\n" in seen.text:  # the blind control
        return "A"
    if "Answer with the letter" in seen.text and not re.search(
        r"\. Red$", seen.text, re.M
    ):  # the direct control
        return "A"
    if any(
        word in seen.text for word in ("Write a question", "Name three", "the letter.", "or no")
    ):
        return release.write_a_question(seen)
    try:
        return data.answer_anything(seen) if "What color is it?" not in seen.text else "A"
    except (KeyError, StopIteration):  # a picture or a caption that is no plain colour
        return "3"


@pytest.fixture
def workspace(tmp_path, monkeypatch, offline_wandb):
    """A working folder with every file that the docs name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY / "examples", "examples")
    questions, charts = (
        data.write_captionqa(tmp_path / "hub"),
        data.write_encqa(Path("charts.parquet")),
    )
    rows = [
        row | {"images": [str(questions / n) for n in row["images"]]}
        for row in data.captionqa_rows()
    ]
    load_local_dataset = datasets.load_dataset

    def load_dataset(path, **options):
        if path == "json":
            return load_local_dataset(path, **options)
        return datasets.Dataset.from_list(rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(encqa_data, "download", lambda *_: charts.absolute())
    for split, photos in {"train": [7, 8, 9], "dev": [1, 2, 3], "test": [4, 5]}.items():
        folder = data.write_crai(Path("CRAI-Bench"), split, photos) / split
        shutil.copy(folder / "gold_human.tsv", folder / "gold_llm.tsv")
    shutil.copy("CRAI-Bench/dev/gold_llm.tsv", "predictions.tsv")
    with zipfile.ZipFile("predictions.zip", "w") as archive:
        archive.write(Path("CRAI-Bench/test/gold_human.tsv").rename("test-gold"), "predictions.tsv")
    data.write_video(Path("my-questions"))
    data.write_video(Path("tempcompass"))  # a folder of questions stands in for the download
    data.write_video(Path("clips")).unlink()
    write_json(Path("references.json"), {"a": "Red, then blue.", "b": "Green, then red."})
    data.write_captionqa(Path("my-set"))
    for name in ("sheet", "street", "shops"):
        Path(f"my-set/{name}.csv").write_text(blocks("docs/own-questions.md", "csv")[0])
    Path("my-set/claims.csv").write_text(claims := blocks("tasks/claims/README.md", "csv")[0])
    Path("my-set/open.csv").write_text(blocks("tasks/answers/README.md", "csv")[0])
    for name, table in zip(("ratings", "unrated"), blocks("docs/judges.md", "csv"), strict=True):
        Path(f"my-set/{name}.csv").write_text(table)
    write_json(Path("verdicts.json"), dict.fromkeys(VERDICT_IDS, "supported"))
    shutil.copytree("my-set", "capeval")
    Path("capeval/claims.csv").write_text(claims)
    data.write_video(Path("vdc")).unlink()
    write_json(Path("vdc/camera.jsonl"), {"a": [{"question": "What?", "answer": "red"}]})
    Path("LMUData").mkdir()
    for name in ("MMStar", "RealWorldQA"):
        mixed.write_tsv(Path(f"LMUData/{name}.tsv"))
    question = {"image": "COCO_val2014_000000000042.jpg", "text": "Is it red?", "label": "yes"}
    write_json(Path("coco_pope_random.json"), [question])
    write_json(Path("llava_answers.json"), [{"image_id": 42, "prompt": "Say.", "text": "Red."}])
    Path("captions").mkdir()
    for step in (1, 2):
        shutil.copy("my-set/captions.json", f"captions/step-{step}.json")
    for step in (500, 1000):
        Path(f"out/checkpoint-{step}").mkdir(parents=True)
    Path("models.yaml").write_text(blocks("docs/comparing.md", "yaml")[0])
    Path("paper.yaml").write_text(blocks("docs/long-runs.md", "yaml")[0])


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) and p != SEVERAL_PROCESSES])
def test_a_pages_commands_run_in_order(page, workspace, cli, monkeypatch, capsys, caplog):
    for name in re.findall(
        r"(?:pretrained|processor)=([\w/.-]+\w)\b(?!-)", (REPOSITORY / page).read_text()
    ):
        Path(name).mkdir(parents=True, exist_ok=True)  # so that no hub is asked about it
        if f"--checker_args pretrained={name}" in (REPOSITORY / page).read_text():
            write_json(Path(name, "config.json"), {})  # or its files would be those of the model
    for program, *arguments in commands(page):
        seen = replace_back_ends(monkeypatch, answer)
        if arguments[0] == "charts":
            Path("charts.parquet").unlink()  # this command writes it
        if arguments[0] == "questions":
            shutil.rmtree("my-questions")  # this command writes it
        if program == "lmms-eval":  # it is not installed, so a stored log stands in for its run
            logs.copy_lmms_log_as(arguments[arguments.index("--model_args") + 1], Path("logs/lmms"))
        elif program == "lm_eval" and "--include_path" not in arguments:
            name = arguments[arguments.index("--tasks") + 1]  # of a task that would be downloaded
            tasks = logs.write_task(Path("stand-ins").absolute(), name, logs.number_questions(4))
            run_lm_eval(monkeypatch, *arguments, "--include_path", tasks)
            assert seen
        elif program == "lm_eval":
            run_lm_eval(monkeypatch, *arguments)
            assert seen
            assert "[headline: " in capsys.readouterr().out.replace("; headline", " [headline")
        else:
            done = cli(*arguments)
            assert (program, done.returncode) == ("tellback", 0), (arguments, done.stderr)
            assert done.stdout
    if page in ("docs/walkthrough.md", "docs/other-tools.md"):
        assert re.search(
            r"\(lm-eval\).*\(lmms-eval\).*Average", Path("table.tex").read_text(), re.S
        )
    assert not re.search("No report was written|Logging to W&B failed", caplog.text)


@pytest.mark.real_model
@pytest.mark.parametrize("line", commands(SEVERAL_PROCESSES), ids=lambda line: line[0])
def test_the_commands_for_several_processes_run(line, workspace, request):
    tiny.vision_model(Path("Qwen/Qwen2.5-VL-7B-Instruct").absolute(), "qwen2_5_vl")
    if line[0] == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master_addr", "127.0.0.1", "--master_port", free.getsockname()[1]]
        line = command_line(*address, *line[1:], module="torch.distributed.run")
    else:
        isolated = request.getfixturevalue("isolated")
        line = [*isolated, *command_line(*line[1:], module="support.on_loopback")]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "tests")}
    line += ["--gen_kwargs", "max_gen_toks=4", "--option", "allow_unfinished=true"]  # it is random
    done = subprocess.run([*line, "--json"], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["n"] == 6


def test_the_python_examples_run(workspace, monkeypatch):
    names, (in_memory, of_values) = (
        {"model": ScriptedLM(answer)},
        blocks("docs/commands.md", "python"),
    )
    exec(in_memory, names)
    assert names["result"]["metrics"]["acc,official"] == pytest.approx(2 / 6)
    Path("google/flan-t5-base").mkdir(parents=True)
    replace_back_ends(monkeypatch, lambda seen: re.search(r"(\w)\. red", seen.text)[1])
    exec(of_values, names)
    assert names["result"]["metrics"]["acc,official"] == 1


def test_the_example_of_rewards_for_claims_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Qwen/Qwen2.5-3B-Instruct").mkdir(parents=True)
    replace_back_ends(monkeypatch, answer)
    (example,) = (block for block in blocks("docs/training.md", "python") if "claims" in block)
    exec(example, names := {"tellback": tellback})
    assert names["rewards"] == [1, 1]


@pytest.mark.real_model
def test_the_scorers_example_prints_what_it_says(capsys):
    exec(example := blocks("docs/training.md", "python")[0], {})
    assert capsys.readouterr().out == example.rpartition("# ")[2]


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_links_in_the_text_exist(page):
    text = (REPOSITORY / page).read_text()
    assert not re.findall(
        r"^ *(?:tellback|lm_eval) [a-z-].*--.*",
        re.sub(r"```sh\n.*?```", "", text, flags=re.S),
        re.M,
    )
    known = release.flags()
    for name, rest in re.findall(r"`(tellback (?:audit )?[a-z]+)([^`]*)`", text):
        assert any(flag.startswith(f"{name} ") for flag in known), name
        assert [own for own in re.findall(r"--\w+", rest) if f"{name} {own}" not in known] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = (REPOSITORY / page).parent / target if target else REPOSITORY / page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_examples_are_shown_as_they_are():
    shown = [b for page in PAGES for language in ("yaml", "python") for b in blocks(page, language)]
    files = ["benchmarks/*/*.yaml", "benchmarks/*/hooks.py", "lm_eval/my_suite.yaml"]
    found = [path for pattern in files for path in (REPOSITORY / "examples").glob(pattern)]
    assert (len(found), [path for path in found if path.read_text() not in shown]) == (8, [])
