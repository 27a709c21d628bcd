"""The packed path against the stock one, on tiny random models. They use a GPU if there is one."""

import json
import random

import pytest
import torch
from PIL import Image

import tellback
from support import read_lines, tiny, write_json
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.models.packed import decoding, engine, support, vision
from tellback.models.packed.tree import PrefixTree

pytestmark = pytest.mark.real_model  # for the tokenizer


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """So that prompts span several steps and blocks."""
    for name in ("_CPU_SIZES", "_ACCELERATOR_SIZES"):
        monkeypatch.setattr(engine, name, (70, 16))


@pytest.fixture
def run(tmp_path):
    def replies_and_path(benchmark, **settings):
        folder = tmp_path / "run"
        result = tellback.run(benchmark, output_path=folder, **settings)
        entry = next(iter(json.loads((folder / "run.json").read_text())["tasks"].values()))
        replies = {s["doc"]["id"]: s["resps"] for s in read_lines(result["files"]["samples"])}
        return replies, *entry["replies"]["paths"]

    return replies_and_path


@pytest.fixture
def read(run, captionqa):
    texts = {"nat_1": "A red kite. " * 20, "nat_2": "", "emb_1": "Blue sea, red sail."}
    given = {"data": captionqa, "captions": write_json(captionqa / "captions.json", texts)}
    given["options"] = {"allow_unfinished": True}  # a random reader names no option
    return lambda folder, **more: run(
        "captionqa", reader_args=f"pretrained={folder}", **given | more
    )


@pytest.fixture
def photos(crai):
    for index, path in enumerate(sorted(crai.rglob("*.png"))):
        size = (60 + 28 * (index % 3), 90 - 28 * (index % 2))
        Image.frombytes("RGB", size, random.Random(index).randbytes(3 * size[0] * size[1])).save(
            path
        )
    return {"data": crai, "task": "crai_dimensions", "limit": 3, "gen_kwargs": "max_gen_toks=5"}


def test_a_tree_holds_each_shared_token_once():
    prompts = [[1, 2, 4], [1, 2, 3], [1, 2], [5], [1, 2, 3]]
    tree = PrefixTree(prompts)
    tokens = tree.per_node([torch.tensor(prompt) for prompt in prompts])
    assert tokens.tolist() == [1, 2, 3, 4, 5]
    seen = tree.sees(torch.tensor(tree.leaves), torch.arange(5))
    assert [tokens[row].tolist() for row in seen] == prompts


@pytest.mark.parametrize("family", support.TEXT_FAMILIES)
def test_text_families(read, tmp_path, family):
    folder = tiny.text_model(tmp_path / "model", family, sliding_window=None)
    expected, path = read(folder, stock=True)
    assert (len(set(map(str, expected.values()))), path) == (6, "stock")
    assert read(folder, batch_size=2) == (expected, "packed")


def test_a_checkpoints_generation_defaults_are_kept(read, tmp_path):
    # A penalty below 1 rewards repeats, which a random model would not otherwise make.
    defaults = {
        "repetition_penalty": 0.6,
        "eos_token_id": list(range(0, 49_000, 5)),
        "max_new_tokens": 50,
    }
    folder = tiny.text_model(tmp_path / "model", "qwen2", defaults)
    assert read(folder, batch_size="auto") == (read(folder, stock=True)[0], "packed")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mistral", {"sliding_window": 8}, "sliding-window"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "sliding-window",
        ),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, "hybrid"),
        ("mamba", {}, "recurrent"),
        ("phi3", {}, "phi3 family has not been checked"),
        ("llama", {"generation": {"no_repeat_ngram_size": 2}}, "no_repeat_ngram_size"),
    ],
)
def test_other_models_fall_back_and_say_why(read, tmp_path, family, settings, reason):
    replies, path = read(tiny.text_model(tmp_path / "model", family, **settings), limit=2)
    assert len(replies) == 2
    assert path.startswith("stock, because")
    assert reason in path


def test_running_out_of_memory_shrinks_the_step(read, tmp_path, monkeypatch):
    folder, forward = tiny.text_model(tmp_path / "model", "llama"), decoding._forward

    def small_device(model, pieces, step):
        if any(len(piece.wanted) > 1 for piece in pieces) or len(pieces) > 1:
            raise torch.OutOfMemoryError
        return forward(model, pieces, step)

    monkeypatch.setattr(decoding, "_forward", small_device)
    assert read(folder, batch_size=4) == (read(folder, stock=True)[0], "packed")


@pytest.mark.parametrize("family", support.TILED_FAMILIES + support.GRID_FAMILIES)
def test_vision_families(run, photos, tmp_path, family, monkeypatch):
    given = photos | {"model_args": f"pretrained={tiny.vision_model(tmp_path / 'model', family)}"}
    expected, _ = run("crai", stock=True, **given)
    encode, encoded = vision.VisionTower._encode, []
    monkeypatch.setattr(
        vision.VisionTower,
        "_encode",
        lambda s, pictures: encoded.extend(pictures) or encode(s, pictures),
    )
    assert run("crai", batch_size="auto", **given) == (expected, "packed")
    assert len(set(map(str, expected.values()))) == 3  # the images matter
    assert 0 < len(encoded) == len({picture.key for picture in encoded})


def test_the_expected_rating_follows_the_models_probabilities(run, photos, tmp_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = tiny.vision_model(tmp_path / "model", "qwen2_5_vl")
    replies, _ = run(
        "crai", model_args=f"pretrained={folder}", options={"expected": True}, **photos
    )
    assert tellback.score("crai", tmp_path / "run")["metrics"]["unparsed,flexible"] == 0

    stock("crai_dimensions", asked := ScriptedLM(), {"data": str(photos["data"])}, limit=1)
    text = asked.seen[0].text.replace("<image>", "".join(tiny.QWEN_TOKENS[:3]))
    images = [
        Image.open(photos["data"] / f"dev/imgs/{n}.png")
        for n in ("ref/img_001", "generated/img_001_v1")
    ]
    processor, model = (
        AutoProcessor.from_pretrained(folder),
        AutoModelForImageTextToText.from_pretrained(folder),
    )

    def following(opening):
        inputs = processor(
            text=[f"user: {text}reply:{opening}"], images=images, return_tensors="pt"
        )
        return model(**inputs).logits[0, -1].double().softmax(0).detach()

    digits = processor.tokenizer.convert_tokens_to_ids(list("01234"))
    (space,) = processor.tokenizer.encode(" ", add_special_tokens=False)
    weights = following("")[digits] + following("")[space] * following(" ")[digits]
    expected = float(weights @ torch.arange(5.0).double() / weights.sum())
    assert float(replies["img_001_v1"][0][0]) == pytest.approx(expected, abs=1e-3)


def test_the_expected_rating_is_refused_where_it_cannot_be_had(crai):
    with pytest.raises(InputError, match="this is the stock lm_eval"):
        stock("crai_dimensions", ScriptedLM(), {"data": str(crai), "expected": True})
    with pytest.raises(InputError, match="needs the model's probabilities"):
        tellback.run(
            "crai",
            task="crai_dimensions",
            model=ScriptedLM(),
            data=crai,
            options={"expected": True},
        )


def test_processor_arguments_reach_qwens_processor(photos, tmp_path):
    given = photos | {
        "model_args": f"pretrained={tiny.vision_model(tmp_path / 'model', 'qwen2_vl')}"
    }

    def prompt_tokens(name, **settings):
        tellback.run("crai", output_path=tmp_path / name, report=False, **given | settings)
        (entry,) = json.loads((tmp_path / name / "run.json").read_text())["tasks"].values()
        return entry["replies"]["prompt_tokens"]

    assert prompt_tokens("small", processor_args="max_pixels=3136") < prompt_tokens("default")
