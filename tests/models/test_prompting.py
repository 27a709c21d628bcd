"""One rule chooses the processor and the chat template, and the run says what it chose."""

import json
import re
import shutil

import pytest
import transformers

import tellback
from support import entry_of, plain, tiny
from support.checkpoints import edit, saved, with_lora

JINJA = "chat_template.jinja"
FOR_TEXT = "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.json"])
def test_a_template_is_found_wherever_it_was_saved(captioner, qwen, file):
    model = plain.load(qwen)
    captioner.run(qwen)
    usual = captioner.record["model"]["loaded_from"]
    if not (qwen / file).exists():
        (qwen / file).write_text("{}")
    edit(qwen / file, chat_template=(qwen / JINJA).read_text())
    (qwen / JINJA).unlink()
    assert captioner.gives_those_of(qwen, *model)
    assert captioner.record["model"]["loaded_from"] == usual | {"chat_template": str(qwen / file)}
    assert len(usual["chat_template_digest"]) == 32


@pytest.mark.parametrize("template", [None, FOR_TEXT, "{{ messages[0].content }}"])
def test_a_vision_model_without_a_usable_template_is_refused(captioner, qwen, template):
    (qwen / JINJA).unlink()
    if template:
        (qwen / JINJA).write_text(template)
    assert "--no_chat_template" in captioner.refusal(qwen)
    model, processor = plain.load(qwen)
    with pytest.raises(tellback.InputError, match="no chat template"):
        tellback.run(
            "captionqa_caption",
            data=captioner.data,
            model=model,
            model_args={"processor": processor},
        )
    captioner.run(qwen, chat_template=False)
    assert captioner.record["model"]["loaded_from"]["chat_template"] is None


@pytest.fixture
def grown(qwen):
    """A LoRA whose training added a token, and put it into the template."""
    model, processor = plain.load(qwen)
    processor.tokenizer.add_tokens(["<|look|>"], special_tokens=True)
    processor.chat_template += "<|look|>"
    processor.tokenizer.chat_template = processor.chat_template
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    return with_lora(model), processor


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kept", ["processor", "tokenizer", "processor above"])
def test_every_way_of_naming_an_adapter_takes_its_tokenizer(captioner, qwen, grown, tmp_path, kept):
    trained, processor = grown
    trained.save_pretrained(folder := tmp_path / "out/checkpoint-5", save_embedding_layers=True)
    place = saved(
        folder.parent if "above" in kept else folder,
        processor.tokenizer if kept == "tokenizer" else processor,
    )
    assert captioner.gives_those_of(folder, trained, processor)
    origins = captioner.record["model"]["loaded_from"]
    assert (origins["tokenizer"], origins["chat_template"]) == (str(place), str(place / JINJA))
    assert origins["processor"] == str(qwen if kept == "tokenizer" else place)
    assert captioner.gives_those_of(f"{qwen},peft={folder}", trained, processor)
    assert captioner.record["replies"]["sent"] == 0


def test_a_new_token_without_its_embedding_is_refused(captioner, grown, tmp_path):
    trained, processor = grown
    trained.save_pretrained(
        folder := saved(tmp_path / "lora", processor), save_embedding_layers=False
    )
    assert re.search(r"<\|look\|>.*no embedding", captioner.refusal(folder))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_new_embeddings_without_their_tokenizer_are_refused(captioner, grown, tmp_path):
    grown[0].save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    assert "training added" in captioner.refusal(tmp_path / "lora")


def test_a_link_to_a_step_finds_the_processor_above_that_step(captioner, qwen, tmp_path):
    model, processor = plain.load(qwen)
    processor.chat_template += " Go:"
    step = saved(saved(tmp_path / "out", processor) / "checkpoint-5", trained := with_lora(model))
    (tmp_path / "latest").symlink_to(step)
    assert captioner.gives_those_of(tmp_path / "latest", trained, processor)


def test_only_a_whole_processor_is_overridden_and_that_is_said(captioner, qwen, tmp_path):
    model, processor = plain.load(qwen)
    processor.image_processor = transformers.Qwen2VLImageProcessor(min_pixels=784, max_pixels=784)
    folder = saved(tmp_path / "full", model, processor)
    (note,) = (n for n in captioner.run(f"{folder},processor={qwen}")["notes"] if "WARNING" in n)
    assert "ran without its own image settings" in note
    (folder / JINJA).unlink()
    assert captioner.gives_those_of(f"{folder},processor={qwen}", model, processor)


def test_a_new_token_for_padding_needs_no_embedding(captioner, qwen, tmp_path):
    model, processor = plain.load(qwen)
    processor.tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    folder = saved(tmp_path / "lora", trained := with_lora(model), processor)
    assert captioner.gives_those_of(folder, trained, processor, stock=True)


def test_a_named_processor_gives_only_what_the_checkpoint_lacks(captioner, qwen, grown, tmp_path):
    merged, processor = grown[0].merge_and_unload(), grown[1]
    folder = saved(tmp_path / "full", merged, processor.tokenizer)
    assert "without its processor" in captioner.refusal(folder)
    assert "has no processor" in captioner.refusal(f"{qwen},processor={captioner.data}")
    assert captioner.gives_those_of(f"{folder},processor={qwen}", merged, processor)
    (folder / JINJA).write_text(FOR_TEXT)  # as LLaMA-Factory may leave it
    captioner.run(f"{folder},processor={qwen}")
    assert captioner.record["model"]["loaded_from"]["chat_template"] == str(qwen / JINJA)


@pytest.mark.parametrize("sees", [False, True])
def test_a_template_prints_the_same_date_on_every_day(captioner, qwen, tmp_path, sees):
    folder = qwen if sees else tiny.text_model(tmp_path / "reader", "llama")
    (folder / JINJA).write_text("{{ strftime_now('%d %B %Y') }}. " + (folder / JINJA).read_text())
    if sees:
        task = captioner.run(folder)["task"]
    else:
        task = tellback.run(
            "captionqa",
            **{"data": captioner.data, "captions": captioner.data / "captions.json"},
            **{"reader_args": f"pretrained={folder}", "output_path": captioner.folder},
            options={"allow_unfinished": True},
        )["task"]
    assert entry_of(captioner.folder, task)["prompt"]["text"].startswith("01 January 2025. ")


def test_mistrals_tokenizer_is_asked_for_in_the_format_that_has_a_template(
    captionqa, tmp_path, monkeypatch
):
    folder, load, asked = (
        tiny.text_model(tmp_path / "m", "mistral"),
        transformers.AutoTokenizer.from_pretrained,
        [],
    )
    monkeypatch.setattr(
        transformers.AutoTokenizer,
        "from_pretrained",
        lambda *a, **k: asked.append(k.get("mistral_format")) or load(*a, **k),
    )
    given = {"data": captionqa, "captions": captionqa / "captions.json", "limit": 1}
    tellback.run(
        "captionqa", reader_args=f"pretrained={folder}", options={"allow_unfinished": True}, **given
    )
    assert set(asked) == {False}


def test_the_report_shows_a_whole_prompt_as_each_model_got_it(qwen, captionqa, serve, tmp_path):
    (qwen / JINJA).write_text("<b>Look.</b>" + (qwen / JINJA).read_text())
    server = serve(lambda _: "A")
    given = {"data": captionqa, "gen_kwargs": "max_gen_toks=3", "output_path": tmp_path / "run"}
    given |= {"reader": "local-chat-completions", "reader_args": server.args}
    for folder in (qwen, shutil.copytree(qwen, tmp_path / "copy")):  # which sends nothing
        tellback.run("captionqa", model_args=f"pretrained={folder}", **given)
        page = (tmp_path / "run/report.html").read_text()
        image = "".join(tiny.QWEN_TOKENS[:3])
        whole = f"<b>Look.</b>user: {image}{plain.CAPTION_PROMPT}reply:"
        assert whole.replace("<", "&lt;").replace(">", "&gt;") in page
        assert str(folder / JINJA) in page
        messages = json.loads(entry_of(tmp_path / "run", "captionqa")["prompt"]["text"])
        assert [message["role"] for message in messages] == ["system", "user"]
        assert any(messages[1]["content"] in seen.text for seen in server.seen)
