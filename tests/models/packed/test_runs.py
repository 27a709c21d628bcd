"""Whole runs on the packed path against the stock one. They use a GPU if there is one."""

import json
import random
import shutil
from dataclasses import replace
from itertools import count

import pytest
import torch
from PIL import Image

import tellback
from support import entry_of, racing, read_lines, replies_of, tiny, write_json
from support.models import ScriptedLM, stock
from support.packing import DEVICE
from tellback import InputError
from tellback.models.packed import (
    attention,
    decode,
    device,
    engine,
    fused,
    network,
    prefill,
    self_check,
    support,
    vision,
)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """So that prompts span several steps and blocks."""
    for name in ("CPU_SIZES", "ACCELERATOR_SIZES"):
        monkeypatch.setattr(engine, name, replace(getattr(engine, name), step=70, block=3))


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """A GPU would round a float32 tower's first layer to TF32, unlike the references on the CPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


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
        rng = random.Random(index)
        noise = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
        # Noise alone is the same grey to a tower that pools its patches.
        Image.blend(noise, Image.new("RGB", size, tuple(rng.randbytes(3))), 0.5).save(path)
    given = {"data": crai, "task": "crai_dimensions", "limit": 1, "gen_kwargs": "max_gen_toks=5"}
    return given | {"options": {"allow_unfinished": True}}  # a random model gives no rating


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "qwen3_5_text", "qwen3_moe"])
def test_text_families(read, tmp_path, family):
    folder = tiny.text_model(tmp_path / "model", family)
    expected, path = read(folder, stock=True, reader_gen_kwargs="max_gen_toks=12")
    assert (len(set(map(str, expected.values()))), path) == (6, "stock"), expected
    assert read(folder, batch_size=2, reader_gen_kwargs="max_gen_toks=12") == (expected, "packed")


def test_a_checkpoints_generation_defaults_are_kept(read, tmp_path):
    # A penalty below 1 rewards repeats, which a random model would not otherwise make.
    defaults = {
        "repetition_penalty": 0.6,
        "eos_token_id": list(range(0, 2000, 5)),
        "max_new_tokens": 50,
    }
    folder = tiny.text_model(tmp_path / "model", "qwen2", defaults)
    assert read(folder, batch_size="auto") == (read(folder, stock=True)[0], "packed")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "mamba family has not been checked"),
        ("llama", {"sliding_window": 8}, "sliding window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "positions depend"),
        ("llama", {"generation": {"no_repeat_ngram_size": 2}}, "no_repeat_ngram_size"),
    ],
)
def test_other_models_fall_back_and_say_why(read, tmp_path, family, settings, reason):
    replies, path = read(tiny.text_model(tmp_path / "model", family, **settings), limit=1)
    assert len(replies) == 2
    assert path.startswith("stock, because")
    assert reason in path


def test_gemmas_kind_of_cache_is_no_obstacle(read, tmp_path):
    folder = tiny.text_model(tmp_path / "model", "gemma3_text", {"cache_implementation": "hybrid"})
    assert read(folder) == (read(folder, stock=True)[0], "packed")


def _blind_to_siblings(attend):
    def faulty(view, *arguments):
        slots = view.slots.clone()
        slots[:, 0], slots[:, 1] = 0, 99 * (slots[:, 1] > 0)
        return attend(attention.AttentionView(view.rows, slots), *arguments)

    return faulty


def _raising_after(calls):
    def planted(attend):
        def faulty(*arguments):
            if next(counter) >= calls:
                raise IndexError("planted")
            return attend(*arguments)

        return faulty

    counter = count()
    return planted


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("part", "name", "fault", "key_word"),
    [
        (attention.AttentionView, "attend", lambda: _blind_to_siblings, "differ"),
        (decode.DecodePart, "attend", lambda: lambda _: lambda *a: a[-1].zero_(), "differ"),
        (
            attention.AttentionView,
            "attend",
            lambda: lambda f: lambda *a: f(*a) * torch.nan,
            "not finite",
        ),
        (attention.AttentionView, "attend", lambda: _raising_after(0), "IndexError: 'planted'"),
        (network.Network, "logits", lambda: _raising_after(9), "IndexError: 'planted'"),
    ],
    ids=["sees its siblings", "only in decode", "nan", "raises", "raises after some replies"],
)
def test_a_planted_fault_gives_the_stock_replies_and_a_note(
    captionqa, tmp_path, monkeypatch, dtype, part, name, fault, key_word
):
    given = {"data": captionqa, "captions": captionqa / "captions.json", "batch_size": 1}
    given["reader_args"] = f"pretrained={tiny.text_model(tmp_path / 'm', 'qwen2')},dtype={dtype}"
    given["options"] = {"allow_unfinished": True}
    given["reader_gen_kwargs"] = "max_gen_toks=3"  # or a random reader gets ever more room
    expected = replies_of(
        tellback.run("captionqa", stock=True, output_path=tmp_path / "a", **given)
    )
    monkeypatch.setattr(part, name, fault()(getattr(part, name)))
    result = tellback.run("captionqa", output_path=tmp_path / "b", **given)
    paths = entry_of(tmp_path / "b", "captionqa")["replies"]["paths"]
    (note,) = (note for note in result["typed_notes"] if note["kind"] == "fell_back")
    assert key_word in note["text"]
    assert [path == "packed" for path in paths] == [True, False][name != "logits" :]
    if name != "logits" or dtype == "float32":  # in 16 bits the packed ones may break a tie
        assert replies_of(result) == expected


def test_a_fault_in_the_vision_tower_is_found_too(run, photos, tmp_path, monkeypatch):
    given = photos | {"model_args": f"pretrained={tiny.vision_model(tmp_path / 'm', 'qwen2_5_vl')}"}
    expected, _ = run("crai", stock=True, **given)
    monkeypatch.setattr(fused.PatchWindows, "attend", lambda _, projected, __: projected[:, 2])
    replies, path = run("crai", **given)
    assert (replies, "logits for an image differ" in path) == (expected, True)


def test_no_float64_reaches_the_device(run, photos, tmp_path, monkeypatch):
    """Apple's GPUs have none."""
    kinds = set()
    for module in (fused, decode, prefill, network):
        monkeypatch.setattr(
            module, "upload", lambda a, to: kinds.add(a.dtype.name) or device.upload(a, to)
        )
    run(
        "crai", model_args=f"pretrained={tiny.vision_model(tmp_path / 'm', 'qwen2_5_vl')}", **photos
    )
    assert kinds - {"int32", "int64"} == {"float32"}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_vision_checkpoint_as_the_reader(read, tmp_path, family):
    folder = tiny.vision_model(tmp_path / "model", family)
    assert read(folder) == (read(folder, stock=True)[0], "packed")


@pytest.fixture
def unchecked(monkeypatch):
    """For tests that count a step's rows, of which the self-check has its own."""
    monkeypatch.setattr(self_check, "measure_error_on_text", lambda *_: 0.0)


@pytest.mark.usefixtures("unchecked")
def test_running_out_of_memory_shrinks_the_step(read, tmp_path, monkeypatch):
    folder, logits = tiny.text_model(tmp_path / "model", "llama"), network.Network.logits

    def small_device(self, step):
        if step.wanted_count > 1 or len(step.prompts) > 1:
            raise torch.OutOfMemoryError
        return logits(self, step)

    monkeypatch.setattr(network.Network, "logits", small_device)
    assert read(folder, batch_size=4) == (read(folder, stock=True)[0], "packed")


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("free", "size", "most"), [(1, "auto", 2), (1, 3, 6), (10**12, "auto", 6)])
def test_auto_follows_the_free_memory(read, tmp_path, monkeypatch, free, size, most):
    """Each of the three captions has two questions."""
    rows, logits = [], network.Network.logits
    monkeypatch.setattr(device, "measure_free_bytes", lambda _: free)
    monkeypatch.setattr(
        network.Network, "logits", lambda s, step: rows.append(step.wanted_count) or logits(s, step)
    )
    folder = tiny.text_model(tmp_path / "model", "llama")
    assert len(read(folder, batch_size=size, reader_gen_kwargs="max_gen_toks=30")[0]) == 6
    assert max(rows) == most


def test_sampled_replies_depend_on_the_seed_and_not_on_the_batch(read, tmp_path):
    folder = tiny.text_model(tmp_path / "model", "llama")

    def sampled(**settings):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return read(folder, reader_gen_kwargs="temperature=0.7,top_p=0.9", **settings)

    replies, path = sampled(batch_size=3)
    assert path == "packed"
    assert sampled(batch_size=1)[0] == replies
    assert sampled(limit=2)[0].items() < replies.items()
    assert sampled(seed=5)[0] != replies != read(folder)[0]


@pytest.mark.parametrize("family", support.VISION_FAMILIES)
def test_vision_families(run, photos, tmp_path, family, monkeypatch):
    given = photos | {"model_args": f"pretrained={tiny.vision_model(tmp_path / 'model', family)}"}
    expected, _ = run("crai", stock=True, **given)
    encode, encoded = vision.VisionTower.encode_pictures, []
    monkeypatch.setattr(
        vision.VisionTower,
        "encode_pictures",
        lambda s, pictures: encoded.extend(pictures) or encode(s, pictures),
    )
    assert run("crai", batch_size="auto", **given) == (expected, "packed")
    assert len(set(map(str, expected.values()))) == 2  # the images matter
    assert 0 < len(encoded) == len({picture.key for picture in encoded})


@pytest.mark.parametrize("family", support.VISION_FAMILIES)
def test_the_images_of_several_groups_are_encoded_together(run, tmp_path, family, monkeypatch):
    """As on a GPU. The images differ in size, so that one in the wrong group would show."""
    data, rng = racing.write_set(tmp_path / "photos", 10), random.Random(0)
    for path in sorted(data.glob("*.png")):
        size = rng.choice([56, 84, 112]), rng.choice([56, 84])
        Image.new("RGB", size, tuple(rng.randbytes(3))).save(path)
    given = {"data": data, "gen_kwargs": "max_gen_toks=4", "options": {"allow_unfinished": True}}
    given["model_args"] = f"pretrained={tiny.vision_model(tmp_path / 'model', family)}"
    expected, _ = run("captionqa_caption", stock=True, batch_size=1, **given)
    for name in ("CPU_SIZES", "ACCELERATOR_SIZES"):
        monkeypatch.setattr(engine, name, replace(getattr(engine, name), images=4))
    encode, together = vision.VisionTower.encode_groups, []
    monkeypatch.setattr(
        vision.VisionTower,
        "encode_groups",
        lambda tower, groups: together.append(len(groups)) or encode(tower, groups),
    )
    assert run("captionqa_caption", **given) == (expected, "packed")
    assert together == [1, 4, 4, 2]  # the first is the self-check's
    assert len(set(map(str, expected.values()))) > 1


@pytest.mark.parametrize("family", ["llava_onevision", "gemma3", "qwen3_5"])
def test_captions_of_one_image_and_of_two(run, captionqa, tmp_path, family):
    given = {"data": captionqa, "task": "captionqa_caption", "gen_kwargs": "max_gen_toks=6"}
    given["model_args"] = f"pretrained={tiny.vision_model(tmp_path / 'model', family)}"
    expected, _ = run("captionqa", stock=True, batch_size=1, **given)
    assert run("captionqa", **given) == (expected, "packed")


def test_windows_of_uneven_sizes_in_qwens_tower(tmp_path):
    """A window is 112 pixels wide, so these images have whole ones and cut ones."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder, rng = tiny.vision_model(tmp_path / "model", "qwen2_5_vl"), random.Random(0)
    model = AutoModelForImageTextToText.from_pretrained(folder, use_kernels=False).to(DEVICE)
    sizes = [(308, 140), (56, 476), (504, 392)]
    images = [Image.frombytes("RGB", (w, h), rng.randbytes(3 * w * h)) for w, h in sizes]
    pixels = AutoProcessor.from_pretrained(folder).image_processor(images, return_tensors="pt")
    with torch.inference_mode():
        ours, usual = (
            torch.cat(
                version.get_image_features(**pixels.to(DEVICE), return_dict=True).pooler_output
            )
            for version in (network.Network(model).model, model)
        )
    assert len(ours) == 11 * 5 + 2 * 17 + 18 * 14
    assert torch.allclose(ours, usual, atol=1e-3)


def test_the_expected_rating_is_refused_where_it_cannot_be_had(crai):
    with pytest.raises(InputError, match="stock lm_eval"):
        stock("crai_dimensions", ScriptedLM(), {"data": str(crai), "expected": True})
    with pytest.raises(InputError, match="probabilities"):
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
