"""The keys of stored replies. Each pinned value was computed by release 1973bf8."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tellback
from support import tiny
from support.data import one_question
from support.models import ScriptedLM
from support.thinker import thinking_model
from tellback.models.checks import resolve_settings
from tellback.models.generation import Decoding
from tellback.models.keys import build_reply_keys, build_seed_keys
from tellback.models.prompt import Prompt, Request
from tellback.models.reply import Reply
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoFrames
from tellback.results.migration.reply_keys import find_replies_under_old_keys
from tellback.utils.files import digest

SEED, SAMPLED, PENALTY = 7, Decoding.parse({"temperature": 0.7}), {"repetition_penalty": 1.3}
IMAGE = SimpleNamespace(source=SimpleNamespace(digest=lambda: "an image"))
TIMES = SimpleNamespace(seconds=[0.5], duration=1.0)
TEXT = Request("q1", "caption", Prompt("Which?", "Be brief."))
PICTURE = Request("q1", "image", Prompt("What?", images=1), [IMAGE])
CHECKPOINTS = {
    "plain": lambda folder: tiny.text_model(folder, "llama", PENALTY),
    "thinker": lambda folder: thinking_model(folder, sees=False),
    "gemma": lambda folder: tiny.vision_model(folder, "gemma3"),
}
SERVED, GREEDY = "local-chat-completions", Decoding()
# A backend, its arguments, a role, a decoding and a request.
CASES = {
    "as in 0.1.0": ("hf", {"pretrained": "plain"}, "reader", GREEDY, TEXT),
    "as in 0.1.0, sampled": ("hf", {"pretrained": "plain"}, "reader", SAMPLED, TEXT),
    "as in 0.1.0, frames": (SERVED, {}, "model", GREEDY, "frames"),
    "as in 0.1.0, only samples": (
        "openai-chat-completions",
        {"model": "o3"},
        "reader",
        GREEDY,
        TEXT,
    ),
    "timed frames": (SERVED, {}, "model", GREEDY, "timed_frames"),
    "template": ("hf", {"pretrained": "thinker"}, "reader", GREEDY, TEXT),
    "decoding": (
        *("hf", {"pretrained": "plain"}, "reader"),
        *(Decoding(defaults={"repetition_penalty": 1.0}), TEXT),
    ),
    "think_end_token": (SERVED, {"think_end_token": "<done>"}, "reader", GREEDY, TEXT),
    "prompt_opens_reasoning": ("hf", {"pretrained": "thinker"}, "model", GREEDY, TEXT),
    "one_bos": ("hf-multimodal", {"pretrained": "gemma"}, "model", GREEDY, PICTURE),
    "temperature": ("openai-chat-completions", {"model": "qwen2.5"}, "reader", GREEDY, TEXT),
    "served template": (SERVED, {"enable_thinking": False}, "reader", GREEDY, TEXT),
}
RELEASED = {
    "as in 0.1.0": "d966be2cf17f38b8e57d5602beaf6aa4",
    "as in 0.1.0, sampled": "a2ccec68c764719b275e6611357ccff0",
    "as in 0.1.0, frames": "68bcf099019a25d55232ac522662890f",
    "as in 0.1.0, only samples": "cee57d076dc4decb6e39cf106e858794",
    "timed frames": "032ec7b6259da2a63b6208363421528f",
    "template": "c630730b34e7d81cf20dad65f8aeefcb",
    "decoding": "d6e461a7337103de6d36d2cb2b9bd773",
    "think_end_token": "a2259a6938fe588bb8ece34a79e3a5fd",
    "prompt_opens_reasoning": "4da577313c9c8d80244e4f746c252d3c",
    "one_bos": "ce1868486f712fe7c8eaeaabe34d0ba3",
    "temperature": "d043711c7c55a1762571f27646da520f",
    "served template": "8fa0dd512e9200d3fa3e554f496b70f2",
}


class NamedSpec(ModelSpec):
    """A model known by its identity alone. Releases knew a folder by its path and file times."""

    has_files = False


def built(name, folder):
    backend, args, role, asked, request = CASES[name]
    if "pretrained" in args:
        args = {"pretrained": str(CHECKPOINTS[args["pretrained"]](folder))}
    if isinstance(request, str):
        request = replace(PICTURE, video=VideoFrames(request, TIMES))
    spec = NamedSpec(backend, args, role)
    spec.identity = name
    return spec, resolve_settings(spec, asked, shows_images=bool(request.images)), request


@pytest.mark.parametrize("name", CASES)
def test_a_released_key_is_found_only_for_the_very_same_request(name, tmp_path):
    spec, settings, request = built(name, tmp_path)
    asked, images = settings.requested, ["an image"] * len(request.images)
    stored = dict.fromkeys(RELEASED.values(), Reply("another")) | {
        RELEASED[name]: Reply("its reply")
    }
    assert find_replies_under_old_keys(spec, settings, SEED, {"now": request}, stored) == {
        "now": "its reply"
    }
    common = digest([name, asked.as_kwargs(), SEED if asked.do_sample else None])
    of_first_release = digest([common, request.id, vars(request.prompt), images])
    assert (of_first_release == RELEASED[name]) == name.startswith("as in 0.1.0")
    assert build_reply_keys(spec, settings, SEED, [request]) != [of_first_release]


def test_a_key_follows_all_that_is_sent_and_nothing_else(tmp_path):
    spec, settings, _ = built("as in 0.1.0", tmp_path)

    def key(spec=spec, seed=SEED, request=PICTURE, **changes):
        return build_reply_keys(spec, replace(settings, **changes), seed, [request])[0]

    other_image = SimpleNamespace(source=SimpleNamespace(digest=lambda: "another"))
    changed = [
        key(ModelSpec(SERVED)),
        key(decoding=settings.decoding.with_changes(repetition_penalty=1.1)),
        key(decoding=settings.decoding.with_changes(defaults={"top_p": 0.5})),
        key(template_args={"enable_thinking": False}),
        key(end_marker="<done>"),
        key(doubled_bos="<s>"),
        *(key(seed=seed, decoding=SAMPLED) for seed in (1, 2)),
        key(request=replace(PICTURE, id="q2")),
        key(request=replace(PICTURE, prompt=Prompt("Why?", images=1))),
        key(request=replace(PICTURE, images=[other_image])),
        *(
            key(request=replace(PICTURE, video=VideoFrames(mode, TIMES)))
            for mode in ("native", "timed_frames")
        ),
    ]
    assert len({key(), *changed}) == 1 + len(changed)
    spelt_out = resolve_settings(spec, Decoding.parse(PENALTY), shows_images=False)
    assert key() == key(seed=1) == build_reply_keys(spec, spelt_out, SEED, [PICTURE])[0]


def test_a_sampled_request_keeps_its_released_seed(tmp_path):
    spec, settings, request = built(name := "as in 0.1.0, sampled", tmp_path)
    assert build_seed_keys(spec, settings, SEED, {"key": request}) == {"key": RELEASED[name]}


@pytest.fixture
def read(tmp_path):
    """Asks one question of a reader, and returns how many requests it got."""

    def run(script, args, **settings):
        given = one_question()
        given |= {"reader": (lm := ScriptedLM(script)), "reader_args": args, "report": False}
        tellback.run("captionqa", output_path=tmp_path / "run", **given, **settings)
        return len(lm.seen)

    return run


def test_a_run_samples_from_the_released_seed(read):
    seeds = []
    read(
        lambda _: seeds.append(torch.initial_seed()) or "A",
        "model=a",
        reader_gen_kwargs="temperature=0.7",
    )
    assert seeds == [924282002682768393]


@pytest.mark.parametrize(
    ("key", "sent"),
    [("e4e6f1e1416a9cc378e6279880ac5028", 0), ("64dfbc2d0e46342e3a68288ef69c373d", 1)],
    ids=["the release split at the marker", "0.1.0 did not"],
)
def test_an_earlier_reply_is_reused_only_if_it_was_made_alike(read, tmp_path, key, sent):
    read(lambda _: "A", args := "model=a,think_end_token=<done>")
    file = tmp_path / "run/replies/captionqa.jsonl"
    file.write_text(json.dumps([json.loads(file.read_text())[0] | {"key": key}]) + "\n")
    assert read(lambda _: "A", args, seed=1) == sent  # with another seed, the task is run again
