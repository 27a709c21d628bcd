"""`--limit` takes a fair sample of images, clips or charts."""

import json
from collections import Counter

import pytest

import tellback
from support import read_lines, write_json, write_lines
from support.data import answer_charts, judge
from support.models import ScriptedLM, stock
from support.racing import DOMAINS, captioner, read, write_set
from support.stand_ins import replace_back_ends, run_lm_eval
from tellback import InputError


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("photos") / "set", 100, questions=3)


def asked(result):
    rows = read_lines(result["files"]["samples"])
    return {row["doc"]["id"]: row["doc"] for row in rows if row["filter"] == "official"}


def images_of(docs):
    return {doc["cluster"] for doc in docs}


@pytest.fixture
def run(photos, tmp_path):
    def with_settings(skill=0.5, **settings):
        given = {"data": photos, "reader": ScriptedLM(read), "reader_args": "model=r"}
        if "captions" not in settings:
            given |= {"model": ScriptedLM(captioner(skill)), "model_args": f"model={skill}"}
        given |= {"output_path": tmp_path / "run", "report": False}
        return tellback.run("captionqa", **given | settings)

    return with_settings


def test_a_sample_keeps_the_domains_shares_and_grows_from_a_smaller_one(run):
    whole, before = asked(run()), set()
    for count in (1, 7, 10, 33, 50):
        docs = asked(run(skill=count / 100, limit=count))
        images = images_of(docs.values())
        assert (len(images), len(docs), before <= images) == (count, 3 * count, True)
        found = Counter(name.split("_")[0] for name in images)
        assert all(abs(found[name] - share * count) < 1.5 for name, share in DOMAINS.items())
        assert all(doc["options"] == whole[name]["options"] for name, doc in docs.items())
        before = images
    assert found == {"nat": 30, "doc": 15, "emb": 5}
    assert before != {f"nat_{n}" for n in range(30)} | {
        name for name in before if "nat" not in name
    }


def test_the_sample_goes_by_its_seed_and_not_by_the_files_order(run, photos):
    def sample(**settings):
        return images_of(asked(run(limit=20, **settings)).values())

    turned = write_lines(photos / "turned.jsonl", read_lines(photos / "questions.jsonl")[::-1])
    assert sample() == sample(data=turned) == sample(seed=5) != sample(options={"sample_seed": 1})


def test_captions_get_the_same_sample_and_need_cover_only_that(run, tmp_path):
    result = run(limit=0.1)
    images = images_of(asked(result).values())
    assert "a sample of 10 of the 100 images" in " ".join(result["notes"])
    captions = write_json(tmp_path / "some.json", dict.fromkeys(images, "good"))
    again = run(captions=captions, limit=10, output_path=tmp_path / "read")
    assert (images_of(asked(again).values()), again["n"]) == (images, 30)
    footnotes = tellback.table(tmp_path / "read")["footnotes"].values()
    assert "A subset of 10 of the 100 images, not the whole set." in footnotes
    with pytest.raises(InputError, match=r"caption.* 1 of 11"):
        run(captions=captions, limit=11)
    with pytest.raises(InputError, match=r"--limit.*sample_seed"):
        run(captions=tmp_path / "run", output_path=tmp_path / "other")


def test_another_seed_is_not_given_the_sample_of_the_captions(run, tmp_path):
    run(limit=10, output_path=tmp_path / "run")
    with pytest.raises(InputError, match="no caption for"):
        run(captions=tmp_path / "run", limit=10, options={"sample_seed": 1})
    with pytest.raises(InputError, match="share"):
        run(limit=1.5)


def test_a_limit_that_takes_everything_is_no_subset(run):
    assert "limit" not in [note["kind"] for note in run(limit=100)["typed_notes"]]


def test_questions_are_sampled_within_each_image(run):
    whole, one, two = (asked(run(options={"questions_per_item": n})) for n in (3, 1, 2))
    assert set(Counter(doc["cluster"] for doc in two.values()).values()) == {2}
    assert (len(one), one.items() <= two.items() <= whole.items()) == (100, True)
    assert len({doc["question"] for doc in one.values()}) == 3  # and not each image's first
    result = run(options={"questions_per_item": 2}, limit=10)
    assert (result["n"], "up to 2 for each of the images" in str(result["notes"])) == (20, True)
    with pytest.raises(InputError, match="questions_per_item"):
        run(options={"questions_per_item": 0})


@pytest.mark.parametrize("limit", [10, 0.1])
def test_two_stock_calls_with_one_limit_give_the_runs_result(
    run, photos, tmp_path, monkeypatch, limit
):
    expected = run(limit=limit)
    replace_back_ends(monkeypatch, lambda seen: captioner(0.5)(seen) if seen.colors else read(seen))
    for task, model, more in [
        ("captionqa_caption", "hf-multimodal", {}),
        ("captionqa", "hf", {"captions": str(tmp_path / "captionqa_caption")}),
    ]:
        run_lm_eval(
            monkeypatch,
            *("--tasks", task, "--model", model, "--model_args", f"pretrained={tmp_path}"),
            *("--include_path", str(tellback.path()), "--apply_chat_template", "--log_samples"),
            *("--metadata", json.dumps({"tellback": {"data": str(photos)} | more})),
            *("--limit", str(limit), "--output_path", str(tmp_path / task)),
        )
    table = tellback.table(tmp_path / "captionqa", columns="headline")
    cell, _ = table["rows"][0]["cells"]
    assert (cell["n"], cell["value"]) == (30, expected["metrics"]["score,official"])
    assert [t for t in table["footnotes"].values() if "subset" in t] == [
        "A subset of 10 of the 100 images, not the whole set."
    ]


def test_any_prefix_of_the_stock_commands_documents_is_that_sample(run, photos):
    _, samples = stock("captionqa_caption", ScriptedLM(), {"data": str(photos)})
    first = {sample["doc"]["id"] for sample in samples[:20]}
    assert first == images_of(asked(run(limit=20)).values())


def test_each_benchmark_counts_its_own_unit(encqa, crai):
    charts = tellback.run("encqa", model=ScriptedLM(answer_charts), data=encqa, limit=2)
    assert (charts["n"], "2 of the 3 charts" in str(charts["notes"])) == (4, True)
    judged = tellback.run("crai", model=ScriptedLM(judge), data=crai, limit=2)
    assert (judged["n"], "2 of the 3 reference images" in str(judged["notes"])) == (4, True)
