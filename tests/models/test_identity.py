"""A model is known by the content of the files that load."""

import hashlib
import os
import shutil
import time
from functools import wraps

import pytest
import torch
from lm_eval.models.huggingface import HFLM

import tellback
from support import plain, read_lines, tiny, write_lines
from support.checkpoints import WEIGHTS, edit, rewrite, saved, with_lora
from tellback.models.spec import ModelSpec
from tellback.utils.files import digest


def change_the_last_byte(file):
    """Neither the file's size nor its time of writing shows it."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_touched_or_copied_checkpoint_is_the_same_model(captioner, qwen, tmp_path):
    captioner.run(qwen)
    for file in qwen.iterdir():
        file.touch()
    (qwen / "README.md").write_text("Trained on kites.")
    (qwen / "trainer_state.json").write_text('{"global_step": 5}')
    torch.save({"state": {}}, qwen / "optimizer.pt")
    for folder in (qwen, shutil.copytree(qwen, tmp_path / "copy")):
        captioner.run(folder)
        assert captioner.record["replies"]["sent"] == 0
    assert len(captioner.loads) == 1


def test_a_step_is_the_same_model_away_from_its_training_folder(captioner, qwen, tmp_path):
    step = shutil.copytree(qwen, qwen / "checkpoint-5")
    for folder in (step, shutil.copytree(step, tmp_path / "copy")):
        captioner.run(folder)
    assert len(captioner.loads) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: change_the_last_byte(folder / WEIGHTS),
        lambda folder: edit(folder / "generation_config.json", eos_token_id=[2, 7]),
        lambda folder: edit(folder / "config.json", tie_word_embeddings=True),
        lambda folder: edit(folder / "tokenizer_config.json", eos_token="<pad>"),
        lambda folder: edit(folder / "processor_config.json", changed=True),
        lambda folder: (folder / "chat_template.jinja").write_text("other"),
        lambda folder: saved(folder / "lora_adapter", with_lora(plain.load(folder)[0])),
    ],
)
def test_any_change_to_what_loads_makes_another_model(qwen, change):
    def identity():
        return ModelSpec("hf-multimodal", {"pretrained": str(qwen)}).identity

    time.sleep(0.05)  # so that its digests are remembered
    before = identity()
    change(qwen)
    assert identity() != before


def test_the_weights_are_hashed_once(qwen, monkeypatch):
    read, hashed = hashlib.file_digest, []
    monkeypatch.setattr(
        hashlib, "file_digest", lambda f, how: hashed.append(f.name) or read(f, how)
    )
    time.sleep(0.05)
    assert len({ModelSpec("hf", {"pretrained": str(qwen)}).identity for _ in range(3)}) == 1
    assert hashed.count(str(qwen / WEIGHTS)) == 1


def test_a_moved_sweep_goes_on_in_its_folders(captioner, qwen, tmp_path):
    for step in (1, 2):
        change_the_last_byte(qwen / WEIGHTS)
        shutil.copytree(qwen, tmp_path / f"out/checkpoint-{step}")
    captioner.run(tmp_path / "out/checkpoint-*")
    captioner.run((tmp_path / "out").rename(tmp_path / "moved") / "checkpoint-*")
    assert len(captioner.loads) == 2
    assert sorted(p.parent.name for p in captioner.folder.glob("*/run.json")) == [
        "checkpoint-1",
        "checkpoint-2",
    ]


def test_a_copied_reader_is_the_same_reader(captionqa, tmp_path):
    reader = tiny.text_model(tmp_path / "reader", "llama")
    given = {"data": captionqa, "captions": captionqa / "captions.json", "report": False}
    given["options"] = {"allow_unfinished": True}

    def run(name):
        folder = shutil.copytree(reader, tmp_path / name / "reader")
        tellback.run(
            "captionqa",
            reader_args=f"pretrained={folder}",
            output_path=folder.parent / "run",
            **given,
        )
        return folder.parent / "run"

    first = run("a")
    assert tellback.compare(first, run("b"))["pairs"][0]["diff"] == 0
    change_the_last_byte(reader / WEIGHTS)
    with pytest.raises(tellback.InputError, match="differ in readers"):
        tellback.compare(first, run("c"))


@pytest.mark.parametrize("during", ["checkpoint-1", "checkpoint-2"])
def test_a_checkpoint_that_is_rewritten_meanwhile_is_not_filed_as_the_old(
    captioner, qwen, tmp_path, monkeypatch, during
):
    for step in (1, 2):
        change_the_last_byte(qwen / WEIGHTS)
        last = shutil.copytree(qwen, tmp_path / f"out/checkpoint-{step}")
    construct = HFLM.__init__

    @wraps(construct)
    def load_while_the_trainer_writes(self, pretrained, **arguments):
        if pretrained.endswith(during):
            rewrite(last / WEIGHTS, lambda old: {name: -tensor for name, tensor in old.items()})
        construct(self, pretrained, **arguments)

    monkeypatch.setattr(HFLM, "__init__", load_while_the_trainer_writes)
    failed = captioner.run(tmp_path / "out/checkpoint-*")["failed"]
    assert list(failed) == ["checkpoint-2"]
    assert "changed" in failed["checkpoint-2"]
    assert read_lines(captioner.folder / "checkpoint-2/replies/captionqa_caption.jsonl") == []


def as_released(captioner, args, **folders):
    """Files the stored captions under the keys of release 1973bf8, and returns how many of them
    a new run asks for again."""

    def revision(folder):
        files = sorted(file for file in folder.iterdir() if file.is_file())
        return digest(
            [
                [f.name, f.stat().st_size, f.stat().st_mtime_ns, f.read_bytes()[:65536].hex()]
                for f in files
            ]
        )

    typed = ",".join([args["pretrained"], *(f"{k}={v}" for k, v in list(args.items())[1:])])
    captioner.run(typed, limit=1)
    revisions = {name: revision(folder) for name, folder in folders.items()}
    identity = digest(["hf-multimodal", args, revisions, {}, True, False])
    asked = {"until": [], "do_sample": False, "temperature": 0.0, "max_gen_toks": 6}
    file = captioner.folder / "replies/captionqa_caption.jsonl"
    ((row,),) = read_lines(file)
    prompt = {"text": plain.CAPTION_PROMPT, "system": "", "images": 1}
    image = hashlib.sha256((captioner.data / "red.png").read_bytes()).hexdigest()
    write_lines(
        file, [[row | {"key": digest([digest([identity, asked, None]), "nat_1", prompt, [image]])}]]
    )
    captioner.run(typed, limit=1)
    sent = captioner.record["replies"]["sent"]
    shutil.rmtree(captioner.folder)
    return sent


def test_the_releases_replies_stand_only_where_it_loaded_the_same(captioner, qwen, tmp_path):
    model, processor = plain.load(qwen)
    lora = saved(tmp_path / "lora", with_lora(model), processor.tokenizer)
    (lora / "chat_template.jinja").unlink()
    apart = {"pretrained": str(qwen), "peft": str(lora)}
    assert as_released(captioner, {"pretrained": str(qwen)}, pretrained=qwen) == 0
    assert as_released(captioner, {"pretrained": str(lora)}, pretrained=lora, base=qwen) == 0
    assert as_released(captioner, apart, pretrained=qwen, peft=lora) == 0
    (lora / "chat_template.jinja").write_text(processor.chat_template + " Go:")
    assert as_released(captioner, apart, pretrained=qwen, peft=lora) == 1
    shutil.copytree(lora, qwen / "lora_adapter", ignore=shutil.ignore_patterns("*token*", "chat*"))
    edit(qwen / "lora_adapter/adapter_config.json", base_model_name_or_path=None)
    assert as_released(captioner, {"pretrained": str(qwen)}, pretrained=qwen) == 1
