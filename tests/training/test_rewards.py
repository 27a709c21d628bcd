import json
import sys
from subprocess import run
from types import SimpleNamespace

import pytest

from support.models import ScriptedLM
from support.training import QUESTIONS, careful
from tellback import CaptionScorer, InputError
from tellback.training import Reward, trl_reward, verl_reward

TRUE, SILENT, FALSE = "red cat two", "nothing at all", "blue dog four"


@pytest.fixture
def scorer():
    return CaptionScorer(ScriptedLM(careful))


def test_the_default_ranks_true_above_silent_above_false(scorer):
    captions, questions = [TRUE, SILENT, FALSE, "red dog"], [QUESTIONS] * 4
    assert Reward(scorer)(captions, questions) == [1, 0, -1, 0]
    assert Reward(scorer, "acc")(captions, questions) == [1, 0, 0, 1 / 3]


def test_only_the_captions_own_words_beyond_the_free_ones_are_penalised(scorer):
    reward = Reward(scorer, length_penalty=0.1, free_words=4)
    captions = [TRUE, f"{TRUE} and so on", f"<think>{'hm ' * 50}</think>{TRUE}", "<think>red cat"]
    assert reward(captions, [QUESTIONS] * 4) == pytest.approx([1, 0.8, 1, 0])


def test_trl_calls_it_by_keyword_with_text_or_messages(scorer):
    completions = [
        TRUE,
        [{"role": "assistant", "content": FALSE}],
        [{"role": "assistant", "content": [{"type": "text", "text": TRUE}]}],
        [{"role": "assistant", "content": None, "reasoning_content": TRUE}],
    ]
    logged, reward = {}, trl_reward(scorer, column="qa")
    columns = {"qa": [QUESTIONS] * 4, "log_metric": logged.__setitem__, "completion_ids": None}
    assert reward(prompts=[""] * 4, completions=completions, **columns) == [1, -1, 1, 0]
    assert (logged["caption/acc"], logged["caption/wrong"]) == (0.5, 0.25)
    assert logged["caption/only_reasoning"] == 0.25
    with pytest.raises(InputError, match=r"'qa'.*questions"):
        reward(prompts=[""], completions=[TRUE], questions=[QUESTIONS])


def test_each_step_asks_its_own_sample_of_all_its_candidates(scorer):
    reward, given = trl_reward(scorer, sample=1), {"questions": [QUESTIONS] * 2}
    earned = {
        tuple(
            reward(
                [], ["red dog", "dog red"], **given, trainer_state=SimpleNamespace(global_step=n)
            )
        )
        for n in range(20)
    }
    assert earned == {(1, 1), (0, 0), (-1, -1)}


def test_verl_calls_it_for_one_sample(scorer):
    compute_score = verl_reward(scorer)
    assert compute_score("captions", TRUE, QUESTIONS) == 1
    named = {"data_source": "captions", "solution_str": FALSE, "extra_info": {}}
    assert (
        compute_score(**named, ground_truth=json.dumps(QUESTIONS), reward_router_address=None) == -1
    )


def test_no_trainer_is_imported_until_it_is_used():
    code = "import sys, tellback.training; print({'torch', 'transformers', 'trl'} & {*sys.modules})"
    assert run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
