"""A caption's score as a reward, in the shapes that TRL and verl call."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from statistics import fmean
from typing import Any, Literal, get_args

from tellback.training.completions import CaptionFinder, Turns
from tellback.training.questions import Questions
from tellback.training.scorer import CaptionScore, CaptionScorer, without_reasoning
from tellback.utils.errors import InputError, excerpt, first_few, unknown

RewardMetric = Literal["net", "acc", "score"]
_Logged = Literal["acc", "cannot", "wrong", "unparsed", "only_reasoning"]
_LOGGED: tuple[_Logged, ...] = get_args(_Logged)


@dataclass(frozen=True)
class Reward:
    """`net` is the share of right answers minus that of wrong ones. So a true caption ranks above
    a silent one, and that above a false one, which the other two metrics do not ensure."""

    scorer: CaptionScorer
    metric: RewardMetric = "net"
    sample: int | None = None  # of each caption's questions
    seed: int = 0
    length_penalty: float = 0.0  # for each word beyond the free ones
    free_words: int = 0
    # Whether the prompt opens the model's reasoning. With None, TRL and verl are asked.
    starts_in_reasoning: bool | None = None
    # For the shares of a caption's own claims that its reference contradicts, and does not mention.
    invention_penalty: float = 1.0
    unverified_penalty: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.scorer, CaptionScorer):
            raise InputError(
                f"A reward needs a tellback.CaptionScorer, not {excerpt(self.scorer)}."
            )
        if self.metric not in get_args(RewardMetric):
            raise unknown("reward metric", self.metric, get_args(RewardMetric))
        if not (self.length_penalty >= 0 and self.free_words >= 0):
            raise InputError("length_penalty and free_words must be 0 or more.")
        if not (self.invention_penalty >= 0 and self.unverified_penalty >= 0):
            raise InputError("invention_penalty and unverified_penalty must be 0 or more.")

    def __call__(
        self, captions: Sequence[str], questions: Iterable[Questions], step: int = 0
    ) -> list[float]:
        """Each step has its own sample of the questions, and its own order of options."""
        if self.starts_in_reasoning and not isinstance(captions, str):
            captions = [without_reasoning(caption, opened=True) for caption in captions]
        return list(map(self.value, captions, self.scores(captions, questions, step)))

    def scores(
        self, captions: Sequence[str], questions: Iterable[Questions], step: int
    ) -> list[CaptionScore]:
        seed = (self.seed << 32) + step
        return self.scorer.score(captions, questions, sample=self.sample, seed=seed)

    def value(self, caption: str, score: CaptionScore) -> float:
        earned = score["acc"] - score["wrong"] if self.metric == "net" else score[self.metric]
        invented, unverified = score.get("invented", 0.0), score.get("unverified", 0.0)
        if invented is None or unverified is None:  # or a caption could gain by foiling the reader
            earned -= max(self.invention_penalty, self.unverified_penalty)
        else:
            earned -= self.invention_penalty * invented + self.unverified_penalty * unverified
        words = len(without_reasoning(caption).split())
        return earned - self.length_penalty * max(0, words - self.free_words)


def trl_reward(
    scorer: CaptionScorer, *, column: str = "questions", **settings: Any
) -> Callable[..., list[float]]:
    """For `reward_funcs` of TRL's trainers. The data set's `column` has each row's questions.
    For claims, it is `claims` by default. The other settings are those of `Reward`."""
    reward = Reward(scorer, **settings)
    (listed, *further), is_named = scorer.columns, column != "questions"
    wanted = dict(zip(scorer.columns, [column if is_named else listed, *further], strict=True))
    finder = CaptionFinder(reward.starts_in_reasoning)

    def caption_reward(
        prompts: Sequence[Turns] | None = None, completions: Sequence[Turns] = (), **columns: Any
    ) -> list[float]:
        found = {name: columns[own] for name, own in wanted.items() if own in columns}
        if not found or (is_named and listed not in found):
            raise InputError(
                f"The reward got no column '{wanted[listed]}', only {first_few(columns, 12)}. Name "
                f"the {listed}' column with column=, and keep remove_unused_columns=False."
            )
        for name in (name for name in wanted if name not in found):  # the scorer then names it
            found |= {alike: columns[alike] for alike in get_close_matches(name, columns, 1, 0.8)}
        rows = [dict(zip(found, cells, strict=True)) for cells in zip(*found.values(), strict=True)]
        captions = finder.from_trl(prompts, completions, columns)
        step = getattr(columns.get("trainer_state"), "global_step", 0)
        scores = reward.scores(captions, rows if further else found[listed], step)
        for name in _LOGGED if scores and "log_metric" in columns else ():
            columns["log_metric"](f"caption/{name}", fmean(score[name] for score in scores))
        invented = [share for score in scores if (share := score.get("invented")) is not None]
        if invented and "log_metric" in columns:
            columns["log_metric"]("caption/invented", fmean(invented))
        return list(map(reward.value, captions, scores))

    return caption_reward


def verl_reward(scorer: CaptionScorer, **settings: Any) -> Callable[..., float]:
    """For verl's `reward.custom_reward_function`. A row's `ground_truth` has its questions. The
    settings are those of `Reward`."""
    reward = Reward(scorer, **settings)
    finder = CaptionFinder(reward.starts_in_reasoning)

    def compute_score(
        data_source: object,
        solution_str: str,
        ground_truth: Questions,
        extra_info: object = None,
        **_: Any,
    ) -> float:
        caption = finder.from_verl(solution_str, extra_info)
        return reward.value(caption, reward.scores([caption], [ground_truth], step=0)[0])

    return compute_score
