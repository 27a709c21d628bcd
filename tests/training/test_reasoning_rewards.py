"""Reasoning earns nothing, also where the prompt opened it and training cut it off."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from datasets import Dataset

from support.models import ScriptedLM
from support.thinker import thinking_model
from support.training import QUESTIONS, careful
from tellback import CaptionScorer, InputError
from tellback.training import Reward, trl_reward, verl_reward

TRUE = "red cat two"
WHOLE, CUT_OFF = f"blue dog four</think>{TRUE}", TRUE
CHAT = [{"role": "user", "content": "Describe it."}]
PLAIN, SPECIAL = ("<think>", "</think>"), ("[THINK]", "[/THINK]")
OFF = {"enable_thinking": False}


@pytest.fixture
def scorer():
    return CaptionScorer(ScriptedLM(careful))


def thinker(folder, marks, *, sees=False):
    end = "{}{{% if enable_thinking is false %}}{}{{% endif %}}".format(*marks)
    return thinking_model(folder / "model", sees=sees, marks=marks, prompt_end=end)


@pytest.mark.parametrize(
    ("marks", "sees", "tokens", "switch", "earned"),
    [
        # The model thinks "Let me take a look. A fits badly", and says "B is right, as anyone…".
        (PLAIN, False, 6, None, 0),
        (PLAIN, True, 6, None, 0),
        (PLAIN, False, 20, None, 1),
        (PLAIN, False, 3, OFF, 1),
        (SPECIAL, False, 6, None, 0),
        (SPECIAL, False, 20, None, 1),
    ],
)
def test_trls_trainer_rewards_only_the_caption(
    scorer, tmp_path, marks, sees, tokens, switch, earned
):
    from trl import GRPOConfig, GRPOTrainer

    question = {"question": "Which word?", "choices": ["take", "is"], "answer": "is"}
    settings = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    settings |= {"max_completion_length": tokens, "chat_template_kwargs": switch, "top_k": 1}
    trainer = GRPOTrainer(
        str(thinker(tmp_path, marks, sees=sees)),
        reward_funcs=trl_reward(scorer),
        args=GRPOConfig(str(tmp_path / "out"), logging_steps=1, **settings),
        train_dataset=Dataset.from_list([{"prompt": CHAT, "questions": [question]}]),
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["reward"], logged["caption/only_reasoning"]) == (earned, 1 - earned)


@pytest.mark.parametrize(
    ("prompt", "earned"),
    [
        ("Describe it.\nassistant\n<think>\n", [1, 0]),
        ("Describe it.\nassistant\n<think></think>", [1, 1]),
        ([*CHAT, {"role": "assistant", "content": "<think>"}], [1, 0]),
    ],
)
def test_a_prompt_may_show_that_it_opens_reasoning(scorer, prompt, earned):
    reward = trl_reward(scorer)
    for completion, value in zip([CUT_OFF, WHOLE], reversed(earned), strict=True):
        assert reward([prompt], [completion], questions=[QUESTIONS]) == [value]


def test_without_a_template_a_whole_completion_shows_it(scorer, caplog):
    reward = trl_reward(scorer)
    assert reward([CHAT] * 2, [CUT_OFF, WHOLE], questions=[QUESTIONS] * 2) == [0, 1]
    assert reward([CHAT], [CUT_OFF], questions=[QUESTIONS]) == [0]
    assert caplog.text.count("starts_in_reasoning") == 1
    tagged = [TRUE, f"<think>{WHOLE}"]
    assert trl_reward(scorer)([CHAT] * 2, tagged, questions=[QUESTIONS] * 2) == [1, 1]


def test_a_parsed_completion_keeps_its_caption(scorer):
    completions = [[{"content": content, "reasoning_content": TRUE}] for content in (TRUE, "")]
    reward = trl_reward(scorer, starts_in_reasoning=True)
    assert reward([CHAT] * 2, completions, questions=[QUESTIONS] * 2) == [1, 0]


def test_a_loop_of_ones_own_says_so_itself(scorer):
    reward = Reward(scorer, starts_in_reasoning=True, length_penalty=0.1)
    assert reward([WHOLE, CUT_OFF], [QUESTIONS] * 2) == pytest.approx([0.7, 0])


class Manager:
    """Calls a reward function as verl 0.9's managers do: from a closure, in another thread."""

    __module__ = "verl.experimental.reward_loop"

    def __init__(self, folder, compute_score, switch=None):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.config = {"data": {"apply_chat_template_kwargs": switch}}
        self.compute_score = compute_score

    def reward(self, text):
        named = {"data_source": "", "solution_str": text, "ground_truth": json.dumps(QUESTIONS)}
        with ThreadPoolExecutor() as pool:
            extra = {"raw_prompt": CHAT}
            return pool.submit(lambda: self.compute_score(**named, extra_info=extra)).result()


@pytest.mark.parametrize(("switch", "earned"), [(None, [0, 1]), (OFF, [1, 1])])
def test_verls_template_is_found_on_its_manager(scorer, tmp_path, switch, earned):
    manager = Manager(thinker(tmp_path, PLAIN), verl_reward(scorer), switch)
    assert [manager.reward(text) for text in (CUT_OFF, WHOLE)] == earned


def test_markers_that_verl_drops_are_refused(scorer, tmp_path):
    folder = thinker(tmp_path, SPECIAL)
    with pytest.raises(InputError, match=r"\[THINK\], \[/THINK\]"):
        Manager(folder, verl_reward(scorer)).reward(TRUE)
    assert Manager(folder, verl_reward(scorer), OFF).reward(TRUE) == 1
