"""Servers that reject settings, restart, limit the rate or cap images, as providers do."""

import random
import socket
import threading
import time

import pytest
from PIL import Image

import tellback
from support import entry_of
from support.data import answer_charts, name_colors, read_colors
from support.server import ChatServer, Raw, completion, rejection, serving
from tellback import InputError, RunError

SERVED = "local-chat-completions"
ONE_AT_A_TIME = ",num_concurrent=1,max_retries=1"


@pytest.fixture
def run(encqa, tmp_path):
    def run_encqa(server, extra=ONE_AT_A_TIME, **settings):
        given = {"model": SERVED, "data": encqa, "output_path": tmp_path / "run"} | settings
        return tellback.run("encqa", model_args=server.args + extra, **given)

    return run_encqa


def without_seed(seen):
    if "seed" in seen.settings:
        return rejection('Invalid JSON payload received. Unknown name "seed": Cannot find field.')
    return answer_charts(seen)


def reasoning_deployment(seen):
    if "max_tokens" in seen.settings:
        return rejection(
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        )
    if seen.settings["temperature"] != 1:
        return rejection("'temperature' does not support 0 with this model.")
    return answer_charts(seen)


@pytest.mark.parametrize(
    ("script", "sent", "rejected", "words"),
    [
        (without_seed, {"max_tokens": 64, "temperature": 0}, 1, "`seed` was left out"),
        (
            reasoning_deployment,
            {"max_completion_tokens": 64, "temperature": 1, "seed": 1234},
            2,
            "the temperature was 1, so replies are sampled",
        ),
    ],
)
def test_a_rejected_setting_is_adapted_once_and_recorded(
    serve, run, tmp_path, caplog, script, sent, rejected, words
):
    result = run(server := serve(script))
    assert (result["metrics"]["acc,flexible"], len(server.seen)) == (0.5, 6 + rejected)
    assert caplog.text.count(words) == 1
    entry = entry_of(tmp_path / "run", "encqa")
    assert [used["sent"] for used in entry["replies"]["settings"]] == [sent]
    assert entry["generation_kwargs"]["temperature"] == sent["temperature"]
    again = run(server, ",check_server=False")
    assert len(server.seen) == 6 + rejected
    assert all(any(words in note for note in output["notes"]) for output in (result, again))


def test_a_setting_of_the_users_is_never_dropped(serve, run):
    server = serve(lambda _: rejection("Unknown name top_k."))
    with pytest.raises(RunError, match="Unknown name top_k"):
        run(server, gen_kwargs="top_k=5")
    assert all(seen.settings["top_k"] == 5 for seen in server.seen if seen.colors)


@pytest.mark.parametrize(("name", "temperature"), [("Qwen2.5-VL", 0), ("gpt-5", 1), ("o3", 1)])
def test_openais_back_end_records_the_temperature_that_it_sent(
    serve, run, tmp_path, monkeypatch, name, temperature
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-only-for-this-test")
    run(server := serve(answer_charts), f",model={name}", model="openai-chat-completions")
    assert {seen.settings["temperature"] for seen in server.seen} == {temperature}
    assert entry_of(tmp_path / "run", "encqa")["generation_kwargs"]["temperature"] == temperature


@pytest.fixture
def caption_and_read(captionqa, tmp_path):
    return lambda captioner, reader: tellback.run(
        "captionqa",
        **{"model": SERVED, "model_args": captioner.args, "data": captionqa},
        **{"reader": SERVED, "reader_args": reader.args, "output_path": tmp_path / "run"},
    )


def test_the_probe_learns_that_there_is_no_system_role(serve, caption_and_read):
    reader = serve(lambda s: rejection("System role not supported") if s.system else read_colors(s))
    result = caption_and_read(serve(name_colors), reader)
    assert (result["metrics"]["acc,official"], len(reader.seen)) == (1, 2 + 6)
    assert reader.seen[-1].text.startswith(reader.seen[0].system + "\n\nCaption:")
    assert any("system message was put before" in note for note in result["notes"])


@pytest.mark.parametrize(
    "refusal",
    [
        rejection("Insufficient credits", 402),
        rejection("The template failed."),
        rejection("insufficient_quota", 429),
    ],
)
def test_any_lasting_refusal_comes_before_captioning(serve, caption_and_read, refusal):
    captioner = serve(name_colors)
    with pytest.raises(RunError, match=refusal.body["error"]["message"]):
        caption_and_read(captioner, serve(lambda _: refusal))
    assert captioner.seen == []


def test_the_probe_passes_a_server_that_reasons(serve, caption_and_read):
    def reader(seen):
        has_room = seen.settings["max_tokens"] > 100
        return read_colors(seen) if has_room else Raw(body=completion(None, "length"))

    assert caption_and_read(serve(name_colors), serve(reader))["metrics"]["acc,official"] == 1


BELOW_MINIMUM = "integer below minimum value. Expected a value >= 16, but got 4 instead."
LIMIT_REACHED = (
    "Could not finish the message because max_tokens or model output limit was reached. Please "
    "try again with higher max_tokens."
)


@pytest.mark.parametrize(
    "complaint",
    [
        BELOW_MINIMUM,
        f"Invalid 'max_output_tokens': {BELOW_MINIMUM}",
        "max_tokens: Input should be greater than or equal to 16",
        "max_tokens must be greater than 15",
        "max_tokens is out of range: it must be between 16 and 4096",
    ],
)
def test_a_limit_is_raised_to_the_servers_minimum(serve, caption_and_read, tmp_path, complaint):
    def reader(seen):
        return rejection(complaint) if seen.settings["max_tokens"] < 16 else read_colors(seen)

    result = caption_and_read(serve(name_colors), server := serve(reader))
    assert result["metrics"]["acc,official"] == 1
    assert [seen.settings["max_tokens"] for seen in server.seen] == [4] + [16] * (1 + 6)
    assert any("the token limit was raised to 16" in note for note in result["notes"])
    entry = entry_of(tmp_path / "run", "captionqa")
    assert [used["sent"]["max_tokens"] for used in entry["replies"]["settings"]] == [16]
    assert entry["generation_kwargs"]["max_gen_toks"] == 16


@pytest.mark.parametrize(
    "complaint",
    [
        "Invalid 'top_k': integer below minimum value. Expected a value >= 100.",
        "The context holds 4096 tokens, and max_tokens and your prompt make at least 4097.",
    ],
)
def test_another_minimum_does_not_raise_the_limit(serve, run, complaint):
    server = serve(lambda _: rejection(complaint))
    with pytest.raises(RunError, match="HTTP 400"):
        run(server, gen_kwargs="top_k=5", limit=1)
    names = ("max_tokens", "max_completion_tokens")
    assert {s.settings[name] for s in server.seen for name in names if name in s.settings} == {64}


def test_a_rejection_for_reaching_the_limit_gives_the_budget(serve, caption_and_read, tmp_path):
    def reasoning(script):
        def reply(seen):
            if "chat_template_kwargs" in seen.settings:
                return rejection("Unknown parameter: 'chat_template_kwargs'.")
            if (limit := seen.settings["max_tokens"]) < 16:
                return rejection(BELOW_MINIMUM)
            return rejection(LIMIT_REACHED) if limit < 8000 else script(seen)

        return serve(reply)

    result = caption_and_read(reasoning(name_colors), reasoning(read_colors))
    assert (result["metrics"]["acc,official"], result["unfinished"]) == (1, {})
    assert any("a thinking budget was added" in note for note in result["notes"])
    (used,) = entry_of(tmp_path / "run", "captionqa")["replies"]["settings"]
    assert (used["max_think_toks"], used["sent"]["max_tokens"]) == (8192, 8192 + 4)


def test_reaching_the_limit_with_the_budget_is_unfinished(serve, run):
    with pytest.raises(RunError, match="max_think_toks=16384"):
        run(serve(lambda _: rejection(LIMIT_REACHED)))


def caption_clips(server, clips, **more):
    server.owner = "vllm"
    given = {"model": SERVED, "model_args": server.args, "options": {"video_input": "native"}}
    return tellback.run("video_caption", data=clips, **given | more)


@pytest.mark.parametrize(
    "complaint",
    [
        "Per-request mm_processor_kwargs are disabled by default because they can change "
        "multimodal preprocessing resource usage. Start the server with --trust-request-mm-kwargs "
        "only when clients are trusted.",
        "Unknown field media_io_kwargs",
    ],
)
def test_a_vllm_server_that_would_choose_other_frames_stops_the_run(serve, clips, complaint):
    server = serve(lambda s: rejection(complaint) if "media_io_kwargs" in s.settings else "A clip.")
    with pytest.raises(RunError, match=r"--trust-request-mm-kwargs, or .*video_input=timed_frames"):
        caption_clips(server, clips)
    assert all({"media_io_kwargs", "mm_processor_kwargs"} <= set(s.settings) for s in server.seen)
    assert caption_clips(server, clips, options={"video_input": "timed_frames"})["n"] == 2


def test_the_users_processor_settings_do_not_bring_sampling_back(serve, clips):
    server = serve(lambda _: "A clip.")
    caption_clips(server, clips, gen_kwargs={"mm_processor_kwargs": {"max_pixels": 9}})
    sent = server.seen[0].settings["mm_processor_kwargs"]
    assert sent == {"do_sample_frames": False, "max_pixels": 9}


def test_azures_back_end_is_refused_with_the_alternative(serve, run):
    with pytest.raises(InputError, match=r"--model local-chat-completions .*api_key_env=AZURE"):
        run(serve(answer_charts), model="azure-openai-chat-completions")


def test_a_budget_shrinks_to_what_the_server_has_room_for(serve, run):
    def small_context(seen):
        if seen.settings["max_tokens"] > 3000:
            return rejection("This model's maximum context length is 4096 tokens.")
        return f"<think>Hm.</think>{answer_charts(seen)}"

    result = run(serve(small_context), ONE_AT_A_TIME + ",enable_thinking=True")
    assert result["metrics"]["acc,flexible"] == 0.5
    assert any("the thinking budget was 2048 tokens" in note for note in result["notes"])


@pytest.mark.parametrize(("owner", "penalty"), [("vllm", 1.0), ("openai", None)])
def test_a_vllm_server_is_told_that_the_reader_has_no_penalty(
    serve, caption_and_read, owner, penalty
):
    captioner, reader = serve(name_colors), serve(read_colors)
    captioner.owner = reader.owner = owner
    caption_and_read(captioner, reader)
    assert {seen.settings.get("repetition_penalty") for seen in reader.seen} == {penalty}
    assert not any("repetition_penalty" in seen.settings for seen in captioner.seen)


def test_a_rate_limit_is_waited_for_with_a_countdown(serve, run, caplog):
    responses = [None, Raw(429), Raw(429), Raw(429)]
    server = serve(lambda seen: (responses and responses.pop(0)) or answer_charts(seen))
    assert run(server)["metrics"]["acc,flexible"] == 0.5
    assert "in 10:00" in caplog.text


def test_a_restart_is_waited_for(run, caplog):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    has_worked, is_done, ready = threading.Event(), threading.Event(), threading.Event()

    def script(seen):
        if len(server.seen) == 2:
            has_worked.set()
            time.sleep(0.3)  # the port closes meanwhile
        return answer_charts(seen)

    def restart():
        with serving(server.handler(), port) as server.url:
            ready.set()
            has_worked.wait(60)
        time.sleep(2)
        with serving(server.handler(), port):
            is_done.wait(60)

    server = ChatServer(script)
    threading.Thread(target=restart).start()
    ready.wait()
    try:
        assert run(server)["metrics"]["acc,flexible"] == 0.5
    finally:
        is_done.set()
    assert "(no connection" in caplog.text


def test_a_server_that_stays_down_is_not_blamed_on_the_key(serve, run):
    server = serve(lambda seen: answer_charts(seen) if len(server.seen) < 3 else Raw(503))
    with pytest.raises(RunError, match="max_wait=1 ") as raised:
        run(server, ONE_AT_A_TIME + ",max_wait=1")
    assert "key" not in str(raised.value)
    server.script, server.seen[:] = answer_charts, []
    assert (run(server)["n"], len(server.seen)) == (6, 4 + 2)  # both stored ones are checked


def test_the_time_out_bounds_a_reply_that_drips(serve, run):
    server = serve(lambda _: Raw(body=completion("B"), pause=0.2))
    with pytest.raises(RunError, match="timeout=1 "):
        run(server, ONE_AT_A_TIME + ",timeout=1", limit=1)


def test_a_photograph_stays_within_providers_limits(serve, captionqa):
    grain = Image.frombytes("RGB", (1400, 1200), random.Random(0).randbytes(3 * 1400 * 1200))
    grain.save(captionqa / "green.png", "JPEG", quality=60)
    server = serve(lambda _: "A")
    result = tellback.run("captionqa_caption", model=SERVED, model_args=server.args, data=captionqa)
    kind, size = max(server.images, key=lambda image: image[1])
    assert (kind, 1_000_000 < size < 5_000_000) == ("jpeg", True)
    assert [kind for kind, _ in server.images].count("png") == 3
    assert [(1400, 1200)] in [seen.sizes for seen in server.seen]
    assert any("sent as JPEG" in note for note in result["notes"])


def test_a_back_end_without_images_is_refused_for_an_image_task(serve, run):
    with pytest.raises(InputError, match=r"local-completions.*images"):
        run(serve(answer_charts), model="local-completions")


def test_an_advised_flag_adds_to_the_same_flag(serve, cli, encqa, tmp_path):
    server = serve(answer_charts)
    line = ["run", "encqa", "--data", encqa, "--output_path", tmp_path / "run", "--model", SERVED]
    settings = ["--gen_kwargs", "max_gen_toks=8,top_p=1", "--gen_kwargs", "top_p=0.5"]
    assert cli(*line, "--model_args", server.args, *settings).returncode == 0
    assert {(s.settings["max_tokens"], s.settings["top_p"]) for s in server.seen} == {(8, 0.5)}
    done = cli(*line, "--model_args", server.args + ",max_think_toks=9")
    assert (done.returncode, "--gen_kwargs" in done.stderr) == (2, True)


def test_a_wrong_address_gets_advice(serve, run):
    with pytest.raises(RunError, match=r"base_url.*/chat/completions"):
        run(serve(lambda _: Raw(404)), limit=1)
