"""An input that cannot be used is refused with its real name and a remedy that works."""

import pytest
import transformers
from PIL import Image

import tellback
from support import tiny
from support.checkpoints import edit
from support.models import ScriptedLM
from tellback import InputError

KEY = "sk-proj-0123456789abcdefghij"
PAGE = "\n<!DOCTYPE html>\n<html><head><title>Sign in, please</title></head></html>"
OWN_CODE = """import transformers
class OwnConfig(transformers.Idefics3Config):
    model_type = "own"
"""


def caption(captionqa, **model):
    return tellback.run("captionqa_caption", data=captionqa, **model or {"model": ScriptedLM()})


def save_two(path, kind, **settings):
    first, second = (Image.new("RGB", (16, 16), color) for color in ("red", "blue"))
    first.save(path, kind, save_all=True, append_images=[second], **settings)


@pytest.mark.parametrize("kind", ["TIFF", "WEBP", "GIF", "PNG"])
def test_an_image_with_several_pages_is_refused(captionqa, kind):
    save_two(captionqa / "red.png", kind)
    with pytest.raises(InputError, match=rf"red\.png.*{kind}.* 2 pages"):
        caption(captionqa)


@pytest.mark.parametrize(("kind", "settings"), [("MPO", {}), ("TIFF", {"tiffinfo": {254: 1}})])
def test_a_preview_is_no_page(captionqa, kind, settings):
    save_two(captionqa / "red.png", kind, **settings)
    caption(captionqa, model=(model := ScriptedLM()))
    assert model.seen[0].colors[0] == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize(
    ("content", "name"),
    [(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC"), (PAGE.encode(), "HTML")],
)
def test_an_image_in_another_format_is_named(captionqa, content, name):
    (captionqa / "red.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"red\.png: .*\b{name}"):
        caption(captionqa)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_page_saved_as_a_table_is_named(tmp_path, encoding):
    (table := tmp_path / "ratings.csv").write_text(PAGE, encoding)
    with pytest.raises(InputError, match=r"ratings\.csv: .*HTML"):
        tellback.score("ratings", table, data=table, options={"judge": "clip"})


@pytest.fixture
def vlm(tmp_path):
    return tiny.vision_model(tmp_path / "vlm", "idefics3")


def test_a_model_with_its_own_code_is_told_what_it_needs(captionqa, vlm, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    (vlm / "own.py").write_text(OWN_CODE)
    edit(vlm / "config.json", model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    with pytest.raises(InputError, match=r"trust_remote_code=True.*--model_args"):
        caption(captionqa, model_args=f"pretrained={vlm}")
    with pytest.raises(InputError, match=r"--model vllm-vlm.*--model local-chat-completions"):
        caption(captionqa, model_args=f"pretrained={vlm},trust_remote_code=True")


def test_a_vision_model_as_the_reader_is_sent_to_its_back_end(captionqa, vlm):
    given = {"data": captionqa, "captions": captionqa / "captions.json"}
    given |= {"reader_args": f"pretrained={vlm}", "reader_gen_kwargs": "max_gen_toks=1"}
    with pytest.raises(InputError, match="add --reader hf-multimodal"):
        tellback.run("captionqa", **given)
    options = {"allow_unfinished": True}
    assert tellback.run("captionqa", reader="hf-multimodal", options=options, **given)["n"] == 6


@pytest.mark.parametrize(
    ("method", "key"),
    [("awq", "modules_to_not_convert"), ("bitsandbytes", "llm_int8_skip_modules")],
)
def test_a_skip_list_with_old_layer_names_is_named(captionqa, tmp_path, monkeypatch, method, key):
    # The methods' own packages are not installed.
    monkeypatch.setattr(
        "tellback.models.checkpoint.quantization.check_for_transformers", lambda *_: None
    )
    folder = tiny.vision_model(tmp_path / "model", "qwen2_5_vl")
    edit(folder / "config.json", quantization_config={"quant_method": method, key: ["visual"]})
    with pytest.raises(InputError, match=rf"model\.visual\.\S+ for visual\..*{key}"):
        caption(captionqa, model_args=f"pretrained={folder}")
    edit(
        folder / "config.json", quantization_config={"quant_method": method, key: ["model.visual"]}
    )
    assert caption(captionqa, model_args=f"pretrained={folder}", dry_run=True)["stages"]


@pytest.mark.parametrize(
    "line",
    [
        f"seed: {KEY}",
        f"reader: {{model: m, api_key: {KEY}}}",
        f"model: model=m,base_url=http://127.0.0.1/v1,api_key={KEY}",
        f"device: {KEY}",
        f"data: {KEY}",
        f"option: {{split: {KEY}}}",
        f"api_key={KEY}: true",
        f"models: [{{model: {KEY}, model_args: model=m}}]",
        f"gen_kwargs: {{temperature: {KEY}}}",
    ],
)
def test_a_key_under_the_wrong_field_is_not_echoed(encqa, tmp_path, line):
    settings = {"benchmarks": "encqa", "data": encqa, "model_args": "pretrained=none"}
    if line.startswith("models"):
        del settings["model_args"]
    lines = [f"{name}: {value}" for name, value in settings.items() if not line.startswith(name)]
    (config := tmp_path / "config.yaml").write_text("\n".join([*lines, line]))
    with pytest.raises(InputError, match=r"must be|hold a key|<hidden>") as raised:
        tellback.run(config=config)
    assert KEY[8:] not in str(raised.value)
