"""Compares the packed path's logits with the model's own forward pass, on the real device."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tellback.models.checkpoint.chat_format import ChatFormat
from tellback.models.packed import vision
from tellback.models.packed.decode import DecodeRules
from tellback.models.packed.network import ForwardPass, Network
from tellback.models.packed.prefill import Prefill
from tellback.models.packed.scheduler import BatchSizes, Scheduler, run_steps
from tellback.models.packed.tree import PromptGroup

# The largest distance between two rows of logits, as a share of their spread.
TOLERANCE = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.15}
_STEPS = 3  # one of prefill and two of decode
_OPENING = "Read the note. A red kite hangs over the grey harbour, where "
# The first two prompts share a caption, and the third shares only the opening with them.
_GROUPS = (
    ("two boats lie. What colour is the kite?", "two boats lie. Count the boats:"),
    ("it rains. Name the weather",),
)


def measure_error_on_text(lm: Any, network: Network, sizes: BatchSizes) -> float:
    """Returns the relative distance between packed and stock logits on a few fixed prompts."""
    prompts = [[lm.tokenizer.encode(_OPENING + end) for end in ends] for ends in _GROUPS]
    groups = [PromptGroup.from_text(None, tokens, [0] * len(tokens)) for tokens in prompts]
    sequences, packed = _run_packed(network, groups, sizes)
    # What follows a token cannot change its logits, so padding on the right needs no mask.
    inputs = {"input_ids": pad_sequence(sequences, batch_first=True).to(lm.device)}
    return _measure_distance(packed, _run_stock(lm, inputs, sequences))


def measure_error_on_image(
    lm: Any, network: Network, tower: vision.VisionTower, sizes: BatchSizes
) -> float:
    """Returns the relative distance between packed and stock logits on a synthetic image."""
    noise = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((168, 140))  # larger than one of Qwen's windows
    encoded = ChatFormat.from_model(lm).encode_sample(image)
    tokens, pictures = encoded["input_ids"][0].tolist(), vision.extract_pictures(lm, encoded)
    positions = [tower.compute_positions(tokens, pictures)]
    group = PromptGroup(None, [tokens], positions, [0], *tower.encode_groups([pictures]))
    sequences, packed = _run_packed(network, [group], sizes)
    for name, tensor in encoded.items():
        if name.endswith("type_ids"):  # the reply is text
            encoded[name] = torch.nn.functional.pad(tensor, (0, _STEPS - 1))
    encoded["input_ids"] = sequences[0][None]
    encoded["attention_mask"] = torch.ones_like(encoded["input_ids"])
    stock = _run_stock(lm, encoded.to(lm.device, lm.model.dtype), sequences)
    return _measure_distance(packed, stock)


@dataclass
class _LogitsRecorder:
    """Keeps each step's logits, and leads every reply on with one harmless token."""

    network: Network
    token: int
    steps: list[Tensor] = field(default_factory=list)

    def logits(self, step: ForwardPass) -> Tensor:
        """Records the network's logits, and returns fake ones that force the fixed token."""
        self.steps.append(logits := self.network.logits(step))
        forced = torch.zeros_like(logits)
        forced[:, self.token] = 1
        return forced


def _run_packed(
    network: Network, groups: Sequence[PromptGroup], sizes: BatchSizes
) -> tuple[list[Tensor], Tensor]:
    """Runs a few packed steps. Returns each token sequence, and prompts × steps × logits."""
    prefills = [Prefill(group, is_recurrent=network.is_recurrent) for group in groups]
    at_once = sum(len(prefill.tree) for prefill in prefills)
    sizes = replace(sizes, groups=len(groups), step=at_once, share_of_memory=None, drafts=0)
    scheduler = Scheduler(iter(prefills), sizes, DecodeRules(_STEPS, frozenset()), network.device)
    # A random model might go on with an image's token, which the stock pass would refuse.
    recording = _LogitsRecorder(network, token=groups[0].tokens[0][-1])
    list(run_steps(recording, scheduler))
    ranked = [p.group.tokens[index] for p in prefills for index in p.tree.order]
    sequences = [torch.tensor([*prompt, *[recording.token] * (_STEPS - 1)]) for prompt in ranked]
    return sequences, torch.stack(recording.steps, dim=1).cpu()


@torch.no_grad()
def _run_stock(lm: Any, inputs: Any, sequences: Sequence[Tensor]) -> Tensor:
    """Returns a plain forward pass's logits at the last few positions of each sequence."""
    logits = lm.model(**inputs, use_cache=False).logits
    ends = (rows[len(s) - _STEPS : len(s)] for rows, s in zip(logits, sequences, strict=True))
    return torch.stack(list(ends)).float().cpu()


def _measure_distance(packed: Tensor, stock: Tensor) -> float:
    """Returns the largest median relative distance between the logits, over prompts and steps.
    Medians ignore single rows, where rounding may have sent a token to another expert."""
    packed, stock = (logits - logits.mean(-1, keepdim=True) for logits in (packed, stock))
    distances = (packed - stock).norm(dim=-1) / stock.norm(dim=-1).clamp_min(1e-9)
    if not distances.isfinite().all():
        return float("inf")
    by_prompt, by_step = distances.median(dim=1).values, distances.median(dim=0).values
    return float(torch.cat([by_prompt, by_step]).max())
