"""Clips through a model's own video processor."""

import re

import av
import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

import tellback
from support import SMOLVLM2, entry_of, read_lines, replies_of, tiny
from support.clips import write_set
from support.models import ScriptedLM
from tellback import InputError

PROMPT = "Describe the video in detail."


@pytest.fixture
def caption(tmp_path):
    def run(model, data, frames=4, name="run", options=(), **settings):
        result = tellback.run(
            "video",
            **{"task": "video_caption", "model_args": f"pretrained={model}", "data": data},
            **{"gen_kwargs": "max_gen_toks=6", "output_path": tmp_path / name, **settings},
            options={"frames": frames, **dict(options)},
        )
        return replies_of(result), entry_of(tmp_path / name, "video_caption")

    return run


@pytest.fixture
def given(monkeypatch):
    """The inputs of each call of `generate`."""
    calls, generate = [], transformers.GenerationMixin.generate

    def recording(model, **inputs):
        calls.append(inputs)
        return generate(model, **inputs)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", recording)
    return calls


def by_its_own_processor(model, clip, count):
    """For a clip with a steady rate: the frame in the middle of each of `count` equal parts."""
    with av.open(str(clip)) as container:
        decoded = [
            (frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)
        ]
    times, frames = zip(*decoded, strict=True)
    rate = (len(frames) - 1) / (times[-1] - times[0])
    chosen = [int((part + 0.5) * len(frames) / count) for part in range(count)]
    metadata = VideoMetadata(len(frames), rate, duration=len(frames) / rate, frames_indices=chosen)
    processor = transformers.AutoProcessor.from_pretrained(model)
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": PROMPT}]}]
    return processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        videos=[[np.stack([frames[index] for index in chosen])]],
        video_metadata=[[metadata]],
        do_sample_frames=False,
        return_tensors="pt",
    )


def is_among(expected, calls):
    return any(
        all(
            tensor.shape == call[name].shape
            and torch.allclose(tensor, call[name], rtol=1e-6, atol=0)
            for name, tensor in expected.items()
        )
        for call in calls
    )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_model_gets_what_its_own_processor_gives(caption, given, tmp_path, family):
    data = write_set(tmp_path, {"a": [(seed, 400) for seed in range(25)]})
    model = tiny.vision_model(tmp_path / "model", family)
    _, entry = caption(model, data, stock=True)
    assert entry["options"]["video_input"] == "native"
    assert is_among(by_its_own_processor(model, tmp_path / "a.mp4", 4), given)
    if family == "qwen2_5_vl":  # four frames of ten seconds make two pairs
        assert given[0]["second_per_grid_ts"].tolist() == [5]
    else:  # frames 3 and 9, and 15 and 21
        text = tiny.tokenizer_and_sizes()[0].decode(given[0]["input_ids"][0])
        assert "<2.4 seconds>" in text
        assert "<7.2 seconds>" in text


@pytest.mark.real_model
def test_smolvlm2_gets_the_real_clips_as_its_own_processor_gives_them(
    caption, given, reference_data
):
    data = reference_data / "video"
    replies, _ = caption(SMOLVLM2, data, frames=2, stock=True, batch_size=1)
    for clip in ("bottle-detection.mp4", "flower.webm", "friday.mp4"):
        assert is_among(by_its_own_processor(SMOLVLM2, data / clip, 2), given), clip
    assert len(set(replies.values())) == 3


def test_the_times_are_true_where_the_rate_varies(caption, given, tmp_path):
    data = write_set(tmp_path, {"a": [(0, 100), (1, 100), (2, 7000), (3, 800)]})
    caption(tiny.vision_model(tmp_path / "model", "qwen3_vl"), data, stock=True)
    text = tiny.tokenizer_and_sizes()[0].decode(given[0]["input_ids"][0])
    assert "<3.7 seconds>" in text  # between 0.2 and 7.2; a steady rate would give 5.0


@pytest.mark.parametrize(
    "family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm", "internvl"]
)
def test_packed_replies_are_the_stock_ones(caption, tmp_path, family):
    """Two clips differ only in their speed, one has an odd number of frames, and one a single."""
    clips = {name: [(s, ms) for s in range(4)] for name, ms in (("fast", 100), ("slow", 9000))}
    data = write_set(tmp_path, clips | {"odd": [(5, 70), (6, 70), (7, 70)], "still": [(8, 900)]})
    model = tiny.vision_model(tmp_path / "model", family)
    expected, _ = caption(model, data, name="stock", stock=True)
    replies, entry = caption(model, data)
    assert (replies, entry["replies"]["paths"]) == (expected, ["packed"])
    assert entry["options"]["video_input"] == "native"
    assert len(set(replies.values())) == (3 if family in ("qwen2_vl", "internvl") else 4)


def test_llava_onevisions_video_takes_the_stock_path(caption, clips, tmp_path):
    replies, entry = caption(tiny.vision_model(tmp_path / "model", "llava_onevision"), clips)
    assert (entry["options"]["video_input"], len(set(replies.values()))) == ("native", 2)
    assert entry["replies"]["paths"][0].startswith("stock, because")


def test_a_clips_questions_share_it_on_the_packed_path(clips, tmp_path):
    settings = {"data": clips, "options": {"direct": True, "allow_unfinished": True}}
    settings |= {"model_args": f"pretrained={tiny.vision_model(tmp_path / 'vlm', 'qwen3_vl')}"}
    settings |= {"reader": ScriptedLM(), "gen_kwargs": "max_gen_toks=2", "report": False}

    def answers(name, **more):
        tellback.run("video", output_path=tmp_path / name, **settings, **more)
        batches = read_lines(tmp_path / name / "replies/look.jsonl")
        return sorted((row["id"], row["text"]) for batch in batches for row in batch)

    assert answers("packed") == answers("stock", stock=True)


def test_a_model_without_a_video_processor_gets_timed_frames(caption, clips, given, tmp_path):
    model = tiny.vision_model(tmp_path / "model", "gemma3")
    expected, entry = caption(model, clips, name="stock", stock=True)
    assert entry["options"]["video_input"] == "timed_frames"
    text = transformers.AutoTokenizer.from_pretrained(model).decode(given[0]["input_ids"][0])
    assert re.search("at 0.00 seconds:[^F]*<end_of_image>[^F]*Frame at 0.50 seconds:", text)
    assert caption(model, clips)[0] == expected
    with pytest.raises(InputError, match="video processor"):
        caption(model, clips, options={"video_input": "native"})


def test_a_template_that_puts_images_first_does_not_part_them_from_their_times(
    caption, clips, given, tmp_path
):
    model = tiny.vision_model(tmp_path / "model", "llava_onevision")
    (model / "chat_template.jinja").write_text(
        "{% for c in messages[0].content if c.type == 'image' %}<image>{% endfor %}"
        "{% for c in messages[0].content if c.type == 'text' %}{{ c.text }}{% endfor %}"
    )
    _, entry = caption(model, clips, stock=True)
    assert entry["options"]["video_input"] == "timed_frames"  # it has no place for a video
    text = tiny.tokenizer_and_sizes()[0].decode(given[0]["input_ids"][0])
    assert re.search("at 0.00 seconds:(<image>)+\nFrame at 0.50 seconds:(<image>)+\n", text)


def test_a_processor_is_not_allowed_to_choose_frames(caption, clips, tmp_path):
    with pytest.raises(InputError, match="fps in --processor_args"):
        caption(tiny.vision_model(tmp_path / "model", "qwen3_vl"), clips, processor_args="fps=1")
