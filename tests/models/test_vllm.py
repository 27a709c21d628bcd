"""vLLM against `hf`. The engine is the real one wherever it can run, and else a strict stand-in."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from lm_eval.api.registry import get_model
from safetensors.torch import load_file, save_file

import tellback
from support import command, entry_of, plain, racing, replies_of, tiny
from support.checkpoints import ADAPTER_WEIGHTS, WEIGHTS, drop, edit, rename, saved, with_lora
from support.clips import write_set
from support.models import stock
from support.rated import write_photos
from support.thinker import rating_model, thinking_model
from support.trainer import train
from support.vllm import ENGINE, IS_INSTALLED, STAND_IN, with_the_stand_in
from tellback import InputError
from tellback.models.checks import resolve_settings, resolve_video_mode
from tellback.models.generation import Decoding
from tellback.models.prompt import Prompt, Request
from tellback.models.reply import Reply
from tellback.models.spec import ModelSpec
from tellback.results.migration.reply_keys import find_replies_under_old_keys
from tellback.workers import gpus

PENALTY = {"repetition_penalty": 0.5}  # below 1, so that a random model feels it
SHORT, ALLOWED = "max_gen_toks=6", {"allow_unfinished": True}


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("vlm"), "qwen2_5_vl", PENALTY, **tiny.WIDE)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return tiny.text_model(tmp_path_factory.mktemp("reader"), "qwen2", PENALTY, **tiny.WIDE)


@pytest.fixture
def read(captionqa, tmp_path):
    def replies(backend, args, **more):
        usual = ENGINE if backend == "vllm" else "dtype=float32"
        given = {"data": captionqa, "captions": captionqa / "captions.json", "options": ALLOWED}
        given |= {"reader": backend, "reader_args": f"{usual},pretrained={args}"}
        return replies_of(tellback.run("captionqa", output_path=tmp_path / backend, **given | more))

    return replies


def test_a_whole_run_gives_hfs_replies_and_prints_only_its_result(
    events, vlm, reader, captionqa, tmp_path
):
    done = command(
        *("run", "captionqa", "--data", captionqa, "--output_path", tmp_path / "vllm", "--json"),
        *("--model", "vllm-vlm", "--model_args", f"pretrained={vlm},{ENGINE}"),
        *("--reader", "vllm", "--reader_args", f"pretrained={reader},{ENGINE}"),
        *("--gen_kwargs", SHORT, "--option", "allow_unfinished=true"),
    )
    assert done.returncode == 0, done.stderr
    by_hf = tellback.run(
        "captionqa",
        **{"model_args": f"pretrained={vlm}", "reader_args": f"pretrained={reader}"},
        **{"data": captionqa, "gen_kwargs": SHORT, "output_path": tmp_path / "hf"},
        options=ALLOWED,
    )
    captions = json.loads((tmp_path / "vllm/captions.json").read_text())
    expected = plain.captions(plain.load(vlm), captionqa, 6)
    assert captions == {name: text.strip() for name, text in expected.items()}
    assert replies_of(json.loads(done.stdout)) == replies_of(by_hf)
    for task, penalty in {"captionqa_caption": 0.5, "captionqa": 1}.items():
        ours, theirs = (entry_of(tmp_path / name, task) for name in ("vllm", "hf"))
        assert ours["generation_kwargs"] == theirs["generation_kwargs"]
        assert ours["generation_kwargs"]["repetition_penalty"] == penalty
        assert ours["replies"]["prompt_tokens"] == theirs["replies"]["prompt_tokens"]
    assert "RuntimeWarning" not in done.stderr


def test_gemma_gets_one_bos_and_a_processor_from_elsewhere(events, captionqa, tmp_path):
    base = tiny.vision_model(tmp_path / "base", "gemma3", **tiny.WIDE)
    loaded = plain.load(base)
    loaded[0].save_pretrained(tmp_path / "weights")
    # vLLM knows the vision tower only by the names that the published Gemma 3 has.
    weights = load_file(file := tmp_path / "weights/model.safetensors")
    tower = re.compile(r"^vision_tower\.(?!vision_model)")
    save_file({tower.sub("vision_tower.vision_model.", n): w for n, w in weights.items()}, file)
    result = tellback.run(
        "captionqa_caption",
        model="vllm-vlm",
        model_args=f"pretrained={tmp_path / 'weights'},processor={base},{ENGINE}",
        **{"data": captionqa, "gen_kwargs": SHORT, "output_path": tmp_path / "run"},
    )
    assert replies_of(result) == plain.captions(loaded, captionqa, 6)


@pytest.mark.parametrize("length", ["auto", -1])
def test_the_engine_may_choose_its_context_length(events, reader, read, length):
    assert read("vllm", f"{reader},max_model_len={length}") == read("hf", reader)


def test_a_reader_reasons_in_its_budget(events, read, tmp_path):
    folder = thinking_model(tmp_path / "model", sees=False, prompt_end="")
    assert set(read("vllm", folder, options={}).values()) == {"B is right,"}
    assert entry_of(tmp_path / "vllm", "captionqa")["replies"]["with_reasoning"] == 6


def test_a_lora_folder_runs_as_it_lies(events, reader, read, tmp_path):
    folder = train(reader, tmp_path / "out", lora=True, sees=False, rank=20) / "checkpoint-10"
    dtype = ",dtype=bfloat16" if IS_INSTALLED else ""  # its LoRA kernels have no float32
    by_vllm, with_adapter, without = (
        read(*given) for given in [("vllm", f"{folder}{dtype}"), ("hf", folder), ("hf", reader)]
    )
    assert by_vllm == with_adapter or dtype
    agreeing = [
        sum(by_vllm[n] == replies[n] for n in replies) for replies in (with_adapter, without)
    ]
    assert agreeing[0] > agreeing[1] == 0


@with_the_stand_in
def test_each_engine_is_built_once_on_its_own_gpus_and_kept_fed(
    events, reader, read, monkeypatch, capfd
):
    monkeypatch.setattr(gpus, "list_visible", lambda: ["4", "5", "6", "7"])
    sizes = "data_parallel_size=2,tensor_parallel_size=2,max_num_seqs=1"
    once = {"reader_gen_kwargs": "max_gen_toks=7"}  # so that no reply is asked again
    by_vllm = read("vllm", f"{reader},{sizes}", batch_size=1, **once)
    assert (by_vllm, capfd.readouterr().out) == (read("hf", reader, **once), "")
    engines = {row["gpus"]: row["pid"] for row in events("built")}
    assert (len(events("built")), sorted(engines)) == (2, ["4,5", "6,7"])
    # One request runs at a time, and another waits behind it until none are left.
    queues = [
        [row["queued"] for row in events("step") if row["pid"] == p] for p in engines.values()
    ]
    assert sorted(queues) == [[2, 1], [2, 2, 2, 1]]
    for pid in engines.values():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reader_args": ",dtype=bf16"}, "'bfloat16'"),
        ({"reader_args": ",tensor_paralel_size=2"}, "'tensor_parallel_size'"),
        ({"reader_args": ",device_map=auto"}, "'device_map'"),
        ({"reader_gen_kwargs": "num_beams=2"}, "'num_beams'"),
        ({"processor_args": "max_pixel=3136"}, "'max_pixels'"),
    ],
)
def test_mistakes_are_found_before_an_engine_is_built(
    events, vlm, reader, captionqa, caplog, settings, message
):
    caplog.set_level("INFO")
    given = settings | {"reader_args": f"pretrained={reader}{settings.get('reader_args', '')}"}
    given |= {"model": "vllm-vlm", "model_args": f"pretrained={vlm}", "reader": "vllm"}
    with pytest.raises(InputError, match=message):
        tellback.run("captionqa", data=captionqa, **given)
    assert "Loading" not in caplog.text


@with_the_stand_in
def test_the_stock_command_applies_the_penalty_and_the_switch(events, vlm, captionqa, tmp_path):
    lm, short = get_model("vllm-vlm")(str(vlm)), {"gen_kwargs": {"max_gen_toks": 6}}
    _, samples = stock("captionqa_caption", lm, {"data": str(captionqa)}, **short)
    expected = plain.captions(plain.load(vlm), captionqa, 6)
    assert {sample["doc"]["id"]: sample["resps"][0][0] for sample in samples} == expected
    lm = get_model("vllm")(str(thinking_model(tmp_path / "model", sees=False)))
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    assert {sample["resps"][0][0] for sample in stock("captionqa", lm, options)[1]} == {
        "B is right,"
    }


@pytest.mark.skipif(not IS_INSTALLED, reason="vLLM is not installed")
def test_the_stand_in_takes_only_names_that_vllm_takes(monkeypatch):
    listing = """
import inspect, json, vllm
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.renderers.hf import resolve_chat_template
calls = [vllm.EngineArgs, vllm.SamplingParams, vllm.LLM.enqueue, vllm.LLM.generate, LoRARequest]
calls += [vllm.LLM.collective_rpc, vllm.LLM.sleep, vllm.LLM.wake_up, vllm.LLMEngine.add_lora]
calls += [vllm.LLM.reset_prefix_cache, vllm.LLM.reset_mm_cache, vllm.LLMEngine.reset_encoder_cache]
calls += [vllm.LLMEngine.step, vllm.LLMEngine.abort_request, resolve_chat_template]
print(json.dumps([list(inspect.signature(call).parameters) for call in calls]))
"""

    def list_parameters():
        output = subprocess.check_output([sys.executable, "-c", listing])
        return map(set, json.loads(output.splitlines()[-1]))

    of_vllm = list_parameters()
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
    pairs = zip(list_parameters(), of_vllm, strict=True)
    assert [ours - theirs for ours, theirs in pairs if ours - theirs] == []


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_native_video_gives_hfs_captions(events, family, tmp_path):
    """The two clips have the same frames, at different speeds."""
    clips = {name: [(s, ms) for s in range(6)] for name, ms in (("fast", 500), ("slow", 9000))}
    model = tiny.vision_model(tmp_path / "model", family, **tiny.WIDE)
    given = {"task": "video_caption", "data": write_set(tmp_path, clips), "gen_kwargs": SHORT}

    def captions(backend, args):
        named = {"model": backend, "model_args": f"pretrained={model},{args}"}
        result = tellback.run("video", output_path=tmp_path / backend, **named, **given)
        entry = entry_of(tmp_path / backend, "video_caption")
        assert entry["options"]["video_input"] == "native"
        return replies_of(result), entry["replies"]["prompt_tokens"]

    expected = captions("hf-multimodal", "dtype=float32")
    assert len(set(expected[0].values())) == 2
    assert captions("vllm-vlm", ENGINE) == expected


def test_native_video_is_not_taken_where_vllm_lacks_it(events, tmp_path):
    spec = ModelSpec("vllm-vlm", {"pretrained": str(tiny.vision_model(tmp_path / "m", "smolvlm"))})
    assert resolve_video_mode(spec, "auto") == "timed_frames"
    with pytest.raises(InputError, match="takes only images"):
        resolve_video_mode(spec, "native")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"modules_to_save": ["lm_head"]}, "changes lm_head.weight"),
        ({"use_dora": True}, "also changes .*lora_magnitude_vector"),
        ({"init_lora_weights": "pissa"}, "as pissa does"),
        ({"alora_invocation_tokens": [8]}, "sets alora_invocation_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "also changes .*lm_head.lora_A"),
        ({"target_modules": ["embed_tokens"]}, "also changes .*embed_tokens.lora_embedding_A"),
    ],
)
def test_an_adapter_that_vllm_would_apply_in_part_is_refused(
    events, captioner, qwen, settings, said
):
    adapter = with_lora(plain.load(qwen)[0], **settings)
    adapter.save_pretrained(folder := qwen.with_name("lora"), save_embedding_layers=False)
    assert re.search(said, captioner.refusal(folder, model="vllm-vlm"))


def test_weights_are_accounted_for_before_an_engine_starts(events, captioner, qwen):
    edit(qwen / "config.json", tie_word_embeddings=True)
    assert "tie_word_embeddings" in captioner.refusal(qwen, model="vllm-vlm")
    drop(qwen / WEIGHTS, "layers.1.mlp")
    assert "lacks 3 " in captioner.refusal(qwen, model="vllm-vlm")


@with_the_stand_in
def test_vllm_gets_the_trained_model_and_its_template(events, captioner, qwen):
    model, processor = plain.load(qwen)
    adapter = saved(qwen / "lora_adapter", trained := with_lora(model))
    edit(adapter / "adapter_config.json", base_model_name_or_path=None)
    rename(adapter / ADAPTER_WEIGHTS, "model.language_model.", "model.")
    edit(qwen / "tokenizer_config.json", chat_template=processor.chat_template)
    (qwen / "chat_template.jinja").unlink()
    save_file({"v_head.weight": model.lm_head.weight[:1].clone()}, qwen / "value_head.safetensors")
    assert captioner.gives_those_of(f"{qwen},{ENGINE}", trained, processor, model="vllm-vlm")
    (built,) = events("built")
    assert built["tokenizer_mode"] == "hf"
    assert built["model"] != str(qwen)  # where it would load the value head too


class NamedSpec(ModelSpec):
    """A model known by its identity alone. Releases knew a folder by its path and file times."""

    has_files = False


def test_the_keys_of_release_1973bf8_are_found(events, tmp_path):
    def found(name, folder, **args):
        spec, asked = NamedSpec("vllm", {"pretrained": str(folder), **args}, "reader"), Decoding()
        spec.identity = name
        request = Request("q1", "caption", Prompt("Which?", "Be brief."))
        settings = resolve_settings(spec, asked, shows_images=False)
        return find_replies_under_old_keys(spec, settings, 7, {"now": request}, stored)

    stored = {
        "0ded7909cf37026e223d9a4272e64b55": Reply("A"),
        "9065944a0ffc8e62dbd574c2e36a42d3": Reply("B"),
    }
    penalised = tiny.text_model(tmp_path / "plain", "llama", {"repetition_penalty": 1.3})
    assert found("penalty", penalised) == {"now": "A"}
    thinker, off = thinking_model(tmp_path / "thinker", sees=False), {"enable_thinking": False}
    assert found("switch", thinker, chat_template_args=off) == {"now": "B"}


def test_a_ratings_mean_is_taken_at_the_rating(events, tmp_path):
    words = ["1", ".", " The", " cat", " looks", " sharp", ",", " so", " rating", " is", " "]
    result = tellback.run(
        "ratings",
        model="vllm-vlm",
        model_args=f"pretrained={rating_model(tmp_path / 'judge', words)},{ENGINE}",
        data=write_photos(tmp_path / "photos", 3),
        options={"human": "mos", "scale": "1-5", "rubric": "quality"},
        output_path=tmp_path / "run",
        report=False,
    )
    assert set(replies_of(result).values()) == {"".join(words) + "4"}
    assert result["metrics"]["bias,flexible"] == pytest.approx(4.25 - 1.8, abs=1e-3)


@with_the_stand_in
@pytest.mark.parametrize(("room", "most_in_flight"), [(10_000, 300), (40, 48), (0, 8)])
def test_the_images_in_flight_follow_memory(
    events, vlm, tmp_path, monkeypatch, room, most_in_flight
):
    """Each request in flight takes one unit, and half of the memory is left to others."""
    lm = get_model("vllm-vlm")(str(vlm), max_num_seqs=1024)
    queue = lm.model.llm_engine._queue
    free = lambda: SimpleNamespace(available=2 * room - len(queue))  # noqa: E731
    monkeypatch.setattr(psutil, "virtual_memory", free)
    sizes, step = [], lm.model.llm_engine.step

    def step_slowly():
        """Nothing finishes for as long as requests keep coming."""
        sizes.append(len(queue))
        return step() if len(queue) in sizes[:-1] else []

    monkeypatch.setattr(lm.model.llm_engine, "step", step_slowly)
    given = {"data": racing.write_set(tmp_path / "photos", 300), "gen_kwargs": "max_gen_toks=1"}
    assert tellback.run("captionqa_caption", model=lm, **given)["n"] == 300
    assert max(sizes) == most_in_flight
