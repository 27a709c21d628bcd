"""The next token of every reply at once, on the device."""

from dataclasses import dataclass

import torch
import transformers
from torch import Tensor

# The constants of the SplitMix64 generator, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXING = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))
_RANDOM_BITS = 23  # with a half added, float32 still holds them exactly


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def narrowed(self, logits: Tensor) -> Tensor:
        """By transformers' own filters, in its order."""
        logits = logits / self.temperature
        if self.top_k:
            logits = transformers.TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p is not None and self.top_p < 1:
            logits = transformers.TopPLogitsWarper(self.top_p)(None, logits)
        if self.min_p:
            logits = transformers.MinPLogitsWarper(self.min_p)(None, logits)
        return logits


@dataclass(frozen=True)
class Rules:
    most_tokens: int
    ending_tokens: frozenset[int]
    repetition_penalty: float = 1.0
    sampling: Sampling | None = None
    watched_tokens: tuple[int, ...] = ()  # whose log-probabilities to keep, instead of replying


def choose(logits: Tensor, rules: Rules, used: Tensor, seeds: Tensor, depths: Tensor) -> Tensor:
    """`used` lists the tokens that each prompt and reply already holds. `logits` is overwritten."""
    if (penalty := rules.repetition_penalty) != 1:
        own = logits.gather(1, used)
        pick = torch.minimum if penalty > 1 else torch.maximum  # of the two, by the logit's sign
        logits.scatter_(1, used, pick(own * penalty, own / penalty))
    if rules.sampling is not None:
        logits = rules.sampling.narrowed(logits) + _gumbel_noise(seeds, depths, logits.shape[1])
    # On a CPU, NumPy's is several times as fast.
    return (
        torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
    )


def _gumbel_noise(seeds: Tensor, depths: Tensor, tokens: int) -> Tensor:
    """The largest logit after adding this is a fair sample. The noise is worked out from a
    request's seed and the token's place, so no other request can change it."""
    counters = depths[:, None] * tokens + torch.arange(tokens, device=seeds.device)
    bits = counters.mul_(_INCREMENT).add_(seeds[:, None])
    for shift, factor in _MIXING:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(factor)
    uniform = (_shifted(bits, 64 - _RANDOM_BITS).float() + 0.5) / (1 << _RANDOM_BITS)
    return uniform.log_().neg_().log_().neg_()


def _shifted(bits: Tensor, count: int) -> Tensor:
    """To the right, without the copies of the sign that torch shifts in."""
    return (bits >> count).bitwise_and_((1 << (64 - count)) - 1)
