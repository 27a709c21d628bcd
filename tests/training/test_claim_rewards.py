"""Single captions against claims, references and open questions."""

import json

import pytest

import tellback
from support.claims import read
from support.models import ScriptedLM
from tellback import InputError
from tellback.training import Reward, trl_reward, verl_reward

CLAIMS = ["colour is red.", "shape is square."]
REFERENCE = "colour is red. shape is square. size is small."
ROW = {"claims": CLAIMS, "reference": REFERENCE}
TRUE = "colour is red. shape is square."
PADDED = f"{TRUE} size is huge. mood is calm."


@pytest.fixture
def scorer():
    with tellback.CaptionScorer(ScriptedLM(read), benchmark="claims") as held:
        yield held


def test_a_caption_is_scored_on_the_claims_and_on_its_own(scorer):
    plain, padded, empty = scorer.score(["colour is blue.", PADDED, ""], [CLAIMS, ROW, ROW])
    assert (plain["picks"], plain["wrong"]) == (["contradicted", "unmentioned"], 0.5)
    assert "invented" not in plain
    names = ("score", "invented", "unverified", "claims")
    assert [[score[name] for name in names] for score in (padded, empty)] == [
        [1, 0.25, 0.25, 4],
        [0, 0, 0, 0],
    ]
    with pytest.raises(InputError, match="more claims"):
        scorer.score([TRUE], [[]])


def test_the_rewards_charge_for_invention(scorer):
    assert Reward(scorer)([TRUE, PADDED, PADDED], [ROW] * 3) == [1, 0.75, 0.75]
    assert Reward(scorer, unverified_penalty=1)([PADDED], [{"reference": REFERENCE}]) == [-0.5]
    assert verl_reward(scorer, invention_penalty=2)("set", PADDED, json.dumps(ROW)) == 0.5
    logged = {}
    columns = {"claims": [CLAIMS] * 2, "reference": [REFERENCE, None]}
    reward = trl_reward(scorer, starts_in_reasoning=False)
    assert reward(completions=[PADDED] * 2, log_metric=logged.__setitem__, **columns) == [0.75, 1]
    assert logged["caption/invented"] == 0.25
    with pytest.raises(InputError, match=r"'references'.*'reference'"):
        reward(completions=[PADDED], claims=[CLAIMS], references=[REFERENCE])
    with pytest.raises(InputError, match=r"'cliams'.*'claims'"):
        reward(completions=[PADDED], cliams=[CLAIMS], reference=[REFERENCE])


def test_a_caption_gains_nothing_by_foiling_the_list():
    def foiled(seen):
        return "".join(f"a{n} is b.\n" for n in range(99)) if "List" in seen.text else read(seen)

    scorer = tellback.CaptionScorer(ScriptedLM(foiled), benchmark="claims", allow_unfinished=True)
    assert scorer.score([PADDED], [ROW])[0]["invented"] is None
    assert Reward(scorer)([PADDED], [ROW]) == [0]


def test_open_questions_score_a_caption_too():
    asked = [{"question": f"Which {thing}?", "answer": "red"} for thing in ("colour", "size")]
    (score,) = tellback.CaptionScorer(ScriptedLM(read), benchmark="answers").score([TRUE], [asked])
    assert (score["acc"], score["cannot"], score["picks"]) == (0.5, 0.5, ["red", "unknown"])
