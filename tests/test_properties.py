import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import command, write_json, write_lines
from support.data import encqa_rows, write_captionqa, write_crai, write_encqa
from tellback.authoring import drafts
from tellback.results.scored import Scored
from tellback.tasks.captionqa.scoring import parse_official_letter
from tellback.tasks.crai.reading import read_rating, read_scores
from tellback.tasks.encqa import official
from tellback.tasks.registry import Registry
from tellback.utils import limits
from tellback.utils.answers import read_choice, read_set
from tellback.utils.numbers import read_number

PIECES = [
    *("A", "b", "C.", " ", "\n", ",", " or ", " and ", "not ", "so ", "Answer: ", "is ", "for"),
    *(
        "<think>",
        "</think>",
        "\\boxed{",
        "}",
        "{",
        "[",
        "]",
        "(",
        ")",
        "'",
        '"',
        "-",
        ".",
        "/",
        "=",
    ),
    *(
        "0",
        "1",
        "96",
        "1e308",
        "e9",
        "٣",
        "²",
        "\u017fix",
        "ten",
        "hundred",
        "point",
        "star",
        "None",
    ),
    *('"CEA": 0.5', '"CC": 1, "CS": 0, "CI": 1, "HP": 0,', "Rationale:", "?", "\0"),
]
replies = st.one_of(st.text(), st.lists(st.sampled_from(PIECES), max_size=12).map("".join))


def read_every_way(reply, options):
    json.dumps(
        [
            parse_official_letter(reply, len(options)),
            *(official.parse(reply, kind) for kind in ("multiple_choice", "numeric", "set")),
            *(read_choice(reply, options), read_choice(reply, options, lettered=False)),
            *(read_set(reply, options), read_number(reply), read_scores(reply), read_rating(reply)),
            *(drafts.parse_question(reply), drafts.parse_distractors(reply, options[0])),
        ],
        allow_nan=False,
    )
    return read_choice(reply, options)


@settings(max_examples=600)
@given(replies, st.lists(replies, min_size=2, max_size=5))
def test_parsers_never_raise(reply, options):
    assert read_every_way(reply, options) in (None, *range(len(options)))


@pytest.mark.parametrize(
    "unit",
    [
        "(",
        "[",
        "1",
        "1,",
        " ",
        "\n",
        "A ",
        "A, ",
        "-",
        "so ",
        "answer: ",
        '"cea": {',
        "<think>",
        "one ",
    ],
)
def test_the_longest_hostile_reply_is_read(unit):
    # With a pattern of quadratic cost this would not end.
    reply = "x" + unit * (limits.REPLY_CHARACTERS // len(unit)) + "x"
    assert read_every_way(reply, ["red", "blue"]) == (0 if unit == "A " else None)


def test_a_reply_is_never_run_as_code(tmp_path):
    read_every_way(f"[open({str(tmp_path / 'ran')!r}, 'w')]", ["a", "b"])
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    sources = {
        "captionqa": write_captionqa(folder / "captionqa"),
        "encqa": write_encqa(folder / "encqa.parquet"),
        "crai": write_crai(folder / "crai"),
    }
    tasks = {Registry().find(name).get_task(): source for name, source in sources.items()}
    return [(t, t.load_documents(t.options(data=str(s)), inputs=False)) for t, s in tasks.items()]


judgements = st.lists(st.floats(0, 1), min_size=5, max_size=5).map(
    lambda scores: json.dumps(dict(zip(["CEA", "CC", "CS", "CI", "HP"], scores, strict=True)))
)


@settings(max_examples=30)
@given(st.lists(st.one_of(replies, judgements), min_size=6, max_size=6), st.integers())
def test_scores_stay_in_range_whatever_the_order(sets, texts, seed):
    bounds = {"smape": (0, 2), "spearman": (-1, 1), "bias": (-1, 1), "n": (0, 6)}
    for task, docs in sets:
        answers = {doc["id"]: [text] for doc, text in zip(docs, texts, strict=True)}
        values = Scored(task, docs, answers).values
        assert Scored(task, random.Random(seed).sample(docs, 6), answers).values == pytest.approx(
            values
        )
        for key, value in values.items():
            low, high = (
                (0, math.inf)
                if "_stderr" in key
                else bounds.get(key.split(",")[0].split("_")[0], (0, 1))
            )
            assert value is None or low <= value <= high, key


@settings(max_examples=20)
@given(st.sets(st.integers(0, 5), min_size=1))
def test_option_order_does_not_depend_on_the_subset(tmp_path_factory, chosen):
    folder = tmp_path_factory.mktemp("subset")
    questions = [{"question": "Which?", "choices": list("wxyz"), "answer": "w"}]
    items = [{"id": i, "video": "v.mp4", "questions": questions} for i in range(6)]
    whole = str(write_lines(folder / "items.jsonl", items))
    charts = [row | {"image": None} for row in encqa_rows()]

    def orders(name, **options):
        task = Registry().find(name).get_task()
        docs = task.load_documents(task.options(**options), inputs="captions" in options)
        return {(doc["cluster"], doc["question"]): doc["options"] for doc in docs}.items()

    captions = str(write_json(folder / "captions.json", dict.fromkeys(chosen, "text")))
    for name in ("captionqa", "video_fidelity"):
        assert orders(name, data=whole, captions=captions, allow_missing=True) <= orders(
            name, data=whole
        )
    some = write_lines(folder / "some.jsonl", [charts[index] for index in chosen])
    assert orders("encqa", data=str(some)) <= orders(
        "encqa", data=str(write_lines(folder / "all.jsonl", charts))
    )


def test_option_order_does_not_depend_on_the_hash_seed(captionqa, tmp_path, monkeypatch):
    ids = [f"{item}/{index}" for item in ("nat_1", "nat_2", "emb_1") for index in (0, 1)]
    predictions = write_json(tmp_path / "replies.json", dict.fromkeys(ids, "A"))
    for seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        command(
            "score",
            "captionqa",
            "--predictions",
            predictions,
            "--data",
            captionqa,
            "--output_path",
            tmp_path / seed,
            check=True,
        )
    assert (tmp_path / "1/items.jsonl").read_text() == (tmp_path / "2/items.jsonl").read_text()
