"""Benchmarks from outside: folders, variants of ours, and installed packages."""

import json
import os
import shutil
import sys

import pytest
from scipy import stats as scipy_stats

import tellback
from support import REPOSITORY, command, read_lines, tiny, write_json
from support.data import answer_anything, name_colors, read_colors
from support.models import ScriptedLM
from support.server import CHECKED, Raw, completion
from tellback import InputError

EXAMPLES = REPOSITORY / "examples/benchmarks"
RELEASED_STYLE = REPOSITORY / "tests/stored/release-1973bf8/benchmarks"
CIRCLES, SQUARES = [1, 3, 2, 4, 7, 5, 9, 6], [2, 1, 5, 3, 2, 6, 4, 8]
SERVED = ("--model", "local-chat-completions")


def errors(guess):
    """The mean error on each of the example's images."""
    return [(abs(guess - c) + abs(guess - s)) / 2 for c, s in zip(CIRCLES, SQUARES, strict=True)]


@pytest.fixture
def outside(tmp_path):
    """Writes files below a folder for --include_path, beside a copy of the example."""
    shutil.copytree(EXAMPLES, tmp_path / "mine")

    def write(name, text):
        (path := tmp_path / "mine" / name).parent.mkdir(exist_ok=True)
        path.write_text(text(path.read_text()) if callable(text) else text)
        return tmp_path / "mine"

    return write


def test_the_example_goes_through_every_command(cli, serve, tmp_path):
    near, far, mine = serve(lambda _: "4"), serve(lambda _: "fifty"), ("--include_path", EXAMPLES)
    for _ in range(2):
        for name, server in {"far": far, "near": near}.items():
            arguments = ("--model_args", f"{server.args}-{name}", "--output_path", tmp_path / name)
            assert cli("run", "counting", *mine, *SERVED, *arguments).returncode == 0
    assert (len(near.seen), len(far.seen)) == (16 + CHECKED, 16 + CHECKED)
    runs = (tmp_path / "far", tmp_path / "near")

    compared = json.loads(cli("compare", *runs, *mine, "--json").stdout)
    expected = scipy_stats.ttest_rel(errors(4), errors(50))
    assert compared["pairs"][0]["ci95"] == pytest.approx(expected.confidence_interval())
    alone = scipy_stats.ttest_1samp(errors(50), 0).confidence_interval()
    assert compared["scores"][0]["ci95"] == pytest.approx(alone)
    assert compared["verdict"].startswith("counting: scripted-near is better than scripted-far")

    assert cli("report", *runs, *mine, "--output_path", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    assert all(part in page for part in ["45.750", "lower is better", "By thing", "image/webp"])
    assert "scripted-near is clearly ahead" in page
    assert "How many circles" in page
    assert "<th>chance" not in page

    assert cli("export", runs[0], *mine, "--output_path", tmp_path / "out").returncode == 0
    exported = tmp_path / "out/counting_responses.jsonl"
    assert read_lines(exported)[0] == {"id": "1a", "response": "fifty", "picked": 50}
    for predictions in (exported, runs[0]):
        scored = cli("score", "counting", *mine, "--predictions", predictions, "--json")
        assert json.loads(scored.stdout)["metrics"]["error,flexible"] == 45.75

    assert "This is the leader, scripted-near" in cli("export", tmp_path, *mine).stdout
    refused = cli("compare", *runs)
    assert (refused.returncode, "add --include_path" in refused.stderr) == (2, True)


@pytest.mark.real_model
def test_an_outside_benchmark_takes_the_packed_path(tmp_path):
    def replies(name, **settings):
        model = f"pretrained={tmp_path / 'model'}"
        given = {"include_path": EXAMPLES, "limit": 4, "output_path": tmp_path / name}
        given |= {"options": {"allow_unfinished": True}, "gen_kwargs": "max_gen_toks=8"}
        result = tellback.run("counting", model_args=model, **given, **settings)
        (entry,) = json.loads((tmp_path / name / "run.json").read_text())["tasks"].values()
        return [s["resps"] for s in read_lines(result["files"]["samples"])], entry["replies"][
            "paths"
        ]

    tiny.vision_model(tmp_path / "model", "idefics3")
    assert replies("packed") == (replies("stock", stock=True)[0], ["packed"])


def test_a_benchmark_written_from_the_released_docs_is_compared_rightly(captionqa, tmp_path):
    given = {"data": captionqa, "include_path": RELEASED_STYLE}
    result = tellback.run(
        "views",
        model=[ScriptedLM(lambda seen: str(len(seen.colors))), ScriptedLM(lambda _: "9")],
        model_args=["model=exact", "model=wild"],
        output_path=tmp_path / "runs",
        **given,
    )
    assert [score["value"] for score in result["scores"]] == pytest.approx([0, 23 / 3])
    (pair,) = result["pairs"]
    assert (pair["diff"], pair["p"]) == pytest.approx((23 / 3, 2 / 2**3))  # three losses of three
    assert result["table"]["verdict"].startswith(
        "views: exact leads, but cannot be told apart from wild (0.000, lower is better"
    )
    assert any("An interval has no width" in note for note in result["notes"])
    assert "First replies" in (tmp_path / "runs/report.html").read_text()


def test_a_variant_changes_the_prompt_and_keeps_the_hooks(encqa, tmp_path):
    given = {"data": encqa, "include_path": EXAMPLES, "model_args": "model=m"}
    lm = ScriptedLM(lambda _: "B")
    result = tellback.run("terse_charts", model=lm, output_path=tmp_path / "terse", **given)
    assert "<image>How long is A?\nAnswer briefly." in [seen.text for seen in lm.seen]
    assert (result["title"], result["metrics"]["acc,official"]) == ("terse_charts", 1 / 6)
    assert "Accuracy by task × encoding" in (tmp_path / "terse/report.html").read_text()
    again = tellback.run(
        "encqa", task="terse_charts", model=lm, output_path=tmp_path / "terse", **given
    )
    assert (again["metrics"], len(lm.seen)) == (result["metrics"], 6)
    tellback.run(
        "encqa", model=ScriptedLM(answer_anything), output_path=tmp_path / "plain", **given
    )
    runs, mine = (tmp_path / "plain", tmp_path / "terse"), {"include_path": EXAMPLES}
    with pytest.raises(InputError, match=r"task .*encqa .*terse_charts"):
        tellback.compare(*runs, **mine)
    (pair,) = tellback.compare(*runs, allow_different=True, **mine)["pairs"]
    assert pair["diff"] == pytest.approx(1 / 6 - 3 / 6)
    assert tellback.export(runs[1], **mine)["n"] == 6


def test_variants_of_captionqa_run_beside_it(outside, captionqa, tmp_path):
    one = tmp_path / "mine/one.jsonl"
    one.write_text(
        json.dumps(
            read_lines(captionqa / "questions.jsonl")[0]
            | {"images": [str(captionqa / "green.png")]}
        )
    )
    ours = tellback.path() / "captionqa"
    outside(
        "own_set.yaml",
        f"task: own_set\ninclude: {ours}/captionqa.yaml\n"
        f"metadata: {{tellback: {{data: one.jsonl}}}}",
    )
    folder = outside(
        "brief/brief.yaml",
        "task: brief\ninclude: captionqa/captionqa_caption.yaml\ndoc_to_text: Be brief.",
    )
    captioner = ScriptedLM(lambda seen: "gray" if "brief" in seen.text else name_colors(seen))
    results = tellback.run(
        ["captionqa", "own_set", "brief"],
        data={"captionqa": captionqa},
        model=captioner,
        reader=ScriptedLM(read_colors),
        include_path=folder,
        output_path=tmp_path / "run",
    )
    title = "own questions read through captions"
    assert [(r["title"], r["n"], r["metrics"]["acc,official"]) for r in results] == [
        (title, 6, 1),
        ("one (own_set)", 2, 0),
        (f"{title} (brief)", 6, pytest.approx(2 / 6)),
    ]
    assert (tmp_path / "run/report.html").read_text().count('class="task"') == 3
    tellback.export(
        tmp_path / "run", task="own_set", output_path=tmp_path / "out", include_path=folder
    )
    assert json.loads((tmp_path / "out/captions.json").read_text()) == {"nat_1": "green"}
    assert r"the task is own\_set" in (tmp_path / "out/leaderboard.md").read_text()
    for label in ("captionqa", "captionqa@brief"):
        tellback.export(
            tmp_path / "run", task=label, output_path=tmp_path / label, include_path=folder
        )
        exported = json.loads((tmp_path / label / "captions.json").read_text())
        assert exported["nat_1"] == ("gray" if "brief" in label else "red")
    with pytest.raises(InputError, match="--task"):
        tellback.export(tmp_path / "run", include_path=folder)


def test_a_variants_captions_are_not_compared_with_ours_unseen(outside, captionqa, tmp_path):
    text = "task: brief\ninclude: captionqa/captionqa_caption.yaml\ndoc_to_text: Be brief."
    given = {"include_path": outside("brief.yaml", text), "data": captionqa, "reader": ScriptedLM()}
    for name in ("captionqa", "brief"):
        tellback.run(name, model=ScriptedLM(), output_path=tmp_path / name, report=False, **given)
    tellback.run("captionqa", captions=tmp_path / "brief", output_path=tmp_path / "read", **given)
    for other in ("brief", "read"):
        with pytest.raises(InputError, match=r"caption task.*captionqa_caption .*brief"):
            tellback.compare(
                tmp_path / "captionqa", tmp_path / other, include_path=tmp_path / "mine"
            )


def test_a_variant_may_come_before_the_folder_that_it_includes(tmp_path):
    (tmp_path / "few.yaml").write_text(f"task: few\ninclude: {EXAMPLES}/counting/counting.yaml")
    result = tellback.run("few", model=ScriptedLM(lambda _: "4"), include_path=[tmp_path, EXAMPLES])
    assert result["metrics"]["error,flexible"] == sum(errors(4)) / 8


def test_a_hooks_own_error_says_where_it_arose(outside):
    folder = outside("counting/hooks.py", lambda text: text.replace("(picked or 0)", "picked"))
    with pytest.raises(TypeError, match=r"document 1a.*'\[None\]'"):
        tellback.run("counting", model=ScriptedLM(lambda _: "Hm."), include_path=folder)


def test_the_harnesss_own_filters_and_templates_work(outside):
    outside(
        "counting/counting.yaml",
        lambda text: (
            text.replace(
                "      - function: custom\n        filter_fn: !function hooks.number\n",
                "      - {function: regex, regex_pattern: '= (\\w+)'}\n"
                "      - function: lowercase\n"
                "      - {function: map, mapping_dict: {four: 4}}\n"
                "      - function: take_first\n",
            ).replace("!function tellback.tasks.documents.images", "'{{ inputs.images }}'")
            + "description: You count {{ thing }}.\n"
        ),
    )
    folder = outside("counting/hooks.py", lambda text: text.partition("BENCHMARK =")[0])
    lm = ScriptedLM(lambda _: "2 + 2 = FOUR")
    result = tellback.run("counting", model=lm, include_path=folder)
    assert result["metrics"]["error,flexible"] == pytest.approx(sum(errors(4)) / 8)
    assert (lm.seen[0].system, lm.seen[0].sizes) == ("You count circles.", [(250, 250)])


def test_a_filter_sees_the_whole_reply_in_a_run_and_afterwards(outside, serve, tmp_path):
    whole = "reply.tokens[1] + len(reply.reasoning) + 10 * reply.cut_off"
    folder = outside("counting/hooks.py", lambda text: text.replace("read_number(reply)", whole))
    server = serve(lambda _: Raw(200, completion("<think>abc</think>x", "length")))
    given = {"include_path": folder, "output_path": tmp_path / "run", "model_args": server.args}
    fresh, resumed = (tellback.run("counting", model=SERVED[1], **given) for _ in range(2))
    later = tellback.score("counting", tmp_path / "run", include_path=folder)
    for result in (fresh, resumed, later):
        assert result["metrics"]["error,flexible"] == pytest.approx(sum(errors(2 + 3 + 10)) / 8)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("counting.yaml", "headline:", "headlin:", "'headlin'.*mean"),
        ("counting.yaml", "headline:", "metric_list: []\nheadline:", "`metric_list`"),
        ("counting.yaml", "headline:", "repeats: 3\nheadline:", "`repeats: 1`"),
        ("counting.yaml", "headline:", "output_type: loglikelihood\nheadline:", "`output_type"),
        ("counting.yaml", "headline:", "include: gone.yaml\nheadline:", "includes gone.yaml"),
        ("counting.yaml", "error,flexible", "eror,flexible", "headline metric 'eror'"),
        ("counting.yaml", "hooks.number", "hooks.numbr", r"hooks\.numbr"),
        (
            "counting.yaml",
            "function: custom",
            "function: regexp",
            "`filter_list`",
        ),
        ("counting.yaml", "{{ thing }}", "{{ things }}", r"template.*\b1a\b"),
        ("counting.yaml", "task: counting", "task: [", "line .*YAML"),
        ("counting.yaml", "task: counting", "task: other", "BENCHMARK lists counting"),
        ("counting.yaml", "max_gen_toks", "max_gen_tok", "'max_gen_toks'"),
        ("counting.yaml", "{{ thing }}", "{thing}", "needs double braces"),
        ("counting.yaml", "doc_to_image:", "#", "have images"),
        ("counting.yaml", "version: 1", "data: mine.csv", "under `tellback`"),
        ("hooks.py", '{"images"', '{"image"', "1a.*`inputs.images`"),
        ("hooks.py", "(0, inf)", "(0, 1)", r"`error`.*2\.0.*2a.*outside"),
        ("hooks.py", "import inf", "import infinite", "ImportError"),
        ("hooks.py", '"cluster"', '"picture"', "no cluster"),
        ("hooks.py", 'row.label("id")', '"same"', "id same"),
        ("hooks.py", '{"error": error,', "{", "finite `error`.*1a"),
        ("hooks.py", 'name="counting"', 'name="encqa"', "'encqa'.*taken"),
    ],
)
def test_a_mistake_in_a_benchmark_is_named(outside, name, old, new, message):
    folder = outside(f"counting/{name}", lambda text: text.replace(old, new))
    with pytest.raises(InputError, match=message):
        tellback.run("counting", model=ScriptedLM(lambda _: "1"), include_path=folder)


def test_a_variant_needs_a_name_of_its_own(outside):
    with pytest.raises(InputError, match="is taken"):
        tellback.run("encqa", include_path=outside("same/same.yaml", "include: encqa/encqa.yaml"))


def test_a_run_folder_imports_no_code(outside, tmp_path):
    mark = tmp_path / "imported"
    folder = outside("counting/hooks.py", lambda text: f"{text}Path({str(mark)!r}).touch()\n")
    tellback.run("counting", model=ScriptedLM(), include_path=folder, output_path=folder / "run")
    mark.unlink()
    del sys.modules["tellback.tasks.counting.hooks"]
    with pytest.raises(InputError, match="add --include_path"):
        tellback.report(folder / "run", output_path=tmp_path / "page.html")
    assert not mark.exists()


@pytest.mark.parametrize("target", ["my_counts", "my_counts.hooks:BENCHMARK"])
def test_an_installed_package_needs_no_flag(tmp_path, monkeypatch, serve, target):
    shutil.copytree(EXAMPLES / "counting", tmp_path / "site/my_counts")
    (tmp_path / "site/my_counts/__init__.py").touch()
    (info := tmp_path / "site/my_counts-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-counts\nVersion: 1.0\n")
    entries = f"[tellback.benchmarks]\nbroken = no_such_module\ncounting = {target}\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    replies = write_json(
        tmp_path / "replies.json", {f"{n}{k}": "4" for n in range(1, 9) for k in "ab"}
    )
    done = command("score", "counting", "--predictions", replies, "--json")
    assert json.loads(done.stdout)["metrics"]["error,flexible"] == sum(errors(4)) / 8
    assert "no_such_module" in done.stderr
    if ":" in target:
        run = tmp_path / "run"
        for arguments in (
            [
                "run",
                "counting",
                *SERVED,
                "--model_args",
                serve(lambda _: "4").args,
                "--output_path",
                run,
            ],
            ["compare", run, run],
            ["report", run, "--output_path", tmp_path / "page.html"],
            ["export", run],
        ):
            assert (done := command(*arguments)).returncode == 0, done.stderr
