"""Caption scores inside a training loop. No trainer is imported until it is used."""

from typing import TYPE_CHECKING, Any

from tellback.training.rewards import Reward, trl_reward, verl_reward
from tellback.training.scorer import CaptionScore, CaptionScorer

if TYPE_CHECKING:
    from tellback.training.callback import BenchmarkCallback

__all__ = [
    "BenchmarkCallback",
    "CaptionScore",
    "CaptionScorer",
    "Reward",
    "trl_reward",
    "verl_reward",
]


def __getattr__(name: str) -> Any:
    """Imports `BenchmarkCallback` on first use, since it needs transformers' Trainer."""
    if name != "BenchmarkCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tellback.training.callback import BenchmarkCallback

    return BenchmarkCallback
