"""The ways in which a clip reaches a model, and how they are recorded."""

import base64
import io
import json
import threading

import av
import pytest
from lm_eval.models.openai_completions import LocalChatCompletion

import tellback
from support import REPOSITORY, entry_of, write_lines
from support.clips import nearest_primary, write_clip
from support.data import BLUE, GREEN, RED, name_frames, read_frames
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.utils.media import frames as video

STILLS = "These images are frames of one video, in order. Describe the video in detail."
TIMED = [
    *("The video lasts 1.00 seconds.\nFrame at 0.00 seconds:", "image_url"),
    *("\nFrame at 0.50 seconds:", "image_url", STILLS),
]


def layout(seen):
    return [part.get("text", part["type"]) for part in seen.parts]


def ask_server(server, data, **options):
    settings = {"model": "local-chat-completions", "model_args": server.args, "data": data}
    return tellback.run("video", task="video_caption", options=options, **settings)


def played(seen):
    """The length of the clip that a server got, and when each of its frames starts."""
    content = base64.b64decode(
        seen.parts[0]["video_url"]["url"].removeprefix("data:video/mp4;base64,")
    )
    with av.open(io.BytesIO(content)) as container:
        frames = container.decode(video=0)
        shown = [(f.time, nearest_primary(f.to_image().getpixel((9, 9)))) for f in frames]
        return container.duration / 1e6, shown


def one_clip(folder, frames):
    write_clip(folder / "a.mp4", frames)
    asked = {"question": "Which?", "choices": ["red", "blue"], "answer": "red"}
    return write_lines(folder / "one.jsonl", [{"video": "a.mp4", **asked}])


def test_a_server_sees_the_times_between_the_frames(clips, serve):
    result = ask_server(server := serve(name_frames), clips)
    assert [layout(seen) for seen in server.seen] == [TIMED] * 2
    assert sorted(map(name_frames, server.seen)) == ["green then red", "red then blue"]
    assert "images with their times (video_input=timed_frames;" in result["notes"][0]


def test_the_harnesss_own_client_keeps_the_times_between_the_frames(clips, serve):
    class LiteLLMChatCompletion(LocalChatCompletion):
        """By its name, tellback leaves the sending to it."""

    server = serve(name_frames)
    lm = LiteLLMChatCompletion(base_url=f"{server.url}/v1/chat/completions", max_images=9)
    tellback.run("video", task="video_caption", model=lm, data=clips)
    assert [layout(seen) for seen in server.seen] == [TIMED] * 2
    with pytest.raises(InputError, match="only images"):
        tellback.run(
            "video", task="video_caption", model=lm, data=clips, options={"video_input": "native"}
        )


def test_a_server_gets_only_the_chosen_frames_as_a_clip_of_the_same_length(serve, tmp_path):
    data = one_clip(tmp_path, [(color, 100) for color in (RED, GREEN, BLUE) for _ in range(20)])
    result = ask_server(server := serve(lambda _: "A clip."), data, video_input="native", frames=3)
    (seen,) = server.seen
    assert layout(seen) == ["video_url", "Describe the video in detail."]
    assert played(seen) == (6, [(0, "red"), (2, "green"), (4, "blue")])
    assert "mm_processor_kwargs" not in seen.settings
    assert "from which the server may have taken fewer" in result["notes"][-1]


def test_frames_of_uneven_length_keep_their_times_for_a_server(serve, tmp_path):
    data = one_clip(tmp_path, [(RED, 100), (GREEN, 200), (BLUE, 5700)])
    ask_server(server := serve(lambda _: "A clip."), data, video_input="native")
    assert played(server.seen[0]) == (6, [(0, "red"), (0.1, "green"), (0.3, "blue")])


def test_vllms_server_is_told_not_to_sample_again(clips, serve):
    (server := serve(lambda _: "A clip.")).owner = "vllm"
    ask_server(server, clips, video_input="native")
    assert server.seen[0].settings["media_io_kwargs"]["video"]["num_frames"] == -1
    assert server.seen[-1].settings["mm_processor_kwargs"] == {"do_sample_frames": False}


def test_bare_frames_are_asked_for_as_in_the_first_release(clips, serve):
    ask_server(server := serve(name_frames), clips, video_input="frames")
    assert layout(server.seen[0]) == ["image_url", "image_url", STILLS]


def test_lm_eval_offers_what_its_back_end_can_carry(clips, serve):
    stock("video_caption", lm := ScriptedLM(), {"data": str(clips)})
    timed = "".join(TIMED[:-1]).replace("image_url", "<image>")
    assert lm.seen[0].text == f"{timed}\n{STILLS}"
    with pytest.raises(InputError, match=r"video_input=native.*tellback run"):
        stock("video_caption", lm, {"data": str(clips), "video_input": "native"})

    server = serve(name_frames)
    lm = LocalChatCompletion(base_url=f"{server.url}/v1/chat/completions", max_images=9)
    _, samples = stock("video_caption", lm, {"data": str(clips)})
    assert layout(server.seen[0]) == ["image_url", "image_url", STILLS]
    assert samples[0]["doc"]["inputs"]["video_input"] == "frames"
    with pytest.raises(InputError, match="video_input=timed_frames"):
        stock("video_caption", lm, {"data": str(clips), "video_input": "timed_frames"})


def run_into(folder, data, name="one", **options):
    models = {"model": ScriptedLM(name_frames), "reader": ScriptedLM(read_frames)}
    names = {"model_args": f"model={name}", "reader_args": "model=reader"}
    tellback.run("video", data=data, output_path=folder, options=options, **models, **names)
    return models["model"]


def test_the_way_is_recorded_shown_and_compared(clips, tmp_path):
    run_into(a := tmp_path / "a", clips)
    run_into(b := tmp_path / "b", clips, "other", video_input="frames")
    run_into(c := tmp_path / "c", clips, "third", video_input="timed_frames")
    assert entry_of(a, "video_fidelity")["options"]["video_input"] == "timed_frames"
    assert "(video_input=timed_frames;" in (a / "report.html").read_text()
    assert "(video_input=timed_frames;" in str(tellback.table(a)["footnotes"])
    assert tellback.compare(a, c)["pairs"][0]["diff"] == 0
    with pytest.raises(InputError, match=r"video_input \(timed_frames.* frames\)"):
        tellback.compare(a, b)
    reader = {"reader": ScriptedLM(read_frames), "reader_args": "model=reader"}
    tellback.run("video", data=clips, captions=b, output_path=tmp_path / "read", **reader)
    with pytest.raises(InputError, match=r"video_input \(timed_frames.* frames\)"):
        tellback.compare(a, tmp_path / "read")


def test_the_first_releases_runs_count_as_bare_frames(tmp_path):
    stored = REPOSITORY / "tests/stored/release-0.1.0"
    run_into(tmp_path / "new", stored / "data/video")
    tellback.score("video", stored / "video", output_path=tmp_path / "scored")
    for old in (stored / "video", tmp_path / "scored"):
        with pytest.raises(InputError, match=r"video_input \(frames.* timed_frames\)"):
            tellback.compare(old, tmp_path / "new")


def test_each_way_has_its_own_replies(clips, tmp_path):
    run_into(tmp_path / "run", clips, video_input="frames")
    assert len(run_into(tmp_path / "run", clips).seen) == 2
    assert run_into(tmp_path / "run", clips, video_input="frames").seen == []


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, (1280, 720)),
        ({"frames": 128}, (640, 360)),
        ({"video_input": "frames"}, (1920, 1080)),
        ({"video_input": "frames", "frame_pixels": 320 * 180}, (320, 180)),
    ],
)
def test_frames_are_scaled_to_a_budget(tmp_path, options, size):
    data = one_clip(tmp_path, [(RED, 100)])
    write_clip(tmp_path / "a.mp4", [(RED, 100)], size=(1920, 1080))
    assert run_into(tmp_path / "run", data, **options).seen[0].sizes == [size]
    smaller = options | {"frame_pixels": 160 * 90}
    assert run_into(tmp_path / "run", data, **smaller).seen[0].sizes == [(160, 90)]


def test_the_next_clip_is_decoded_while_the_model_works(tmp_path, monkeypatch):
    asked = {"question": "Which?", "choices": ["red", "blue"], "answer": "red"}
    for name, color in {"a": RED, "b": GREEN}.items():
        # So long that they are not decoded whole beforehand.
        write_clip(tmp_path / f"{name}.mp4", [(color, 20_000)] * 8)
    data = write_lines(tmp_path / "q.jsonl", [{"video": f"{n}.mp4", **asked} for n in "ab"])
    decoded, decode = threading.Event(), video.decode

    def watched(clip):
        if clip.path.stem == "b" and len(clip.times.positions) == 8:
            decoded.set()
        return decode(clip)

    monkeypatch.setattr(video, "decode", watched)
    lm = ScriptedLM(lambda _: "in time" if decoded.wait(20) else "late")
    result = tellback.run("video", task="video_caption", model=lm, data=data, batch_size=1)
    assert result["metrics"]["words,flexible"] == 2


def test_a_clip_is_read_through_only_once(clips, tmp_path, monkeypatch):
    run_into(tmp_path / "run", clips)
    for kept in (f for f in vars(video).values() if hasattr(f, "cache_clear")):  # as if new
        kept.cache_clear()
    monkeypatch.setattr(av, "open", lambda *_, **__: pytest.fail("a clip was opened again"))
    assert run_into(tmp_path / "run", clips).seen == []
    monkeypatch.undo()
    write_clip(tmp_path / "a.mp4", [(GREEN, 500)])
    assert list(map(name_frames, run_into(tmp_path / "run", clips).seen)) == ["green"]


def test_questions_and_audits_show_clips_in_the_same_way(clips, serve, tmp_path):
    server = serve(lambda _: "A")
    models = {"model": "local-chat-completions", "model_args": server.args, "reader": ScriptedLM()}
    audit = tellback.audit_questions(data=clips, **models)
    assert layout(server.seen[-1])[:-1] == TIMED[:-1]
    assert "video_input=timed_frames" in str(audit["notes"])
    tellback.audit_questions(data=clips, options={"video_input": "native"}, **models)
    assert layout(server.seen[-1])[0] == "video_url"
    for way, first in {"auto": TIMED[0], "native": "video_url", "frames": "image_url"}.items():
        with pytest.raises(tellback.RunError, match="2 drafts"):
            tellback.questions(
                tmp_path, output_path=tmp_path / way, video_input=way, per_item=1, **models
            )
        assert layout(server.seen[-1])[0] == first
    assert json.loads((tmp_path / "auto/funnel.json").read_text())["video_input"] == "timed_frames"
