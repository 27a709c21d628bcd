"""Rotary positions, without the copies that transformers makes to swap a head's halves."""

from torch import Tensor


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    output, half = heads * cos, heads.shape[-1] // 2
    output[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-1)
    output[..., half:].addcmul_(heads[..., :half], sin[..., half:])
    return output
