import random
import re
import shutil

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet

import tellback
from support import write_json, write_lines
from support.data import BLUE, GREEN, RED, captionqa_rows, name_colors, read_colors
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.tasks.captionqa.scoring import parse_official_letter

CANNOT = "Cannot answer from the caption"


def read(folder, script=read_colors, **options):
    lm = ScriptedLM(script)
    given = {"data": str(folder), "captions": str(folder / "captions.json")} | options
    return lm, *stock("captionqa", lm, given)


def orders(samples):
    return {sample["doc"]["id"]: sample["doc"]["options"] for sample in samples}


def test_reader_prompt(captionqa):
    lm, *_ = read(captionqa)
    assert lm.seen[0].system == (
        "You are given a caption describing an image, and a question about the image. "
        "Answer with a SINGLE LETTER (A, B, C, ...), no explanation."
    )
    assert lm.seen[0].text == (
        "Caption:\nred\n\nQuestion:\nWhat color comes first?\n\nOptions:\n"
        f"A. blue\nB. green\nC. red\nD. {CANNOT}\nE. gray\n\nAnswer:"
    )
    assert lm.seen[0].settings == {
        "until": [],
        "temperature": 0,
        "max_gen_toks": 4,
        "do_sample": False,
    }


def test_one_generator_shuffles_the_whole_set_whatever_is_chosen(captionqa):
    rng, expected = random.Random(0), {}
    for name in ("nat_1", "nat_2", "emb_1"):
        for index, offered in enumerate([["red", "green", "blue", "gray", CANNOT], ["Yes", "No"]]):
            rng.shuffle(offered)
            expected[f"{name}/{index}"] = offered
    last = {name: order for name, order in expected.items() if name.startswith("emb")}
    assert orders(read(captionqa)[2]) == expected
    assert orders(read(captionqa, split="embodiedai")[2]) == last
    write_json(captionqa / "captions.json", {"emb_1": "blue", "extra": "fine"})
    assert orders(read(captionqa, allow_missing=True)[2]) == last


def test_unusable_questions_draw_nothing_and_keep_their_index(captionqa, caplog):
    before = orders(read(captionqa)[2])
    rows = captionqa_rows()
    rows[0]["questions"][:0] = [
        {"question": "?", "choices": ["a"], "answer": "a"},
        {"question": "?", "choices": ["a", "b"], "answer": "c"},
    ]
    write_lines(captionqa / "questions.jsonl", rows)
    after = orders(read(captionqa)[2])
    assert (after["nat_1/2"], after["emb_1/0"]) == (before["nat_1/0"], before["emb_1/0"])
    assert re.search(r"nat_1/0 .*line 1, question 0.*nat_1/1 ", caplog.text)


def test_scores_by_domain_and_category(captionqa):
    def script(seen):
        if "Is it red?" in seen.text:
            return "dunno" if "green" in seen.text else read_colors(seen)
        return seen.letter_of(CANNOT) if "Caption:\nblue" in seen.text else read_colors(seen)

    metrics = read(captionqa, script)[1]
    # Totals by image: 2, 1 and 1 + (1/4 + 0.05); their deviations from 4.3/3 give the error.
    expected = {
        "score": 4.3 / 6,
        "score_stderr": (1.5 * sum((x - 4.3 / 3) ** 2 for x in (2, 1, 1.3))) ** 0.5 / 6,
        "acc": 4 / 6,
        "cannot": 1 / 6,
        "unparsed": 1 / 6,
        "score_natural": 0.75,
        "score_embodiedai": 0.65,
        "score_category_attribute": 2.3 / 3,
    }
    assert {key: metrics[f"{key},official"] for key in expected} == pytest.approx(expected)
    assert metrics["score_embodiedai_stderr,official"] == "N/A"


@pytest.mark.parametrize(
    ("question", "choices", "official", "paper"),
    [
        ("What is green?", ["The eyes", "The nose"], False, True),
        (" ARE they open or shut?", ["Open", "Shut"], False, True),
        ("Any dog?", ["Yes", "No, none"], False, False),
        ("Island or lake?", ["Island", "Lake"], True, True),
    ],
)
def test_which_questions_get_the_cannot_answer_option(
    captionqa, question, choices, official, paper
):
    row = {"id": "nat_1", "question": question, "choices": choices, "answer": choices[0]}
    write_lines(captionqa / "questions.jsonl", [row])
    for rule, offered in (("official", official), ("paper", paper)):
        assert (CANNOT in read(captionqa, lambda _: "A", yes_no=rule)[0].seen[0].text) == offered


@pytest.mark.parametrize(
    ("reply", "letter"),
    [("I pick B", None), ("a dog", "A"), ("B\nas", None), ("x\nc", "C"), ("3", "C"), ("4", None)],
)
def test_official_quirks(reply, letter):
    assert parse_official_letter(reply, 3) == letter


def test_a_reader_without_a_chat_template_gets_the_instruction_apart(captionqa):
    lm = ScriptedLM(read_colors)
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    assert stock("captionqa", lm, options, chat=False)[0]["acc,official"] == 1
    assert "no explanation.\n\nCaption:\nred" in lm.seen[0].text


def test_captioning_sends_every_view_in_order_and_drops_reasoning(captionqa):
    lm = ScriptedLM(
        lambda s: "<think>hm" if s.colors == [GREEN] else f"<think>a</think>{name_colors(s)}"
    )
    metrics, _ = stock("captionqa_caption", lm, {"data": str(captionqa), "allow_unfinished": True})
    assert [seen.colors for seen in lm.seen] == [[RED], [BLUE, RED], [GREEN]]
    assert lm.seen[1].text == "<image><image>Describe this image in detail."
    assert (metrics["words,flexible"], metrics["empty,flexible"]) == (1, pytest.approx(1 / 3))


def test_caption_prompts(captionqa):
    taxonomy = write_json(captionqa / "t.json", {"Look": {"Color": ["red", "tan"], "Size": []}})
    for options, ending in [
        ({"prompt": "short"}, "Write a very short caption for the given image."),
        ({"prompt": "long"}, "as comprehensively as possible."),
        ({"prompt_text": "Say {{x}}"}, "<image>Say {{x}}"),
        ({"taxonomy": str(taxonomy)}, "\n\n- Look -> Color (e.g., red, tan)\n- Look -> Size"),
    ]:
        stock("captionqa_caption", lm := ScriptedLM(), {"data": str(captionqa)} | options)
        assert lm.seen[0].text.endswith(ending)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"nat_1": "a"}', "2 of 3.*nat_2.*emb_1"),
        ('{"nat_1": "a", "nat_2": null, "emb_1": "c"}', "1 of 3.*nat_2"),
        ('{"nat_1": "a", "nat_1": "b"}', "1 duplicate key"),
        ('{"nat_1": ["a"]}', "nat_1.*'caption'.*text"),
    ],
)
def test_faulty_captions_are_refused(captionqa, content, message):
    (captionqa / "captions.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read(captionqa)


def test_reading_needs_no_images(captionqa):
    for image in captionqa.glob("*.png"):
        image.unlink()
    assert read(captionqa)[1]["acc,flexible"] == 1


@pytest.fixture
def hub_copy(captionqa, tmp_path):
    """A folder laid out as the hub set is: a card, and a Parquet split for each domain."""
    folder = tmp_path / "hub"
    (folder / "data").mkdir(parents=True)
    rows = [
        row
        | {"images": [{"bytes": (captionqa / n).read_bytes(), "path": n} for n in row["images"]]}
        for row in captionqa_rows()
    ]
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n"
    for split, part in {"natural": rows[:2], "embodiedai": rows[2:]}.items():
        table = datasets.Dataset(pa.Table.from_pylist(part))
        table = table.cast_column("images", datasets.List(datasets.Image()))
        parquet.write_table(table.data.table, folder / f"data/{split}-00000-of-00001.parquet")
        card += f"  - split: {split}\n    path: data/{split}-*\n"
    (folder / "README.md").write_text(card + "---\n")
    shutil.copy(captionqa / "captions.json", folder)
    return folder


def test_the_hub_set_is_the_default(captionqa, hub_copy, monkeypatch, tmp_path):
    load, asked = datasets.load_dataset, []

    def load_copy(name):
        asked.append(name)
        return load(str(hub_copy), cache_dir=str(tmp_path / "datasets"))

    monkeypatch.setattr(datasets, "load_dataset", load_copy)
    assert orders(read(hub_copy, data=None)[2]) == orders(read(captionqa)[2])
    result = tellback.run(
        "captionqa", model=ScriptedLM(name_colors), reader=ScriptedLM(read_colors)
    )
    assert set(asked) == {"Borise/CaptionQA"}
    assert result["metrics"]["acc,official"] == 1
    assert any("not a leaderboard score" in note for note in result["notes"])


def test_shards_without_a_card_keep_the_hubs_order(captionqa, hub_copy):
    (hub_copy / "README.md").unlink()
    assert orders(read(hub_copy)[2]) == orders(read(captionqa)[2])


def test_an_authors_file_in_another_option_order_is_scored_by_its_picks(captionqa, tmp_path):
    entries = [
        question | {"model_answer": question["answer"], "model_response": "B"}
        for question in captionqa_rows()[2]["questions"]
    ]
    path = write_json(tmp_path / "results.json", {"emb_1": entries})
    result = tellback.score("captionqa", path, data=captionqa, split="embodiedai")
    assert (result["n"], result["metrics"]["acc,official"]) == (2, 1)
    assert "another order" in result["notes"][0]


def test_ids_that_differ_only_in_case_keep_their_own_captions(captionqa):
    rows = captionqa_rows()[:2]
    write_lines(
        captionqa / "questions.jsonl", [rows[0] | {"id": "IMG_1"}, rows[1] | {"id": "img-1"}]
    )
    write_json(captionqa / "captions.json", {"IMG_1": "red", "img-1": "green"})
    assert read(captionqa)[1]["acc,official"] == 1


@pytest.mark.parametrize(("count", "is_public"), [(657, False), (8492, True)])
def test_captionqas_ids_alone_do_not_make_a_set_the_public_one(tmp_path, count, is_public):
    ids = [f"{('nat', 'doc', 'ecom', 'emb')[n % 4]}_{n}" for n in range(657)]
    asked = {"question": "Which?", "choices": ["a", "b"], "answer": "a"}
    rows = [
        {"id": name, "questions": [asked] * len(range(n, count, 657))} for n, name in enumerate(ids)
    ]
    given = {"data": rows, "captions": dict.fromkeys(ids, "A cat."), "reader": ScriptedLM()}
    result = tellback.run("captionqa", output_path=tmp_path / "run", report=False, **given)
    assert (result["title"] == "captionqa") == is_public
    tellback.export(tmp_path / "run", output_path=tmp_path / "out")
    assert ("public split" in (tmp_path / "out/leaderboard.md").read_text()) == is_public
