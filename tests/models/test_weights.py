"""Every weight is accounted for. The right captions are those of the model in memory."""

import json
import re
import shutil
from importlib.util import find_spec

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import tellback
from support import entry_of, plain, replies_of, tiny
from support.checkpoints import (
    ADAPTER_WEIGHTS,
    WEIGHTS,
    drop,
    edit,
    rename,
    rewrite,
    saved,
    shaken,
    with_lora,
)
from tellback.models.packed import support

CONFIG = "adapter_config.json"


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)


@pytest.mark.parametrize(
    "part", ["lm_head", "merger.mlp.0.bias", "layers.2.mlp.up", "blocks.1.attn"]
)
def test_a_missing_weight_is_named(captioner, qwen, part):
    drop(qwen / WEIGHTS, part)
    assert re.search(rf"lacks \d .*{part}", captioner.refusal(qwen))


def test_a_weight_that_nothing_reads_may_be_missing(captioner, tmp_path):
    folder = tiny.vision_model(tmp_path / "model", "llava_onevision")
    whole = plain.load(folder)
    expected = plain.captions(whole, captioner.data, 6)
    drop(folder / WEIGHTS, "post_layernorm")  # the features are taken before it
    assert replies_of(captioner.run(folder)) == expected
    drop(folder / WEIGHTS, "image_newline")
    assert "image_newline" in captioner.refusal(folder)


def test_a_tied_head_is_not_missing_and_an_untied_one_is_kept(captioner, qwen):
    untied = plain.load(qwen)
    expected = plain.captions(untied, captioner.data, 6)
    edit(qwen / "config.json", tie_word_embeddings=True)
    assert replies_of(captioner.run(qwen)) == expected
    drop(qwen / WEIGHTS, "lm_head")
    assert captioner.gives_those_of(qwen, *plain.load(qwen))
    assert replies_of(captioner.run(qwen)) != expected


@pytest.mark.parametrize(
    ("added", "said"),
    [
        ({"model.layers.3.mlp.up_proj.weight": (48, 32)}, "place .*layers.3"),
        ({"model.layers.0.mlp.up_proj.lora_A.weight": (4, 32)}, "place .*lora_A"),
        ({"model.norm.weight": (0,)}, r"shape \[0\].*zero_to_fp32"),
        ({"model.norm.weight": (16,)}, r"\[16\].*\[32\]"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(captioner, qwen, added, said):
    rewrite(qwen / WEIGHTS, lambda old: old | {name: torch.ones(s) for name, s in added.items()})
    assert re.search(said, captioner.refusal(qwen))


def test_a_value_head_and_what_the_user_names_are_left_out(captioner, qwen):
    model = plain.load(shutil.copytree(qwen, qwen.with_name("copy")))
    extra = {"v_head.summary.weight": torch.ones(1, 32), "probe.weight": torch.ones(2, 32)}
    rewrite(qwen / WEIGHTS, lambda old: old | extra)
    written(qwen / "ema/shadow.pt", {"w": torch.ones(2)})
    assert "ignore_weights=ema/shadow.pt" in captioner.refusal(qwen)
    assert "(probe.weight)" in captioner.refusal(f"{qwen},ignore_weights=ema")
    assert captioner.gives_those_of(f"{qwen},ignore_weights=ema|probe.*", *model)


@pytest.mark.parametrize(
    "name",
    [
        "mm_projector.bin",
        "pytorch_model.bin",
        "model-00001-of-00002.safetensors",
        "extra/trained.safetensors",
        "vision_tower/model.safetensors",
        "optimized_merger.pt",
    ],
)
def test_other_weights_in_the_folder_are_refused_by_name(captioner, qwen, name):
    written(qwen / name, shaken(plain.load(qwen)[0], "merger"))
    (qwen / "vision_tower").mkdir(exist_ok=True)
    (qwen / "vision_tower/config.json").write_text('{"model_type": "siglip"}')
    said = captioner.refusal(qwen)
    assert f"{name} holds weights" in said or f"{name} would not" in said


def test_the_newer_of_two_saves_is_scored_once_the_older_is_left_out(captioner, qwen):
    model, processor = plain.load(shutil.copytree(qwen, qwen.with_name("copy")))
    shaken(model, "mlp")
    model.save_pretrained(qwen, max_shard_size="300KB")
    assert "model.safetensors would" in captioner.refusal(qwen)
    assert captioner.gives_those_of(f"{qwen},ignore_weights=model.safetensors", model, processor)


def test_a_step_that_lacks_what_was_trained_beside_it_is_refused(captioner, qwen, tmp_path):
    step = saved(tmp_path / "out/checkpoint-1", trained := with_lora(plain.load(qwen)[0]))
    written(saved(step.parent, trained) / "non_lora_trainables.bin", shaken(trained, "merger"))
    assert "non_lora_trainables.bin shows" in captioner.refusal(step)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learnt_prompt_is_applied(captionqa, tmp_path, kind):
    base = tiny.text_model(tmp_path / "base", "llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    trained = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    shaken(trained, "prompt_encoder")
    given = {"data": captionqa, "captions": captionqa / "captions.json", "batch_size": 1}
    given |= {"options": {"allow_unfinished": True}, "reader_gen_kwargs": "max_gen_toks=5"}

    def replies(name, **reader):
        return replies_of(tellback.run("captionqa", output_path=tmp_path / name, **reader, **given))

    expected = replies("a", reader=trained, reader_args=f"tokenizer={base}")
    assert replies("b", reader_args=f"pretrained={saved(tmp_path / 'p', trained)}") == expected
    assert replies("c", reader_args=f"pretrained={base}") != expected


def test_what_a_trainer_leaves_beside_the_weights_is_no_obstacle(captioner, qwen):
    model, processor = plain.load(qwen)
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    sum(weight.sum() for weight in model.parameters()).backward()
    optimizer.step()
    other = {"w": torch.ones(2)}
    for name, content in {
        "optimizer.pt": other,
        "adam.pt": optimizer.state_dict(),
        "loader_state.pt": {"position": 5, "seed": torch.tensor([1, 2])},
        "args.bin": ValueError("an object that only pickle can read"),
        "global_step5/mp_rank_00_model_states.pt": other,
        "pytorch_model_fsdp_0/__0_0.distcp": other,
        "value_head.safetensors": other,
        "original/consolidated.00.pth": other,
        "pytorch_model.bin": {name: w.bfloat16() for name, w in model.state_dict().items()},
    }.items():
        written(qwen / name, content)
    (qwen / CONFIG).write_text('{"base_model_name_or_path": "left/over"}')
    shaken(merged := plain.load(saved(qwen.with_name("copy"), model, processor))[0], "mlp")
    saved(qwen / "merged", merged)
    saved(qwen / "checkpoint-5", with_lora(merged))
    assert captioner.gives_those_of(qwen, model, processor)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("model_world_size_2_rank_0.pt", "verl.model_merger"),
        ("global_step5/mp_rank_00_model_states.pt", "zero_to_fp32"),
        ("pytorch_model_fsdp_0/__0_0.distcp", "accelerate merge-weights"),
        ("mm_projector.bin", "only mm_projector.bin"),
    ],
)
def test_a_folder_without_a_whole_model_says_what_to_do(captioner, qwen, name, remedy):
    (qwen / WEIGHTS).unlink()
    written(qwen / name, {"w": torch.ones(2)})
    assert remedy in captioner.refusal(qwen)


def test_a_lost_or_cut_off_shard_is_named(captioner, qwen, tmp_path):
    model, processor = plain.load(qwen)
    model.save_pretrained(folder := saved(tmp_path / "shards", processor), max_shard_size="300KB")
    assert captioner.gives_those_of(folder, model, processor)
    shard = max(folder.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in captioner.refusal(folder)
    shard.unlink()
    assert shard.name in captioner.refusal(folder)


@pytest.mark.parametrize("below", ["lora_adapter", "final/default", "."])
def test_an_adapter_with_its_base_weights_is_applied_once(captioner, qwen, tmp_path, below):
    model, processor = plain.load(qwen)
    folder, trained = saved(tmp_path / "step", model, processor), with_lora(model)
    saved(folder / below, trained)
    assert captioner.gives_those_of(folder, trained, processor)
    assert captioner.record["model"]["loaded_from"]["adapter"] == [
        str(folder / below / ADAPTER_WEIGHTS)
    ]
    merged = trained.merge_and_unload()
    shutil.copy(saved(tmp_path / "merged", merged) / WEIGHTS, folder)
    remedy = re.search(r"add (ignore_weights=.*)\.$", captioner.refusal(folder))[1]
    assert captioner.gives_those_of(f"{folder},{remedy}", merged, processor)


def test_an_adapter_that_names_its_own_folder_may_have_been_merged_into_it(captioner, qwen):
    model, processor = plain.load(qwen)
    saved(qwen / "adapter", trained := with_lora(model))
    assert f"add peft={qwen}/adapter" in captioner.refusal(qwen)
    assert captioner.gives_those_of(f"{qwen},peft={qwen}/adapter", trained, processor)


def test_verls_merger_needs_its_alpha_put_back(captioner, qwen):
    model, processor = plain.load(qwen)
    trained = with_lora(model, target_modules="all-linear", exclude_modules=".*visual.*")
    config = saved(qwen / "lora_adapter", trained) / CONFIG
    # It guesses the targets from the last parts of the names, which the vision tower shares.
    guessed = sorted({name.split(".")[-3] for name in load_file(config.with_name(ADAPTER_WEIGHTS))})
    config.write_text(json.dumps({"peft_type": "LORA", "r": 4, "target_modules": guessed}))
    edit(config, lora_alpha=0)
    assert "lora_alpha of 0" in captioner.refusal(qwen)
    edit(config, lora_alpha=8)
    assert captioner.gives_those_of(qwen, trained, processor)
    shutil.copytree(qwen / "lora_adapter", qwen / "second")
    assert "lora_adapter, second" in captioner.refusal(qwen)
    assert captioner.gives_those_of(f"{qwen},peft={qwen}/second", trained, processor)


@pytest.mark.parametrize(
    "name", ["non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors"]
)
def test_what_was_trained_beside_an_adapter_is_loaded(captioner, qwen, tmp_path, name):
    model, processor = plain.load(qwen)
    folder = saved(tmp_path / "lora", trained := with_lora(model), model.config)
    without = plain.captions((trained, processor), captioner.data, 6)
    written(folder / name, shaken(trained, "merger"))
    assert captioner.gives_those_of(folder, trained, processor)
    assert replies_of(captioner.run(folder)) != without
    written(folder / name, {"model.mm_projector.0.weight": torch.ones(2, 2)})
    assert "model.mm_projector.0.weight" in captioner.refusal(folder)
    (folder / name).rename(folder / f"my_{name}")
    assert f"my_{name} holds weights" in captioner.refusal(folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["merger"], "target_modules": ["q_proj", "mlp.0"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": list(range(10, 900))},
        {"use_dora": True, "bias": "all", "rank_pattern": {"v_proj": 2}},
        {"init_lora_weights": "pissa"},
    ],
    ids=lambda settings: str(settings)[:80],
)
def test_every_kind_of_lora_gives_what_was_trained(captioner, qwen, tmp_path, is_tied, settings):
    if is_tied:
        edit(qwen / "config.json", tie_word_embeddings=True)
        drop(qwen / WEIGHTS, "lm_head")
    model, processor = plain.load(qwen)
    trained = with_lora(model, **settings)
    torch.manual_seed(3)
    for weight in (weight for weight in trained.parameters() if weight.requires_grad):
        weight.data.add_(0.3 * torch.randn_like(weight))
    assert captioner.gives_those_of(saved(tmp_path / "lora", trained), trained, processor)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "llava_onevision"])
def test_an_adapter_with_the_names_of_transformers_4(captioner, tmp_path, family):
    model, processor = plain.load(tiny.vision_model(tmp_path / "base", family))
    new, old = "model.language_model.", "model." if "qwen" in family else "language_model.model."
    pattern, first = r"layers\.\d\.(mlp\.up|self_attn\.q)_proj", "layers.0.mlp.up_proj"
    trained = with_lora(
        model,
        target_modules=new + pattern,
        rank_pattern={new + first: 2},
        alpha_pattern={new + first: 30},
    )
    folder = saved(tmp_path / "lora", trained)
    rename(folder / ADAPTER_WEIGHTS, new, old)
    patterns = {"rank_pattern": {old + first: 2}, "alpha_pattern": {old + first: 30}}
    edit(folder / CONFIG, target_modules=old + pattern, **patterns)
    assert captioner.gives_those_of(folder, trained, processor)


@pytest.mark.parametrize(
    ("old", "new"), [(".weight", ".default.weight"), (".layers.", "._orig_mod.layers.")]
)
def test_a_wrappers_part_of_a_name_does_not_matter(captioner, qwen, tmp_path, old, new):
    model, processor = plain.load(qwen)
    folder = saved(tmp_path / "lora", trained := with_lora(model))
    rename(folder / ADAPTER_WEIGHTS, old, new)
    assert captioner.gives_those_of(folder, trained, processor)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda file: drop(file, "layers.1."), "no weights.*layers.1."),
        (lambda file: drop(file, "v_proj"), "no weights.*v_proj"),
        (lambda file: drop(file, "2.self_attn.q_proj.lora_B"), "no weights.*lora_B"),
        (lambda file: drop(file, "lm_head"), "no weights.*lm_head"),
        (lambda file: drop(file, "lora_"), "no weights.*lora_A"),
        (lambda file: rename(file, "layers.2", "layers.7"), "does not fit"),
        (lambda file: edit(file.with_name(CONFIG), r=8), "size mismatch"),
        (lambda file: edit(file.with_name(CONFIG), alpha_pattern={"q_proj": 0}), "alpha of 0"),
        (lambda file: edit(file.with_name(CONFIG), init_lora_weights="pissa_niter_4"), "PiSSA"),
        (lambda file: edit(file.with_name(CONFIG), base_model_name_or_path="/gone"), "peft="),
        (lambda file: file.unlink(), "no file"),
    ],
)
def test_a_damaged_adapter_is_refused(captioner, qwen, tmp_path, damage, said):
    folder = saved(tmp_path / "lora", with_lora(plain.load(qwen)[0], modules_to_save=["lm_head"]))
    damage(folder / ADAPTER_WEIGHTS)
    assert re.search(said, captioner.refusal(folder))


def test_checkpoints_from_the_hub_are_held_to_the_same(captioner, qwen, tmp_path, monkeypatch):
    """The hub's cache stands in for the hub, as it does on a machine without a network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def published(name, folder):
        root, commit = tmp_path / f"hub/models--lab--{name}", name[0] * 40
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text(commit)
        return shutil.copytree(folder, root / "snapshots" / commit)

    model, processor = plain.load(qwen)
    base, trained = published("base", qwen), with_lora(model)
    adapter = published("adapter", saved(tmp_path / "lora", trained))
    edit(adapter / CONFIG, base_model_name_or_path="lab/base")
    written(adapter / "non_lora_trainables.bin", shaken(trained, "merger"))
    args = f"lab/adapter,cache_dir={tmp_path}/hub"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert captioner.gives_those_of(args, trained, processor)
    assert captioner.record["model"]["revisions"] == {"pretrained": "b" * 40, "peft": "a" * 40}
    drop(base / WEIGHTS, "lm_head")
    assert re.search(r"lab/base lacks 1 .*lm_head\.weight", captioner.refusal(args))


def test_an_adapter_that_is_still_zero_is_footnoted_as_its_base(qwen, captionqa, serve, tmp_path):
    for step in (0, 1, 2):
        trained = with_lora(plain.load(qwen)[0], init_lora_weights=True, modules_to_save=["merger"])
        if step:
            shaken(trained, ["lora_B", "modules_to_save"][step - 1])
        saved(tmp_path / f"out/checkpoint-{step}", trained)
    table = tellback.run(
        "captionqa",
        model_args=f"pretrained={tmp_path}/out/checkpoint-*",
        reader="local-chat-completions",
        reader_args=serve(lambda _: "A").args,
        **{"data": captionqa, "gen_kwargs": "max_gen_toks=3", "output_path": tmp_path / "run"},
    )
    has_note = [any(n["kind"] == "base_model" for n in run["typed_notes"]) for run in table["runs"]]
    assert has_note == [True, False, False]
    footnote = "The model's adapter is still zero, so this is its base model."
    assert footnote in tellback.table(tmp_path / "run")["footnotes"].values()


def test_a_sweep_refuses_a_checkpoint_before_any_loads(captioner, qwen, tmp_path, caplog):
    for step in (1, 2):
        shutil.copytree(qwen, tmp_path / f"out/checkpoint-{step}")
    drop(tmp_path / "out/checkpoint-2" / WEIGHTS, "lm_head")
    caplog.set_level("INFO", "tellback")
    swept = captioner.run(tmp_path / "out/checkpoint-*")
    assert "lm_head" in swept["failed"]["checkpoint-2"]
    assert caplog.text.index("checkpoint-2 failed") < caplog.text.index("Loading")


@pytest.mark.parametrize("settings", [{}, {"stock": True}, {"gen_kwargs": "temperature=0.7"}])
@pytest.mark.parametrize("part", ["layers.2.mlp.down", "merger.mlp.2"])
def test_logits_that_are_not_finite_stop_the_run(captioner, qwen, settings, part):
    rewrite(
        qwen / WEIGHTS, lambda old: {n: t * torch.nan if part in n else t for n, t in old.items()}
    )
    for _ in range(2):  # nothing was stored
        with pytest.raises(tellback.RunError, match=r"finite.* (nat|emb)_\d.*diverged"):
            captioner.run(qwen, **settings)


@pytest.mark.parametrize("is_stock", [False, True])
def test_an_overflow_on_one_caption_names_it_and_the_type(captionqa, tmp_path, is_stock):
    model, tokenizer = tiny.text_network("llama")
    model.get_input_embeddings().weight.data[tokenizer.encode("~")] = 1e6  # beyond float16
    texts = {"nat_1": "A kite.", "nat_2": "A ~ sign.", "emb_1": "The sea."}
    given = {"data": captionqa, "captions": texts, "options": {"allow_unfinished": True}}
    args = f"pretrained={saved(tmp_path / 'reader', model, tokenizer)}"
    assert tellback.run("captionqa", reader_args=args, stock=is_stock, **given)["n"] == 6
    with pytest.raises(tellback.RunError, match=r"finite.* nat_2/.*dtype=bfloat16"):
        tellback.run("captionqa", reader_args=f"{args},dtype=float16", stock=is_stock, **given)


def test_an_image_that_the_processor_rejects_is_named(captioner, qwen):
    Image.new("RGB", (2400, 100)).save(captioner.data / "green.png")
    assert len(replies_of(captioner.run(qwen))) == 3
    Image.new("RGB", (2400, 10)).save(captioner.data / "green.png")
    assert re.search(r"green.png \(2400×10\).*aspect ratio", captioner.refusal(qwen))


def test_what_this_machine_lacks_is_refused_by_name(captioner, qwen):
    if not find_spec("bitsandbytes"):
        assert "package bitsandbytes" in captioner.refusal(f"{qwen},load_in_4bit=True")
    if not torch.mps.device_count():
        assert "no device mps" in captioner.refusal(qwen, device="mps")
    assert captioner.gives_those_of(f"{qwen},load_in_4bit=False", *plain.load(qwen))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", [*support.TEXT_FAMILIES, *support.VISION_FAMILIES])
def test_a_sound_checkpoint_is_packed_without_a_note(captioner, captionqa, tmp_path, family):
    sees = family in support.VISION_FAMILIES
    base = (tiny.vision_model if sees else tiny.text_model)(tmp_path / "base", family)
    model = plain.load(base)[0] if sees else tiny.text_network(family)[0]
    model.name_or_path = str(base)
    has_mamba = family in ("mamba2", "falcon_h1", "granitemoehybrid")  # PEFT spares their out_proj
    targets = ["in_proj"] if has_mamba else "all-linear"
    lora = saved(tmp_path / "lora", with_lora(model, target_modules=targets))
    given = {"data": captionqa, "captions": captionqa / "captions.json", "limit": 1}
    given |= {"options": {"allow_unfinished": True}, "output_path": captioner.folder}
    given["reader_gen_kwargs"] = "max_gen_toks=6"  # or a random reader gets ever more room
    for folder in (base, lora):
        if sees:
            result = captioner.run(folder, limit=1)
        else:
            result = tellback.run(
                "captionqa", reader_args=f"pretrained={folder}", report=False, **given
            )
        assert entry_of(captioner.folder, result["task"])["replies"]["paths"] == ["packed"]
        assert not {"fell_back", "base_model"} & {note["kind"] for note in result["typed_notes"]}


def test_kernels_are_downloaded_only_if_the_user_asks(captioner, qwen, monkeypatch):
    """On a GPU, transformers would fetch them from the hub."""
    asked = []
    monkeypatch.setattr(
        transformers.PreTrainedModel,
        "set_use_kernels",
        lambda model, use_kernels, *_, **__: asked.append(use_kernels),
        raising=False,
    )
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    captioner.run(qwen)
    assert set(asked) == {False}
    captioner.run(f"{qwen},use_kernels=True")
    assert asked[-1] is True
    record = captioner.record
    assert (record["model"]["args"]["use_kernels"], record["replies"]["sent"]) == (True, 3)


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "optimum"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors"}, "compressed_tensors"),
    ],
)
def test_a_readers_quantisation_package_is_missed_before_any_caption(
    captioner, qwen, captionqa, tmp_path, settings, package
):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    reader = tiny.text_model(tmp_path / "reader", "qwen2")
    edit(reader / "config.json", quantization_config=settings)
    given = {"model_args": f"pretrained={qwen}", "reader_args": f"pretrained={reader}"}
    with pytest.raises(tellback.InputError, match=package.replace("_", ".")):
        tellback.run("captionqa", data=captionqa, **given)
    assert captioner.loads == []
