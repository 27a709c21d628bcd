"""A server is checked against its own responses, and a sound one is never refused."""

import json
import random
import re
import threading
import time
from math import log

import pytest
from more_itertools import collapse, ilen, longest_common_prefix
from PIL import Image

import tellback
from support import entry_of, replies_of, tiny, write_lines
from support.models import ScriptedLM
from support.rated import write_photos
from support.server import Raw, completion, rejection
from support.training import QUESTIONS
from tellback import CaptionScorer, InputError, RunError

SERVED = "local-chat-completions"
TILE, CHINESE = "One more tile lies beside it. ", "一块红色的瓷砖放在旁边。"
IMAGE_TOKENS, TEMPLATE_TOKENS = 85, 9


def tokenize(seen, images=None, image_tokens=IMAGE_TOKENS):
    """A word, a digit or any other character is a token. `images` are those that are kept."""
    parts = seen.parts[:-1] if isinstance(seen.parts, list) else []
    text = " ".join([seen.system, *(part.get("text", "") for part in parts), seen.text])
    words = re.findall(r"[A-Za-z]+|\S", text)
    colors = seen.colors if images is None else images
    return ["<chat>"] * TEMPLATE_TOKENS + words + [c for c in colors for _ in range(image_tokens)]


def answer(text, prompt_tokens=None, ending="stop", reply_tokens=1, **more):
    body = {"choices": completion(text, ending)["choices"]} | more
    if prompt_tokens is not None:
        body["usage"] = {"prompt_tokens": prompt_tokens, "completion_tokens": reply_tokens}
    return Raw(body=body)


@pytest.fixture
def counting(serve):
    """A server whose count of prompt tokens is `count(seen)`."""

    def start(count, reply=lambda _: "A"):
        server = serve(lambda seen: answer(reply(seen), server.count(seen)))
        server.count, server.scripts_probes = count, True
        return server

    return start


@pytest.fixture
def write_set(tmp_path):
    """Writes items with a question each, and returns the arguments that name them."""

    def write(captions=("red",) * 6, images=1, side=8):
        rows, question = [], {"question": "Which?", "choices": ["a", "b"], "answer": "a"}
        for item in range(len(captions)):
            paths = [tmp_path / f"{item}-{index}.png" for index in range(images)]
            for index, path in enumerate(paths):
                Image.new("RGB", (side, side), (item, index, 0)).save(path)
            rows.append(
                {"id": f"i{item}", "images": list(map(str, paths)), "questions": [question]}
            )
        by_id = {f"i{item}": text for item, text in enumerate(captions)}
        (tmp_path / "captions.json").write_text(json.dumps(by_id))
        data = write_lines(tmp_path / "questions.jsonl", rows)
        return {"data": data, "captions": tmp_path / "captions.json"}

    return write


@pytest.fixture
def read(write_set, tmp_path):
    def run(server, captions=("red",) * 6, more=""):
        given = {"reader": SERVED, "reader_args": server.args + more, **write_set(captions)}
        return tellback.run("captionqa", output_path=tmp_path / "run", report=False, **given)

    return run


@pytest.fixture
def caption(write_set, tmp_path):
    def run(server, more="", **shape):
        given = {"model": SERVED, "model_args": server.args + more, "report": False}
        data = write_set(**shape)["data"]
        return tellback.run("captionqa_caption", data=data, output_path=tmp_path / "run", **given)

    return run


def whole(seen):
    return len(tokenize(seen))


def capped(context):
    return lambda seen: min(whole(seen), context)


def halved(context):
    return lambda seen: whole(seen) if whole(seen) <= context else context // 2


def without_blocks(context):
    """Cuts out blocks of half the context until the rest fits."""
    half = context // 2
    return lambda seen: whole(seen) if whole(seen) <= context else half + whole(seen) % half


def uncached(**settings):
    """Counts only what follows the longest prefix that it has seen."""
    earlier = [[]]

    def count(seen):
        tokens = tokenize(seen, **settings)
        cached = max(ilen(longest_common_prefix([tokens, other])) for other in list(earlier))
        earlier.append(tokens)
        return max(1, len(tokens) - cached)

    return count


def jittering():
    rng = random.Random(0)
    return lambda seen: whole(seen) + rng.randrange(4)


SOUND = {
    "exact": lambda: whole,
    "no usage": lambda: lambda _: None,
    "zero": lambda: lambda _: 0,
    "constant": lambda: lambda _: 500,
    "only images": lambda: lambda seen: 200 + IMAGE_TOKENS * len(seen.colors),
    "only uncached": uncached,
    "jitter": jittering,
    "by area": lambda: (
        lambda seen: len(tokenize(seen, [])) + sum(w * h // 750 for w, h in seen.sizes)
    ),
    "fewer tiles for several": lambda: (
        lambda seen: len(tokenize(seen, image_tokens=256 if seen.colors[1:] else 1280))
    ),
}


@pytest.mark.parametrize(
    ("count", "long_caption"),
    [
        (capped(2048), TILE * 400),
        (capped(8192), CHINESE * 800),
        (halved(4096), TILE * 700),
        (without_blocks(2048), TILE * 500),
        (lambda seen: whole(seen) if whole(seen) <= 2048 else 60, TILE * 400),
        (halved(2048), "7" * 2100),  # which has fewer bytes than a caption that fits
    ],
    ids=["cap", "non-Latin", "half", "blocks", "lines", "dense"],
)
def test_one_truncated_prompt_stops_the_run(counting, read, count, long_caption):
    captions = [TILE * 5] * 4 + [TILE * 250, long_caption]
    server = counting(count, lambda seen: "A" if server.count(seen) == whole(seen) else "truncated")
    with pytest.raises(InputError, match=r"truncates long prompts.*i5/0.*OLLAMA_CONTEXT_LENGTH"):
        read(server, captions)
    server.count = whole
    assert set(replies_of(read(server, captions)).values()) == {"A"}


def test_a_prompt_is_refused_only_if_it_exceeds_the_context(counting, read):
    server = counting(whole)
    read(server, [TILE * 100], ",check_prompts=False")
    (length,) = map(whole, server.seen)
    assert read(counting(capped(length + 8)), [TILE * 100])["n"] == 1
    with pytest.raises(InputError, match=f"only {length - 1} tokens"):
        read(counting(capped(length - 1)), [TILE * 100])


def test_every_caller_of_a_reader_is_protected(counting, write_set):
    reader = {"reader": SERVED, "reader_args": counting(capped(2048)).args}
    with pytest.raises(InputError, match="truncates"):
        tellback.audit_reader(**reader, **write_set(["red", TILE * 400]))
    with CaptionScorer(**reader) as scorer:
        assert scorer.score([TILE * 100], [QUESTIONS])[0]["unparsed"] == 0
        with pytest.raises(InputError, match="truncates"):
            scorer.score(["red", TILE * 400], [QUESTIONS] * 2)


@pytest.mark.parametrize(
    ("images", "keep"),
    [
        (1, lambda colors: []),
        (2, lambda colors: colors[-1:]),
        (16, lambda colors: colors[-1:]),
        (32, lambda colors: colors[-2:]),
        (16, lambda colors: colors[-15:]),
        (16, lambda colors: colors[:15]),
        (16, lambda colors: colors[1:]),
        (16, lambda colors: colors[1:] if len(colors) > 4 else colors),
    ],
    ids=[
        "all",
        "one of two",
        "all but one",
        "all but two",
        "earliest",
        "latest",
        "always the first",
        "one of many",
    ],
)
def test_a_dropped_image_stops_the_run(counting, caption, tmp_path, images, keep):
    def count(seen):  # as in Ollama, a tag stays in each image's place
        return len(tokenize(seen, keep(seen.colors))) + 5 * len(seen.colors)

    with pytest.raises(InputError, match="drops images"):
        caption(counting(count, lambda _: "A picture."), images=images)
    assert (tmp_path / "run/replies/captionqa_caption.jsonl").read_text() == ""


def test_an_image_that_is_dropped_from_one_request_stops_the_run(counting, caption):
    def count(seen):
        return len(tokenize(seen, [color for color in seen.colors if color != (4, 0, 0)]))

    with pytest.raises(InputError, match=r"drops images.* i4 "):
        caption(counting(count))


def test_frames_that_overflow_the_context_stop_the_run(counting, clips):
    with pytest.raises(InputError, match="truncates"):
        tellback.run(
            "video_caption", data=clips, model=SERVED, model_args=counting(capped(200)).args
        )


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_server_is_not_refused(counting, read, caption, kind):
    captions = [TILE * 300, TILE * 301, CHINESE * 300, "कमरा लाल है। " * 200, "-" * 3000, "red"]
    assert read(counting(SOUND[kind]()), captions)["n"] == 6
    for images in (1, 2, 8):
        assert caption(counting(SOUND[kind]()), images=images)["n"] == 6


def test_a_model_that_sees_images_without_tokens_is_not_refused(counting, caption):
    server = counting(uncached(image_tokens=1), lambda seen: f"I see {seen.colors}.")
    assert caption(server, side=256)["n"] == 6


def test_a_completions_server_is_checked_too(serve, write_set, tmp_path):
    def complete(seen):
        usage = {
            "prompt_tokens": min(ilen(collapse(seen.settings["prompt"])), 1500),
            "completion_tokens": 1,
        }
        choice = {"index": 0, "text": "A", "finish_reason": "stop"}
        return Raw(body={"choices": [choice], "usage": usage, "model": "scripted"})

    def read(caption, more=""):
        arguments = f"{server.args},tokenizer={tokenizer}{more}"
        return tellback.run(
            "captionqa", reader="local-completions", reader_args=arguments, **write_set([caption])
        )

    server, tokenizer = serve(complete), tiny.text_model(tmp_path / "model", "llama")
    server.scripts_probes, server.others = True, [{"id": "large"}]
    assert read(TILE)["n"] == 1
    with pytest.raises(InputError, match=r"\blarge .*scripted"):
        read(TILE, ",model=large")
    with pytest.raises(InputError, match="Set max_length"):
        read(TILE * 400)
    with pytest.raises(InputError, match="truncates"):
        read(TILE * 400, ",max_length=32000")


def test_the_probes_do_not_grow_with_the_set(counting, read):
    read(server := counting(whole), [TILE * (50 + item) for item in range(60)])
    assert len(server.seen) == 60 + 5  # the longest prompt, that padded, its halves and a blank


@pytest.mark.parametrize(
    ("asked", "answered", "entry", "is_refused"),
    [
        ("large-72b", "small-1b", {}, True),
        ("run", "run-1000", {}, True),
        ("gpt-4o", "gpt-4o-mini", {}, True),
        ("gpt-4o", "gpt-4o-2024-08-06", {}, False),
        ("mistral-large-latest", "mistral-large-2411", {}, False),
        ("reader", "Qwen/Qwen3-8B", {"root": "/models/qwen"}, False),
        ("reader", "qwen.gguf", {"aliases": ["reader"]}, False),
    ],
)
def test_the_model_that_answers_is_checked_and_recorded(
    serve, read, tmp_path, asked, answered, entry, is_refused
):
    server = serve(lambda _: answer("A", model=answered))
    server.listed, server.others = {"id": asked} | entry, [{"id": answered} | entry]
    if is_refused:
        with pytest.raises(InputError, match=f"{asked} with {answered}"):
            read(server, more=f",model={asked}")
        return
    read(server, more=f",model={asked}")
    assert entry_of(tmp_path / "run", "captionqa")["model"]["revisions"]["answered_as"] == answered


@pytest.mark.parametrize("names", [["step-2", "step-1"], ["step-1", "step-2"]])
def test_one_model_does_not_answer_for_two_rows(serve, write_set, names):
    server = serve(lambda _: answer("A square.", model="step-1"))
    server.listed = {"id": "step-1"}
    given = {"model": SERVED, "model_args": [f"{server.args},model={name}" for name in names]}
    swept = tellback.run("captionqa", data=write_set()["data"], reader=ScriptedLM(), **given)
    assert list(swept["failed"]) == ["step-2"]
    assert "list step-2" in swept["failed"]["step-2"]


def test_an_alias_that_has_moved_to_another_model_is_refused(serve, read):
    read(server := serve(lambda _: answer("A", model="first")))
    server.script = lambda _: answer("A", model="second")
    with pytest.raises(InputError, match=r"\bfirst .* second\b"):
        read(server)


@pytest.fixture
def sweep(write_set, serve, tmp_path):
    captioner = serve(lambda seen: f"{seen.settings['model']} sees {seen.colors}")
    data = write_set(["red"] * 20)["data"]

    def run(reader, *steps):
        reader.seen.clear()
        given = {"model": SERVED, "model_args": [f"{captioner.args},model={s}" for s in steps]}
        given |= {"reader": SERVED, "reader_args": reader.args, "data": data, "report": False}
        return tellback.run("captionqa", output_path=tmp_path / "sweep", **given)

    return run


def test_a_checkpoint_that_joins_a_sweep_gets_the_same_reader(serve, sweep, tmp_path):
    steps = [f"step-{number}" for number in range(6)]
    sweep(reader := serve(lambda _: "A"), *steps)
    sweep(reader, *steps)
    assert len(reader.seen) == 16  # one check, for all six
    reader.script = lambda _: "B"
    with pytest.raises(InputError, match="no longer"):
        sweep(reader, "step-7")
    assert not list((tmp_path / "sweep/step-7").glob("replies/*"))
    reader.script = lambda _: "A"
    assert len(sweep(reader, "step-7")["table"]["rows"]) == 7


def test_a_later_step_of_training_gets_the_same_reader(serve, captionqa, tmp_path):
    def run(step):
        model = {"model": ScriptedLM(lambda _: f"At {step}."), "model_args": f"model={step}"}
        given = {"reader": SERVED, "reader_args": reader.args, "data": captionqa, "report": False}
        return tellback.run("captionqa", output_path=tmp_path / "steps" / step, **model, **given)

    reader = serve(lambda _: "A")
    assert run("checkpoint-1")["n"] == run("checkpoint-2")["n"] == 6
    reader.script = lambda _: "B"
    with pytest.raises(InputError, match="no longer"):
        run("checkpoint-3")


def test_another_benchmark_in_the_folder_gets_the_same_model(serve, caption, encqa, tmp_path):
    caption(server := serve(lambda _: "A kite."))
    server.script = lambda _: "B"
    with pytest.raises(InputError, match="no longer"):
        tellback.run(
            "encqa", model=SERVED, model_args=server.args, data=encqa, output_path=tmp_path / "run"
        )


def test_a_judge_whose_means_have_moved_is_refused(serve, tmp_path):
    def judge(share_of_four):
        def reply(_):
            share = share_of_four()
            top = [{"token": "3", "logprob": log(1 - share)}, {"token": "4", "logprob": log(share)}]
            body = completion("3")
            body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
            return Raw(body=body)

        return reply

    server, rng = serve(judge(lambda: 0.1)), random.Random(0)
    given = {"model": SERVED, "model_args": server.args, "data": write_photos(tmp_path / "photos")}
    given |= {"options": {"human": "mos", "scale": "1-5", "rubric": "quality"}, "report": False}
    first = tellback.run("ratings", output_path=tmp_path / "run", **given)
    server.script = judge(lambda: rng.uniform(0.08, 0.12))
    again = tellback.run("ratings", output_path=tmp_path / "run", **given)
    assert again["metrics"] == first["metrics"]
    server.script = judge(lambda: 0.2)
    with pytest.raises(InputError, match=r"mean 3\.20.*mean 3\.10"):
        tellback.run("ratings", output_path=tmp_path / "run", **given)


def test_a_larger_context_is_not_another_model(serve, read, tmp_path):
    server = serve(lambda _: "A")
    server.listed = {"meta": {"n_ctx": 4096, "n_params": 135}}
    read(server)
    # The release stored the context too.
    replies = tmp_path / "run/replies/captionqa.jsonl"
    replies.write_text(replies.read_text().replace("{'n_params'", "{'n_ctx': 4096, 'n_params'"))
    server.listed = {"meta": {"n_ctx": 8192, "n_params": 135}}
    assert read(server, ["red"] * 8)["n"] == 8
    server.listed = {"meta": {"n_ctx": 8192, "n_params": 360}}
    with pytest.raises(InputError, match="no longer"):
        read(server, ["red"] * 8)


@pytest.mark.parametrize("complaint", ["Context size has been exceeded.", "Decoding failed."])
def test_requests_that_fail_together_are_sent_in_smaller_numbers(serve, read, caplog, complaint):
    slots = threading.Semaphore(2)

    def reply(_):
        if not slots.acquire(blocking=False):
            return rejection(complaint, 500)
        time.sleep(0.03)
        slots.release()
        return "A"

    assert read(serve(reply), ["red"] * 40, ",max_retries=1")["n"] == 40
    assert re.findall(r"going on with (\d) at a time", caplog.text) == ["4", "2"]


def test_a_request_that_does_not_fit_alone_names_the_setting(serve, read):
    full = rejection("Context size has been exceeded.", 500)
    with pytest.raises(RunError, match=r"1 of 2.*alone.*--ctx-size"):
        read(serve(lambda seen: full if "long" in seen.text else "A"), ["red", "long"])


def test_thinking_is_turned_off_on_ollama(serve, read, tmp_path):
    def reply(seen):
        is_off = seen.settings.get("reasoning_effort") == "none"
        return "A" if is_off else Raw(body=completion("A", reasoning="Hm."))

    read(serve(reply))
    usage = entry_of(tmp_path / "run", "captionqa")["replies"]
    assert usage["with_reasoning"] == 0
    assert [used["sent"]["reasoning_effort"] for used in usage["settings"]] == ["none"]


def test_an_answer_that_comes_as_reasoning_names_the_switch(serve, read):
    def reply(seen):
        is_on = seen.settings.get("chat_template_kwargs") == {"enable_thinking": True}
        return Raw(body=completion("A" if is_on else "", reasoning_content="Hm." if is_on else "A"))

    with pytest.raises(RunError, match="enable_thinking=True"):
        read(server := serve(reply), more=",max_retries=1")
    assert read(server, more=",enable_thinking=True")["n"] == 6


def test_a_reply_that_the_servers_context_cut_off_says_so(serve, caption):
    server = serve(lambda _: answer("A red", 4000, "length", reply_tokens=96))
    result = caption(server)
    assert [note["kind"] for note in result["typed_notes"]] == ["filled_context"]
    assert "the server's context of 4096 tokens cut off replies for 6 of 6" in result["notes"][0]
    server.script = lambda _: "A red square."
    assert set(replies_of(caption(server)).values()) == {"A red square."}


def test_an_answer_that_the_servers_context_cut_off_names_the_setting(serve, read):
    with pytest.raises(RunError, match="--max-model-len") as raised:
        read(serve(lambda _: answer("Let me", 4094, "length", reply_tokens=2)))
    assert "max_gen_toks" not in str(raised.value)


def test_retry_after_ms_is_honoured(serve, read):
    times = []

    def reply(_):
        times.append(time.monotonic())
        return "A" if times[1:] else Raw(429, headers={"retry-after-ms": "1200"})

    read(serve(reply), ["red"])
    assert 1.2 <= times[1] - times[0] < 10
