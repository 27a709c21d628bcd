"""Greedy decoding of groups of prompts. A finished group's place is taken by the next at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tellback.models.packed.attention import SlotPool, Step, packing
from tellback.models.packed.group import Group, Piece


@dataclass(frozen=True)
class Sizes:
    groups: int  # in flight
    prompts: int  # in a group
    step: int  # prompt tokens in one forward pass
    block: int  # tokens in one attention call

    def halved(self) -> "Sizes | None":
        if self.groups > 1:
            return Sizes(self.groups // 2, self.prompts, self.step, self.block)
        if self.prompts > 1:
            return Sizes(1, self.prompts // 2, max(64, self.step // 2), self.block)
        return None


@dataclass(frozen=True)
class Rules:
    most_tokens: int
    ending_tokens: frozenset[int]
    repetition_penalty: float = 1.0
    watched_tokens: Sequence[int] = ()  # whose log-probabilities to keep, instead of replying


def decode(
    model: Any, waiting: Iterator[Group], sizes: Sizes, rules: Rules
) -> Iterator[list[Group]]:
    """Yield the groups that each step finishes."""
    pool = SlotPool()
    active: list[Group] = []
    while True:
        parts: list[tuple[Group, Piece]] = []
        rows = 0
        # Replies under way ride along with the next prompts' tokens, at little extra cost.
        for group in (group for group in active if not group.unread):
            parts.append((group, group.extend(pool, rows)))
            rows += len(parts[-1][1].tokens)
        batches = [[view for _, piece in parts for view in piece.views]] if parts else []
        full = rows + sizes.step
        while rows < full and (reading := _next_to_read(active, waiting, sizes)):
            parts.append((reading, reading.read(pool, full - rows, rows, sizes.block)))
            batches += [[view] for view in parts[-1][1].views]
            rows += len(parts[-1][1].tokens)
        if not parts:
            return
        pieces = [piece for _, piece in parts]
        logits = _forward(model, pieces, Step(pool, torch.cat([p.slots for p in pieces]), batches))
        _choose(logits, [(g, index) for g, piece in parts for _, index in piece.wanted], rules)
        if finished := [group for group in active if not group.open]:
            active = [group for group in active if group.open]
            for group in finished:
                pool.give_back(group.slots)
            yield finished


def _next_to_read(active: list[Group], waiting: Iterator[Group], sizes: Sizes) -> Group | None:
    if active and active[-1].unread:
        return active[-1]
    if len(active) < sizes.groups and (group := next(waiting, None)):
        active.append(group)
        return group
    return None


@torch.inference_mode()
def _forward(model: Any, pieces: Sequence[Piece], step: Step) -> Tensor:
    """The logits of the wanted rows alone."""
    table = model.get_input_embeddings()
    embeddings = table(torch.cat([piece.tokens for piece in pieces]).to(table.weight.device))
    positions = torch.cat([piece.positions for piece in pieces], dim=1).to(embeddings.device)
    wanted = torch.tensor([row for p in pieces for row, _ in p.wanted], dtype=torch.long)
    extras = _insert_images(embeddings, pieces)
    with packing(model.get_decoder(), wanted):
        hidden = model.get_decoder()(
            inputs_embeds=embeddings[None],
            position_ids=positions if len(positions) == 1 else positions[:, None],
            use_cache=False,
            step=step,
            **extras,
        ).last_hidden_state[0]
    logits: Tensor = model.get_output_embeddings()(hidden[wanted.to(hidden.device)])
    return logits.float()


def _insert_images(embeddings: Tensor, pieces: Sequence[Piece]) -> dict[str, Any]:
    """Put image features in their rows. Returns what Qwen3-VL needs to add its deeper ones."""
    rows = [piece.image_rows for piece in pieces if piece.image_rows is not None]
    if not sum(map(len, rows)):
        return {}
    features = torch.cat([p.image_features for p in pieces if p.image_features is not None])
    is_image = torch.zeros(len(embeddings), dtype=torch.bool).index_fill(0, torch.cat(rows), True)
    first, *deeper = features.to(embeddings).unbind(1)
    embeddings[is_image.to(embeddings.device)] = first
    return {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": deeper} if deeper else {}


@torch.inference_mode()
def _choose(logits: Tensor, owners: Sequence[tuple[Group, int]], rules: Rules) -> None:
    if rules.watched_tokens:
        watched = logits.log_softmax(dim=1)[:, list(rules.watched_tokens)].cpu()
        for (group, index), row in zip(owners, watched, strict=True):
            group.watched[index] = row
            group.open.remove(index)
        return
    if (penalty := rules.repetition_penalty) != 1:
        for (group, index), row in zip(owners, logits, strict=True):
            used = torch.tensor(group.prompts.tokens[index] + group.replies[index]).to(row.device)
            row[used] = torch.where(row[used] < 0, row[used] * penalty, row[used] / penalty)
    for (group, index), token in zip(owners, logits.argmax(dim=1).tolist(), strict=True):
        group.replies[index].append(token)
        if token in rules.ending_tokens or len(group.replies[index]) == rules.most_tokens:
            group.open.remove(index)
