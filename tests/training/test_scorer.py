import gc
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import tellback
from support import FLAN, read_lines, tiny
from support.models import ScriptedLM
from support.server import Raw, completion, rejection
from support.training import CANNOT, QUESTIONS, careful
from tellback import CaptionScorer, InputError, RunError
from tellback.models.packed.engine import PackedEngine
from tellback.training import Reward


def test_a_captions_shares_add_up():
    captions = ["red cat two", "red", "blue dog red", ""]
    scores = CaptionScorer(ScriptedLM(careful)).score(captions, [QUESTIONS] * 4)
    assert [own["picks"] for own in scores] == [
        ["red", "cat", "two"],
        ["red", CANNOT, CANNOT],
        ["blue", "dog", CANNOT],
        [CANNOT] * 3,
    ]
    shares = [[own[name] * 3 for name in ("acc", "cannot", "wrong", "unparsed")] for own in scores]
    assert shares == [[3, 0, 0, 0], [1, 2, 0, 0], [0, 1, 2, 0], [0, 3, 0, 0]]
    # Abstaining earns 1/K + 0.05, and the questions have 4, 2 and 4 choices.
    assert [own["score"] for own in scores] == pytest.approx([1, 1.85 / 3, 0.3 / 3, 1.15 / 3])


def test_an_unparsed_reply_is_neither_wrong_nor_silent():
    (score,) = CaptionScorer(ScriptedLM(lambda _: "Hm.")).score(["red"], [QUESTIONS])
    assert (score["unparsed"], score["wrong"], score["picks"]) == (1, 0, [None] * 3)


def test_a_caption_that_ends_in_its_reasoning_is_silent_and_flagged():
    captions = ["<think>red cat two", "<think>Hm.</think>red cat two", ""]
    scores = CaptionScorer(ScriptedLM(careful)).score(captions, [QUESTIONS] * 3)
    assert [(own["cannot"], own["only_reasoning"]) for own in scores] == [
        (1, True),
        (0, False),
        (1, False),
    ]


def test_a_call_adds_no_warning_to_the_trainers_log(caplog):
    caplog.set_level("WARNING", "tellback")
    CaptionScorer(ScriptedLM(careful)).score(["red"], [QUESTIONS])
    assert not caplog.records


def picks_of_a_run(caption, folder, **reader):
    result = tellback.run(
        "captionqa",
        **{"data": [{"id": "x", "questions": QUESTIONS}], "captions": {"x": caption}},
        **{"output_path": folder, "report": False, "options": {"allow_unfinished": True}},
        **reader,
    )
    rows = [row for row in read_lines(result["files"]["samples"]) if row["filter"] == "official"]
    letters = [row["filtered_resps"][0] for row in rows]
    options = [dict(zip("ABCDE", row["doc"]["options"], strict=False)) for row in rows]
    return list(map(dict.get, options, letters)), result["metrics"]["score,official"]


def test_the_prompts_are_those_of_a_run(tmp_path):
    caption = "<think>Hm.</think> A {red} cat.\n"
    picks_of_a_run(caption, tmp_path, reader=(in_a_run := ScriptedLM()))
    CaptionScorer(reader := ScriptedLM()).score([caption], [QUESTIONS])
    assert reader.seen == in_a_run.seen


def test_the_picks_are_those_of_a_run_and_come_from_the_packed_path(tmp_path, monkeypatch):
    model, tokenizer = tiny.text_network("qwen2")
    head = model.get_output_embeddings().weight.data
    head[tokenizer.convert_tokens_to_ids(list("ABCD"))] *= 30  # so that it answers with letters
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    reader = {
        "reader_args": f"pretrained={tmp_path / 'model'}",
        "reader_gen_kwargs": "max_gen_toks=1",
    }
    captions, paths, release = (
        ["A red cat.", "Two dogs in a field. " * 9, ""],
        [],
        PackedEngine.release,
    )
    expected = [picks_of_a_run(own, tmp_path / "run", **reader) for own in captions]
    monkeypatch.setattr(PackedEngine, "release", lambda own: paths.append(own.path) or release(own))
    with CaptionScorer(**reader, allow_unfinished=True) as scorer:
        scores = scorer.score(captions, [QUESTIONS] * 3)
    assert [(own["picks"], pytest.approx(own["score"])) for own in scores] == expected
    assert len({str(own["picks"]) for own in scores}) > 1
    assert paths == ["packed"]


def test_candidates_face_the_same_sample_in_the_same_order():
    many = [
        {"question": f"What is {n}?", "choices": list("wxyz"), "answer": "w"} for n in range(40)
    ]

    def faced(caption, questions=many, **settings):
        scorer = CaptionScorer(reader := ScriptedLM())
        score = scorer.score(["another", caption], [QUESTIONS, questions], **settings)[1]
        texts = [own.text.partition("Question:")[2] for own in reader.seen if caption in own.text]
        assert [int(text.split()[2][:-1]) for text in texts] == score["asked"]
        return texts

    first = faced("one candidate", sample=5, seed=3)
    assert len(first) == 5
    assert faced("a second candidate", sample=5, seed=3) == first
    as_arrays = np.array([own | {"choices": np.array(own["choices"])} for own in many])
    assert faced("from a Parquet file", as_arrays, sample=5, seed=3) == first
    assert set(first) < set(faced("one candidate", seed=3))
    assert faced("one candidate", sample=5, seed=4) != first


def test_equal_candidates_are_read_once():
    scores = CaptionScorer(reader := ScriptedLM(careful)).score(["red"] * 16, [QUESTIONS] * 16)
    assert (len(scores), len(reader.seen)) == (16, 3)


def test_a_clips_caption_gets_the_video_prompt_and_may_abstain():
    scorer = CaptionScorer(reader := ScriptedLM(careful), benchmark="video")
    (score,) = scorer.score(["red dog"], [QUESTIONS])
    assert [score[name] * 3 for name in ("score", "acc", "wrong", "cannot")] == [1, 1, 1, 1]
    assert "describing a video" in reader.seen[0].system


def served(server, **settings):
    return CaptionScorer("local-chat-completions", f"{server.args},max_retries=1", **settings)


def test_a_failed_request_raises_and_is_never_a_score(serve):
    scorer = served(serve(lambda seen: rejection("No.") if "bad" in seen.text else careful(seen)))
    with pytest.raises(RunError, match=r"failed on captions\[1\]"):
        scorer.score(["red", "bad"], [QUESTIONS] * 2)
    assert scorer.score(["red cat two"], [QUESTIONS])[0]["acc"] == 1
    with pytest.raises(RunError, match=r"failed \(ZeroDivisionError"):
        CaptionScorer(ScriptedLM(lambda _: 1 / 0)).score(["red"], [QUESTIONS])


def test_unfinished_replies_raise_once_they_are_common(serve):
    cut_off = Raw(body=completion("Let me see", "length"))
    server = serve(lambda seen: cut_off if "odd" in seen.text else careful(seen))
    with pytest.raises(RunError, match=r"reader_gen_kwargs .* allow_unfinished=True"):
        served(server).score(["odd"], [QUESTIONS])
    assert served(server, allow_unfinished=True).score(["odd"], [QUESTIONS])[0]["unparsed"] == 1
    (scorer := served(server)).score(["red"] * 10, [QUESTIONS] * 10)
    assert scorer.score(["odd"], [QUESTIONS])[0]["unparsed"] == 1


def test_calls_from_threads_share_a_batch_and_keep_their_own_results_and_errors():
    first_is_running, started, lm = threading.Event(), threading.Semaphore(0), ScriptedLM()

    def script(seen):
        if len(lm.seen) == 1:  # the first call is slow, and the others arrive meanwhile
            first_is_running.set()
            assert all(started.acquire(timeout=60) for _ in range(7))
            time.sleep(1)
        if "too long" in seen.text:
            raise InputError("This prompt is too long.")
        return careful(seen)

    def score(caption):
        started.release()
        return scorer.score([caption], [QUESTIONS])

    def picks(captions):
        lm.seen.clear(), lm.batches.clear(), first_is_running.clear()
        with ThreadPoolExecutor(8) as pool:
            first = pool.submit(scorer.score, ["first"], [QUESTIONS])
            first_is_running.wait()
            calls = [pool.submit(score, caption) for caption in captions]
        assert first.result()[0]["cannot"] == 1
        return [str(own.exception() or own.result()[0]["picks"][0]) for own in calls]

    lm.script, scorer = script, CaptionScorer(lm, batch_size=99)
    colors = ["red", "blue", "green", "gray", "red", "blue", "green"]
    captions = [f"{color} {number}" for number, color in enumerate(colors)]
    assert (picks(captions), lm.batches) == (colors, [3, 21])
    assert picks(["too long", *captions[1:]]) == ["This prompt is too long.", *colors[1:]]


def test_closing_frees_the_model():
    model, tokenizer = tiny.text_network("llama")
    scorer = CaptionScorer(model, {"tokenizer": tokenizer}, allow_unfinished=True)
    scorer.score(["red"], [QUESTIONS])
    weights = weakref.ref(model.lm_head.weight)
    del model
    scorer.close()
    gc.collect()
    assert weights() is None
    with pytest.raises(InputError, match="closed"):
        scorer.score(["red"], [QUESTIONS])


@pytest.mark.parametrize("is_training", [False, True])
def test_a_reader_in_memory_may_go_on_training(is_training):
    model, tokenizer = tiny.text_network("llama")
    model.train(is_training)
    settings = {"reader_gen_kwargs": "max_gen_toks=1", "allow_unfinished": True}
    scorer, picks = CaptionScorer(model, {"tokenizer": tokenizer}, **settings), []
    for letter in "AB":
        with torch.no_grad():  # the last norm then passes on only a constant
            model.model.embed_tokens.weight[:, 0] = 1e4
            model.lm_head.weight.zero_()[tokenizer.convert_tokens_to_ids(letter), 0] = 1
        picks.append(scorer.score(["red"], [QUESTIONS])[0]["picks"])
        assert model.training is is_training
    expected = [CaptionScorer(ScriptedLM(lambda _, x=x: x)).score([""], [QUESTIONS]) for x in "AB"]
    assert picks == [own[0]["picks"] for own in expected]


def test_loading_a_reader_leaves_the_users_accelerator_alone(tmp_path, monkeypatch):
    for kind in (AcceleratorState, GradientState):
        monkeypatch.setattr(kind, "_shared_state", {})
    accelerator = Accelerator(gradient_accumulation_steps=8)
    folder = tiny.text_model(tmp_path, "llama")
    CaptionScorer(reader_args=f"pretrained={folder}", allow_unfinished=True).score(
        [""], [QUESTIONS]
    )
    assert accelerator.gradient_accumulation_steps == 8


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # packed, and through `generate`
def test_a_reader_loads_and_runs_apart_from_zero_3(tmp_path, monkeypatch, family):
    from transformers.integrations import deepspeed

    class Zero3:  # as much of the trainer's setting as transformers reads before it shards
        def is_zero3(self):
            return True

    def scores():
        arguments = f"pretrained={tmp_path}"
        with CaptionScorer(reader_args=arguments, allow_unfinished=True) as scorer:
            return [scorer.score([caption], [QUESTIONS]) for caption in ("red", "dog")]

    tiny.text_model(tmp_path, family)
    expected, while_running = scores(), set()
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    deepspeed.set_hf_deepspeed_config(_kept := Zero3())
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: while_running.add(deepspeed.is_deepspeed_zero3_enabled())
    ):
        assert scores() == expected
    assert (while_running, deepspeed.is_deepspeed_zero3_enabled()) == ({False}, True)


@pytest.mark.parametrize(
    ("captions", "questions", "message"),
    [
        ("red", [QUESTIONS], "takes two lists"),
        (["a", "b"], [QUESTIONS], "2 captions.*1 lists"),
        (["a", "b", "c"], QUESTIONS, r"questions\[0\] .*list"),
        (["a"], [[]], r"questions\[0\] .*list"),
        (["red"], [[QUESTIONS[0] | {"answer": 0}]], "not a number"),
        ([None], [QUESTIONS], r"captions\[0\].*NoneType"),
        (["a"], [[QUESTIONS[0] | {"answer": "pink"}]], "question 0.*'pink'"),
        (["a"], [[{"question": "Which?", "answer": "A"}]], "no choices"),
    ],
)
def test_bad_input_is_named(captions, questions, message):
    with pytest.raises(InputError, match=message):
        CaptionScorer(ScriptedLM()).score(captions, questions)


@pytest.mark.real_model
def test_true_captions_earn_more_than_empty_and_swapped_ones(reference_data):
    rows = read_lines(reference_data / "captionqa/questions.jsonl")
    by_id = json.loads((reference_data / "captionqa/captions.json").read_text())
    true, questions = [by_id[row["id"]] for row in rows], [row["questions"] for row in rows]
    with CaptionScorer(reader_args=f"pretrained={FLAN}") as scorer:
        earned = [Reward(scorer)(own, questions) for own in (true, [""] * 6, true[1:] + true[:1])]
    print([round(sum(own) / 6, 3) for own in earned])
    assert all(first > max(others) for first, *others in zip(*earned, strict=True))
