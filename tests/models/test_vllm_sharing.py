"""One vLLM engine serves many checkpoints, and each reply is still its own checkpoint's."""

import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tellback
from support import command, entry_of, plain, racing, read_lines, replies_of, tiny
from support.checkpoints import WEIGHTS, edit, saved, shaken, with_lora
from support.clips import write_set
from support.trainer import train
from support.vllm import ENGINE, IS_INSTALLED, with_the_stand_in
from tellback.models.backends.vllm_sharing import get_engine_key
from tellback.models.spec import ModelSpec
from tellback.workers import gpus

SHORT, ALLOWED = "max_gen_toks=6", {"allow_unfinished": True}
STARTED = "Starting a vLLM engine"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`a`, its fine-tune `b`, a copy of `a`, a model with fewer layers, and a reader."""
    root = tmp_path_factory.mktemp("models")
    tiny.vision_model(root / "a", "qwen2_5_vl", **tiny.WIDE)
    model, processor = plain.load(root / "a")
    shaken(model, "mlp")  # of the vision tower too
    saved(root / "b", model, processor)
    shutil.copytree(root / "a", root / "a_again")
    tiny.vision_model(root / "other", "qwen2_5_vl", **tiny.WIDE, num_hidden_layers=2)
    tiny.text_model(root / "reader", "qwen2", **tiny.WIDE)
    return root


@pytest.fixture
def caption(captionqa, tmp_path, caplog):
    """Runs a sweep that only captions. Returns each checkpoint's captions, and the failures."""
    caplog.set_level("INFO")

    def sweep(folders, engine=ENGINE, **more):
        given = {"data": captionqa, "gen_kwargs": SHORT, "output_path": tmp_path / "sweep"}
        listed = [f"pretrained={folder},{engine}" for folder in folders]
        swept = tellback.run(
            "captionqa_caption", model="vllm-vlm", model_args=listed, **given | more
        )
        return [replies_of(run) for run in swept["runs"]], swept["failed"]

    return sweep


def captions_of(folder, data, adapter=None):
    return plain.captions(plain.load(folder, adapter=adapter), data, 6)


def test_a_sweep_starts_one_engine_for_each_architecture(events, models, captionqa, tmp_path):
    names = ["a", "other", "b", "a_again"]
    line = ["run", "captionqa", "--data", captionqa, "--output_path", tmp_path / "sweep", "--json"]
    line += ["--reader", "vllm", "--reader_args", f"pretrained={models / 'reader'},{ENGINE}"]
    line += ["--gen_kwargs", SHORT, "--option", "allow_unfinished=true", "--model", "vllm-vlm"]
    for name in names:
        line += ["--model_args", f"pretrained={models / name},{ENGINE}"]
    done = command(*line)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(STARTED) == 3
    expected = {name: captions_of(models / name, captionqa) for name in names}
    assert expected["a"] == expected["a_again"] != expected["b"]
    for name in names:
        written = json.loads((tmp_path / "sweep" / name / "captions.json").read_text())
        assert written == {key: text.strip() for key, text in expected[name].items()}
    assert [run["model"] for run in json.loads(done.stdout)["runs"]] == names
    loading = {
        name: entry_of(tmp_path / "sweep" / name, "captionqa_caption")["replies"]["load_seconds"]
        for name in names
    }
    assert 0 < loading["b"] < loading["a"]
    shutil.copytree(models / "b", tmp_path / "c")
    edit(shutil.copytree(models / "b", tmp_path / "d") / "generation_config.json", top_k=3)
    estimate = tellback.run(
        "captionqa_caption",
        model="vllm-vlm",
        model_args=[f"pretrained={tmp_path / name},{ENGINE}" for name in "cd"],
        **{"data": captionqa, "output_path": tmp_path / "sweep", "dry_run": True},
    )
    assert [stage["load_seconds"] for stage in estimate["stages"]] == [
        max(loading["a"], loading["other"]),
        max(loading["b"], loading["a_again"]),
    ]
    if events:
        first, second, _ = events("built")
        assert len(events("reloaded")) == 2
        # The next engine's process was there while the first engine was still at work.
        assert {first["pid"], second["pid"]} <= set(events("reloaded")[0]["siblings"])


@pytest.mark.skipif(not IS_INSTALLED, reason="it tests vLLM's own code for each family")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl"])
def test_a_reload_replaces_every_weight(events, caption, captionqa, tmp_path, caplog, family, tied):
    config, processor = tiny.vision_parts(family, **tiny.WIDE)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    for name in "ab":
        torch.manual_seed(ord(name))
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():  # norms and biases start alike
            weight.data += 0.05 * torch.randn_like(weight)
        saved(tmp_path / name, model, processor)
    (_, reloaded), _ = caption([tmp_path / "a", tmp_path / "b"], options=ALLOWED)
    assert caplog.text.count(STARTED) == 1
    given = {"data": captionqa, "gen_kwargs": SHORT, "output_path": tmp_path / "alone"}
    given |= {"model": "vllm-vlm", "model_args": f"pretrained={tmp_path / 'b'},{ENGINE}"}
    assert reloaded == replies_of(tellback.run("captionqa_caption", options=ALLOWED, **given))


def test_each_checkpoint_keeps_its_template_and_generation_defaults(
    events, models, caption, captionqa, tmp_path, caplog
):
    folders = [shutil.copytree(models / "a", tmp_path / n) for n in ("ends", "template", "penalty")]
    usual, (model, processor) = captions_of(models / "a", captionqa), plain.load(models / "a")
    third_token = plain.generate(
        model, processor, [plain.image(captionqa, "red")], plain.CAPTION_PROMPT, 3
    )[1][2]
    edit(folders[0] / "generation_config.json", eos_token_id=[2, third_token])
    (folders[1] / "chat_template.jinja").write_text("Listen. " + processor.chat_template)
    edit(folders[2] / "generation_config.json", repetition_penalty=0.2)
    folders += [models / "a", shutil.copytree(folders[0], tmp_path / "ends_again")]
    # The first checkpoint's end token is an ordinary one here, so it must not be suppressed.
    folders.append(shutil.copytree(models / "a", tmp_path / "at_least"))
    edit(folders[-1] / "generation_config.json", min_new_tokens=4)
    expected = [captions_of(folder, captionqa) for folder in folders]
    assert usual not in expected[:3]
    assert caption(folders) == (expected, {})
    assert caplog.text.count(STARTED) == 1


def test_adapters_and_whole_checkpoints_share_an_engine(
    events, models, caption, captionqa, tmp_path, caplog
):
    def adapter(name, base, **settings):
        return saved(tmp_path / name, with_lora(plain.load(models / base)[0], **settings))

    patterns = {"rank_pattern": {"v_proj": 20}, "alpha_pattern": {"layers.0.self_attn.q_proj": 32}}
    checkpoints = [
        ("a", None),
        ("a", adapter("small", "a")),
        ("a", adapter("patterned", "a", **patterns)),
        ("a_again", None),
        ("b", adapter("on_b", "b", use_rslora=True, **patterns)),
        ("b", None),
    ]
    folders = [lora or models / base for base, lora in checkpoints]
    if IS_INSTALLED:  # its LoRA kernels have no float32, so hf's replies would differ by rounding
        engine = ENGINE.replace("float32", "bfloat16")
        assert (shared := caption(folders, engine))[1] == {}
        starts = caplog.text.count(STARTED)
        given = {"model": "vllm-vlm", "data": captionqa, "gen_kwargs": SHORT}
        expected = [
            replies_of(
                tellback.run(
                    "captionqa_caption",
                    model_args=f"pretrained={folder},{engine}",
                    output_path=tmp_path / "alone" / folder.name,
                    **given,
                )
            )
            for folder in folders
        ]
    else:
        shared, starts = caption(folders), caplog.text.count(STARTED)
        expected = [captions_of(models / base, captionqa, lora) for base, lora in checkpoints]
    assert len({json.dumps(captions) for captions in expected}) == 5
    assert (shared, starts) == ((expected, {}), 1)


@with_the_stand_in
def test_an_adapter_that_vllm_skips_in_part_is_refused_and_the_engine_stays(
    events, models, caption, captionqa, tmp_path
):
    in_tower = with_lora(plain.load(models / "a")[0], target_modules=["q_proj", "qkv"])
    folders = [saved(tmp_path / "tower", in_tower), models / "b"]
    captions, failed = caption(folders, f"{ENGINE},enable_tower_connector_lora=True")
    assert "visual.blocks.0.attn.qkv" in failed["tower"]
    assert (captions, len(events("built"))) == ([captions_of(models / "b", captionqa)], 1)


@with_the_stand_in
@pytest.mark.parametrize("step", ["reload_weights", "enable_lora"])
def test_what_one_engine_cannot_do_gets_another(
    events, models, caption, captionqa, tmp_path, monkeypatch, step
):
    monkeypatch.setenv("VLLM_STAND_IN_FAILS", step)
    lora = saved(tmp_path / "lora", with_lora(plain.load(models / "b")[0]))
    captions, failed = caption([models / "a", models / "b", lora])
    assert captions[:2] == [captions_of(models / name, captionqa) for name in "ab"]
    if step == "enable_lora":
        assert list(failed) == ["lora"]
    else:
        assert captions[2] == captions_of(models / "b", captionqa, lora)
        assert len(events("built")) == 2


@with_the_stand_in
def test_a_weight_that_a_reload_would_keep_gets_a_new_engine(events, models, caption, tmp_path):
    """Quantised weights have names of their own, so the usual check cannot account for them."""
    first = shutil.copytree(models / "a", tmp_path / "first")
    scale = {"model.layers.0.self_attn.k_scale": torch.ones(())}
    save_file(load_file(models / "a" / WEIGHTS) | scale, first / WEIGHTS, {"format": "pt"})
    assert caption([models / "a", first, models / "b"])[1] == {}
    assert (len(events("built")), len(events("reloaded"))) == (2, 1)


@with_the_stand_in
def test_a_checkpoint_that_is_stopped_early_leaves_a_clean_engine(
    events, models, caption, tmp_path
):
    model, processor = plain.load(models / "a")
    model.lm_head.weight.data[:] = 0
    model.model.language_model.embed_tokens.weight.data[:, 0] = 1000
    model.lm_head.weight.data[500, 0] = 1  # so that it repeats one token, as after divergence
    model.model.visual.merger.mlp[-1].bias.data[0] = 1000
    photos = racing.write_set(tmp_path / "photos", 200)
    diverged = saved(tmp_path / "diverged", model, processor)
    given = {"data": photos, "gen_kwargs": "max_gen_toks=4"}
    (captions,), failed = caption([diverged, models / "b"], **given)
    assert (list(failed), len(events("built"))) == (["diverged"], 1)
    assert len(events("step")) < 2 * 200
    loaded = plain.load(models / "b")
    for name in list(captions)[::40]:
        image = plain.image(photos, name.partition("_")[2])
        assert captions[name] == plain.ask(*loaded, [image], plain.CAPTION_PROMPT, 4)[1]


@with_the_stand_in
def test_data_parallel_engines_all_switch(events, models, caption, captionqa, monkeypatch):
    monkeypatch.setattr(gpus, "list_visible", lambda: ["0", "1"])
    folders = [models / name for name in ("a", "b", "a_again")]
    captions, _ = caption(folders, f"{ENGINE},data_parallel_size=2")
    assert captions == [captions_of(folder, captionqa) for folder in folders]
    assert sorted(row["gpus"] for row in events("built")) == ["0", "1"]


def test_a_ray_worker_keeps_its_engine(events, models, captionqa, tmp_path, isolated):
    line = ["run", "captionqa_caption", "--data", captionqa, "--output_path", tmp_path / "sweep"]
    line += ["--gen_kwargs", SHORT, "--model", "vllm-vlm", "--workers", 1, "--json"]
    for name in "ab":
        line += ["--model_args", f"pretrained={models / name},{ENGINE}"]
    launch = [*isolated, sys.executable, "-m", "support.on_loopback"]
    swept = json.loads(subprocess.check_output([*launch, *map(str, line)], timeout=400))
    assert list(map(replies_of, swept["runs"])) == [
        captions_of(models / n, captionqa) for n in "ab"
    ]
    assert not events or len(events("built")) == 1


@with_the_stand_in
@pytest.mark.parametrize(
    ("share", "fails", "starts", "sleeps"),
    [
        ("", "", 2, True),
        (",gpu_memory_utilization=0.4", "", 2, False),
        ("", "sleep_mode", 4, False),
        ("", "wake_up", 4, True),
    ],
)
def test_a_race_keeps_its_engines_where_it_can(
    events, models, tmp_path, monkeypatch, share, fails, starts, sleeps
):
    monkeypatch.setattr(gpus, "list_visible", lambda: ["0"])
    monkeypatch.setenv("VLLM_STAND_IN_FAILS", fails)
    given = {"data": racing.write_set(tmp_path / "photos", 40), "race": True, "report": False}
    given |= {"gen_kwargs": "max_gen_toks=2", "reader_gen_kwargs": "max_gen_toks=2"}

    def race(model, reader, engine):
        tellback.run(
            "captionqa",
            model=model,
            model_args=[f"pretrained={models / name}{engine}" for name in "ab"],
            reader=reader,
            reader_args=f"pretrained={models / 'reader'}{engine}",
            output_path=tmp_path / reader,
            options=ALLOWED,
            **given,
        )
        files = sorted((tmp_path / reader).glob("*/replies/*.jsonl"))
        return [{r["id"]: r["text"] for line in read_lines(f) for r in line} for f in files]

    # The clock must not decide how many rounds a captioner answers at once.
    monkeypatch.setattr(
        "tellback.runner.race.estimate_seconds", lambda work, _: (1e6 * sum(work.values()),)
    )
    replies = race("vllm-vlm", "vllm", share)
    assert (len(events("built")), bool(events("slept"))) == (starts, sleeps)
    assert list(map(len, replies)) == [40] * 4
    assert replies == race("hf-multimodal", "hf", "")


@with_the_stand_in
def test_an_engine_has_only_what_its_stages_need(events, models, captionqa, tmp_path):
    clips = write_set(tmp_path, {"one": [(second, 500) for second in range(4)]})
    tellback.run(
        ["captionqa", "video"],
        data={"captionqa": captionqa, "video": clips},
        task=["captionqa", "video_caption"],
        model="vllm-vlm",
        model_args=f"pretrained={models / 'a'},max_images=4",
        reader="vllm",
        reader_args={"pretrained": str(models / "reader"), "compilation_config": {"mode": 3}},
        gen_kwargs=SHORT,
        options=ALLOWED,
    )
    captioner, reader = events("built")
    assert captioner["limit_mm_per_prompt"] == {"image": 4, "audio": 0}
    assert captioner["compilation_config"] == {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    assert reader["limit_mm_per_prompt"] == {"image": 0, "video": 0, "audio": 0}
    assert reader["compilation_config"] == {"mode": 3}
    assert not any(row["enable_lora"] or row["enable_sleep_mode"] for row in (captioner, reader))


def test_only_checkpoints_that_an_engine_cannot_tell_apart_share_it(events, models, tmp_path):
    def key(change=None, processor_args=None, **args):
        folder = shutil.copytree(models / "b", tmp_path / str(len(list(tmp_path.iterdir()))))
        if change:
            change(folder)
        args["pretrained"] = str(folder)
        return get_engine_key(ModelSpec("vllm-vlm", args, processor_args=processor_args or {}))

    def save_as_a_trainer_does(folder):
        model, processor = plain.load(folder)
        processor.tokenizer(["some", "more text"], padding=True, truncation=True, max_length=9)
        model.config.text_config.use_cache = False
        saved(folder, model.config, processor)

    def add_token(folder):
        processor = plain.load(folder)[1]
        processor.tokenizer.add_tokens(["<new>"])
        saved(folder, processor)

    def change_image_size(folder):
        processor = plain.load(folder)[1]
        processor.image_processor.size = {"shortest_edge": 3136, "longest_edge": 6272}
        saved(folder, processor)

    def change_rope(folder):
        config = plain.load(folder)[0].config
        config.text_config.rope_parameters["rope_theta"] = 200.0
        saved(folder, config)

    usual = get_engine_key(ModelSpec("vllm-vlm", {"pretrained": str(models / "a")}))
    trained = train(models / "a", tmp_path / "trained", lora=False) / "checkpoint-5"
    edit(trained / "config.json", pad_token_id=2, bos_token_id=None)  # given a tokenizer, it does
    args = {"pretrained": str(trained), "processor": str(models / "a")}
    assert get_engine_key(ModelSpec("vllm-vlm", args)) == usual
    assert {key(), key(save_as_a_trainer_does), key(enable_thinking=False)} == {usual}
    others = [key(add_token), key(change_image_size), key(change_rope), key(dtype="bfloat16")]
    others += [key(lambda folder: edit(folder / "config.json", dtype="bfloat16"))]
    others += [key(quantization="fp8"), key(max_model_len=99), key(None, {"max_pixels": 6272})]
    of_family = {"attn_temperature_tuning": True, "_from_model_config": False}
    others += [key(lambda folder: edit(folder / "generation_config.json", **of_family))]
    for dtype in ("int8", "fp8"):
        settings = {"quantization_config": {"quant_method": "quark", "weight": {"dtype": dtype}}}
        others.append(key(lambda folder, given=settings: edit(folder / "config.json", **given)))
    assert len({usual, *others}) == 1 + len(others)
    offloading = ModelSpec("vllm-vlm", {"pretrained": str(models / "a"), "kv_offloading_size": 4})
    assert get_engine_key(offloading) != key(kv_offloading_size=4)


@with_the_stand_in
def test_a_checkpoint_that_is_rewritten_meanwhile_costs_no_engine(
    events, models, captionqa, tmp_path, caplog
):
    doomed = shutil.copytree(models / "b", tmp_path / "doomed")

    class Trainer(logging.Handler):
        def emit(self, record):
            if STARTED in record.getMessage():
                shutil.copyfile(models / "a" / WEIGHTS, doomed / WEIGHTS)

    caplog.set_level("INFO")
    logging.getLogger("tellback").addHandler(trainer := Trainer())
    try:
        swept = tellback.run(
            "captionqa_caption",
            model="vllm-vlm",
            model_args=[f"pretrained={folder}" for folder in (models / "a", doomed, models / "b")],
            **{"data": captionqa, "gen_kwargs": SHORT, "output_path": tmp_path / "sweep"},
        )
    finally:
        logging.getLogger("tellback").removeHandler(trainer)
    assert "has changed" in swept["failed"]["doomed"]
    assert replies_of(swept["runs"][1]) == captions_of(models / "b", captionqa)
    assert caplog.text.count(STARTED) == 1


@with_the_stand_in
@pytest.mark.timeout(120)
def test_a_killed_process_is_noticed_although_its_fork_lives_on(
    events, models, caption, monkeypatch
):
    monkeypatch.setenv("VLLM_STAND_IN_FAILS", "killed")
    with pytest.raises(tellback.RunError, match="died"):
        caption([models / "a"])


def test_a_default_that_vllm_lacks_is_refused_by_name_before_any_engine_starts(
    events, models, captionqa, tmp_path
):
    edit(shutil.copytree(models / "b", tmp_path / "beams") / "generation_config.json", num_beams=2)
    listed = [f"pretrained={folder}" for folder in (models / "a", tmp_path / "beams")]
    given = {"model": "vllm-vlm", "model_args": listed, "data": captionqa, "dry_run": True}
    estimate = tellback.run("captionqa_caption", **given)
    assert "num_beams" in estimate["refused"]["beams"]
    assert estimate["to_send"] == 3
