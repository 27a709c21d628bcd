"""Reward functions from caption scores, with the signatures that TRL and verl call."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from statistics import fmean
from typing import Any, Literal, get_args

from tellback.training.completions import CaptionExtractor, Turns
from tellback.training.questions import Questions
from tellback.training.scorer import CaptionScore, CaptionScorer, strip_reasoning
from tellback.utils.errors import InputError, excerpt, join_few, unknown_name_error

RewardMetric = Literal["net", "acc", "score"]
_Logged = Literal["acc", "cannot", "wrong", "unparsed", "only_reasoning"]
_LOGGED: tuple[_Logged, ...] = get_args(_Logged)


@dataclass(frozen=True)
class Reward:
    """A reward function of captions and their questions.

    The metric `net` is the share of right answers minus the share of wrong ones. It ranks a true
    caption above a silent one, and a silent one above a false one, which the other two do not
    ensure.
    """

    scorer: CaptionScorer
    metric: RewardMetric = "net"
    sample: int | None = None  # of each caption's questions
    seed: int = 0
    length_penalty: float = 0.0  # for each word beyond the free ones
    free_words: int = 0
    # Whether the prompt opens the model's reasoning. None detects it under TRL and verl.
    starts_in_reasoning: bool | None = None
    # For the shares of a caption's own claims that its reference contradicts, and does not mention.
    invention_penalty: float = 1.0
    unverified_penalty: float = 0.0

    def __post_init__(self) -> None:
        """Raises InputError for a wrong scorer or metric, or a negative penalty or word count."""
        if not isinstance(self.scorer, CaptionScorer):
            raise InputError(
                f"A reward needs a tellback.CaptionScorer, not {excerpt(self.scorer)}."
            )
        if self.metric not in get_args(RewardMetric):
            raise unknown_name_error("reward metric", self.metric, get_args(RewardMetric))
        if not (self.length_penalty >= 0 and self.free_words >= 0):
            raise InputError("length_penalty and free_words must be 0 or more.")
        if not (self.invention_penalty >= 0 and self.unverified_penalty >= 0):
            raise InputError("invention_penalty and unverified_penalty must be 0 or more.")

    def __call__(
        self, captions: Sequence[str], questions: Iterable[Questions], step: int = 0
    ) -> list[float]:
        """Returns each caption's reward. `step` seeds the question sample and the option order."""
        if self.starts_in_reasoning and not isinstance(captions, str):
            captions = [strip_reasoning(caption, opened=True) for caption in captions]
        return list(map(self.value, captions, self.scores(captions, questions, step)))

    def scores(
        self, captions: Sequence[str], questions: Iterable[Questions], step: int
    ) -> list[CaptionScore]:
        """Returns each caption's score, on the sample of questions for this training step."""
        seed = (self.seed << 32) + step
        return self.scorer.score(captions, questions, sample=self.sample, seed=seed)

    def value(self, caption: str, score: CaptionScore) -> float:
        """Returns one caption's reward: its metric minus the invention and length penalties."""
        earned = score["acc"] - score["wrong"] if self.metric == "net" else score[self.metric]
        invented, unverified = score.get("invented", 0.0), score.get("unverified", 0.0)
        if invented is None or unverified is None:  # or a caption could gain by foiling the reader
            earned -= max(self.invention_penalty, self.unverified_penalty)
        else:
            earned -= self.invention_penalty * invented + self.unverified_penalty * unverified
        words = len(strip_reasoning(caption).split())
        return earned - self.length_penalty * max(0, words - self.free_words)


def trl_reward(
    scorer: CaptionScorer, *, column: str = "questions", **settings: Any
) -> Callable[..., list[float]]:
    """Returns a reward function for `reward_funcs` of TRL's trainers. The data set's `column` has
    each row's questions; for claims the default is `claims`. The other settings are `Reward`'s."""
    reward = Reward(scorer, **settings)
    (main_column, *other_columns), has_custom_column = scorer.columns, column != "questions"
    names = dict(
        zip(
            scorer.columns,
            [column if has_custom_column else main_column, *other_columns],
            strict=True,
        )
    )
    extractor = CaptionExtractor(reward.starts_in_reasoning)

    def caption_reward(
        prompts: Sequence[Turns] | None = None, completions: Sequence[Turns] = (), **columns: Any
    ) -> list[float]:
        """Returns each completion's reward, and logs the mean shares through TRL's `log_metric`."""
        values = {name: columns[source] for name, source in names.items() if source in columns}
        if not values or (has_custom_column and main_column not in values):
            raise InputError(
                f"The reward got no column '{names[main_column]}', only {join_few(columns, 12)}. "
                f"Name the {main_column}' column with column=, and keep "
                "remove_unused_columns=False."
            )
        # Pass on any similarly named column, so that the scorer reports the misspelling.
        for name in (name for name in names if name not in values):
            values |= {
                similar: columns[similar] for similar in get_close_matches(name, columns, 1, 0.8)
            }
        rows = [
            dict(zip(values, cells, strict=True)) for cells in zip(*values.values(), strict=True)
        ]
        captions = extractor.from_trl(prompts, completions, columns)
        step = getattr(columns.get("trainer_state"), "global_step", 0)
        scores = reward.scores(captions, rows if other_columns else values[main_column], step)
        if scores and "log_metric" in columns:
            for name in _LOGGED:
                columns["log_metric"](f"caption/{name}", fmean(score[name] for score in scores))
            if invented := [x for score in scores if (x := score.get("invented")) is not None]:
                columns["log_metric"]("caption/invented", fmean(invented))
        return list(map(reward.value, captions, scores))

    return caption_reward


def verl_reward(scorer: CaptionScorer, **settings: Any) -> Callable[..., float]:
    """Returns a function for verl's `reward.custom_reward_function`. A row's `ground_truth` has its
    questions. The settings are those of `Reward`."""
    reward = Reward(scorer, **settings)
    extractor = CaptionExtractor(reward.starts_in_reasoning)

    def compute_score(
        data_source: object,
        solution_str: str,
        ground_truth: Questions,
        extra_info: object = None,
        **_: Any,
    ) -> float:
        """Returns the reward of one completion, `solution_str`, on the questions in
        `ground_truth`."""
        caption = extractor.from_verl(solution_str, extra_info)
        return reward.value(caption, reward.scores([caption], [ground_truth], step=0)[0])

    return compute_score
