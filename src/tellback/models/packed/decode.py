"""Decode: chooses the next tokens of all unfinished replies at once, as arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from tellback.models.packed import recurrent
from tellback.models.packed.attention import ALIGNMENT, AttentionView, Layer
from tellback.models.packed.cache import Bucket, Entries, KVCache
from tellback.models.packed.device import upload
from tellback.models.packed.drafts import NO_TOKEN, Drafter
from tellback.models.packed.prefill import Prefill
from tellback.models.packed.recurrent import State
from tellback.models.packed.tree import Ints, PromptGroup

# The constants of the SplitMix64 generator, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXING = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))
_RANDOM_BITS = 23  # with a half added, float32 still holds them exactly
# The columns from the depth onwards grow with each token.
_LANE, _PROMPT, _TOKEN, _SEED, _RANK, _DEPTH, _POSITION, _SEEN_COUNT = _COLUMNS = range(8)


class LogitsNotFiniteError(ArithmeticError):
    def __init__(self, lanes: list[int]) -> None:
        """Records the lanes (prompt groups) whose logits are NaN or infinite."""
        super().__init__("its logits are not finite")
        self.lanes = lanes


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def filter_logits(self, logits: Tensor) -> Tensor:
        """Applies temperature, top-k, top-p and min-p, in the order that transformers does."""
        logits = logits / self.temperature
        if self.top_k:
            logits = transformers.TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p is not None and self.top_p < 1:
            logits = transformers.TopPLogitsWarper(self.top_p)(None, logits)
        if self.min_p:
            logits = transformers.MinPLogitsWarper(self.min_p)(None, logits)
        return logits


@dataclass(frozen=True)
class DecodeRules:
    most_tokens: int
    ending_tokens: frozenset[int]
    repetition_penalty: float = 1.0
    sampler: Sampler | None = None
    top_logprobs: int = 0  # keep the log-probabilities of so many tokens at each step


def choose_tokens(
    logits: Tensor, rules: DecodeRules, seen: Tensor, seeds: Tensor, depths: Tensor
) -> Tensor:
    """Picks each row's next token, penalising the `seen` tokens. Overwrites `logits`."""
    if (penalty := rules.repetition_penalty) != 1:
        scores = logits.gather(1, seen)
        pick = torch.minimum if penalty > 1 else torch.maximum  # covers both signs of a logit
        logits.scatter_(1, seen, pick(scores * penalty, scores / penalty))
    if rules.sampler is not None:
        noise = _generate_gumbel_noise(seeds, depths, logits.shape[1])
        logits = rules.sampler.filter_logits(logits) + noise
    if logits.is_cpu:  # where NumPy's argmax is several times as fast
        return torch.from_numpy(logits.numpy().argmax(axis=1))
    return logits.argmax(dim=1)


def _generate_gumbel_noise(seeds: Tensor, depths: Tensor, tokens: int) -> Tensor:
    """Returns noise whose sum with the logits has a fair sample as its argmax. It depends only on
    each request's seed and depth, so batching cannot change it."""
    counters = depths[:, None] * tokens + torch.arange(tokens, device=seeds.device)
    bits = counters.mul_(_INCREMENT).add_(seeds[:, None])
    for shift, factor in _MIXING:
        bits.bitwise_xor_(_shift_right_unsigned(bits, shift)).mul_(factor)
    uniform = (_shift_right_unsigned(bits, 64 - _RANDOM_BITS).float() + 0.5) / (1 << _RANDOM_BITS)
    return uniform.log_().neg_().log_().neg_()


def _shift_right_unsigned(bits: Tensor, count: int) -> Tensor:
    return (bits >> count).bitwise_and_((1 << (64 - count)) - 1)


class ActiveReplies:
    """The unfinished replies. Each is a row, and the rows of one lane are adjacent."""

    def __init__(self, rules: DecodeRules, cache: KVCache, max_draft_tokens: int) -> None:
        """Creates empty arrays for the tokens, drafts and states of replies being decoded."""
        self._rules, self._cache, self._device = rules, cache, cache.device
        self._endings, lanes = np.array(sorted(rules.ending_tokens)), len(cache.used)
        # A penalty would have to follow each draft, and it keeps a reply from copying anyway.
        self._drafter = Drafter(lanes, max_draft_tokens if rules.repetition_penalty == 1 else 0)
        # On the device: each row's tokens so far, and its states.
        self._seen = torch.empty(0, 1, dtype=torch.long, device=self._device)
        self.states: dict[int, State] = {}
        # On the host: each row's last token, its place and its draft, and each reply so far.
        self._columns = np.empty((len(_COLUMNS), 0), dtype=np.int64)
        self._drafts: Ints = np.empty((0, 0), dtype=np.int64)
        self._generated = np.zeros((lanes, 1, 1), dtype=np.int32)
        self._lengths = np.zeros((lanes, 1), dtype=np.int64)
        # By lane, and then by the prompt and the depth of the token that they follow.
        self._logprobs: dict[int, dict[tuple[int, int], dict[int, float]]] = {}

    def __len__(self) -> int:
        return self._columns.shape[1]

    def add_group(self, prefill: Prefill, vocabulary: int) -> None:
        """Starts a reply for each prompt of a group whose prefill has finished."""
        group, order = prefill.group, prefill.tree.order
        columns = np.zeros((len(_COLUMNS), len(order)), dtype=np.int64)
        columns[_LANE], columns[_PROMPT] = prefill.lane, order
        columns[_POSITION] = [group.positions[index].max() for index in order]
        columns[_RANK], columns[_DEPTH] = np.arange(len(order)), prefill.tree.lengths - 1
        columns[_SEED] = [group.seeds[index] for index in order]
        if self._rules.repetition_penalty != 1:
            prompts = [group.tokens[index] for index in order]
            columns[_SEEN_COUNT] = self._add_seen_tokens(prompts, vocabulary)
        self._columns = np.concatenate([self._columns, columns], axis=1)
        self._drafts = np.pad(self._drafts, [(0, len(order)), (0, 0)], constant_values=NO_TOKEN)
        # A wrong draft can be taken back only from the end of a lane, and never from a state.
        can_draft = len(order) == 1 and not prefill.is_recurrent and group.images is None
        self._drafter.begin(prefill.lane, group.tokens[0] if can_draft else None)
        for layer, state in prefill.leaf_states.items():
            self.states[layer] = recurrent.concat_states(self.states.get(layer, ()), state)
        if (lacking := len(order) - self._lengths.shape[1]) > 0:
            self._generated = np.pad(self._generated, [(0, 0), (0, lacking), (0, 0)])
            self._lengths = np.pad(self._lengths, [(0, 0), (0, lacking)])
        self._lengths[prefill.lane] = 0

    def _add_seen_tokens(self, prompts: list[list[int]], vocabulary: int) -> list[int]:
        """Stores each prompt's distinct tokens for the repetition penalty. Returns their counts."""
        distinct = [tokens[tokens < vocabulary] for tokens in map(np.unique, prompts)]
        self._widen_seen(max(map(len, distinct)))
        width = self._seen.shape[1]
        rows = [
            np.pad(tokens, (0, width - len(tokens)), constant_values=tokens[0])
            for tokens in distinct
        ]
        self._seen = torch.cat([self._seen, upload(np.stack(rows), self._device)])
        return list(map(len, distinct))

    def _widen_seen(self, width: int) -> None:
        """Grows the repetition penalty's table of seen tokens to at least `width` columns."""
        if width > self._seen.shape[1]:
            padding = self._seen[:, :1].expand(-1, width + width // 4 - self._seen.shape[1])
            self._seen = torch.cat([self._seen, padding], dim=1)

    def build_inputs(self) -> Ints:
        """Returns a data column for each token of the next step: each row's last, and its draft."""
        tokens = np.column_stack([self._columns[_TOKEN], self._drafts])
        rows, ahead = np.nonzero(tokens != NO_TOKEN)
        columns: Ints = self._columns[:, rows]
        columns[_TOKEN] = tokens[rows, ahead]
        columns[_DEPTH:] += ahead
        return columns

    def append_tokens(self, logits: Tensor) -> Ints:
        """Chooses and appends each reply's next tokens. Returns the lanes that have finished."""
        tokens, (lanes, prompts) = self._verify_drafts(logits), self._columns[[_LANE, _PROMPT]]
        counts, lengths = (tokens != NO_TOKEN).sum(axis=1), self._lengths[lanes, prompts]
        places = lengths[:, None] + np.arange(tokens.shape[1])
        if places.max() >= self._generated.shape[2]:
            self._generated = np.pad(self._generated, [(0, 0), (0, 0), (0, places.max())])
        self._generated[lanes[:, None], prompts[:, None], places] = tokens
        self._lengths[lanes, prompts] += counts
        self._columns[_TOKEN] = last = tokens[np.arange(len(self)), counts - 1]
        self._columns[_DEPTH:] += counts
        self._cache.free_last_slots(lanes, (self._drafts != NO_TOKEN).sum(axis=1) + 1 - counts)
        self._drafter.extend(lanes, tokens)
        room = self._rules.most_tokens - lengths - counts
        if (ended := self._is_stop_token(last) | (room == 0)).any():
            self._keep_rows(np.flatnonzero(~ended))
        self._drafts = self._drafter.propose(lanes[~ended], room[~ended] - 1)
        return np.setdiff1d(lanes[ended], lanes[~ended]) if ended.any() else lanes[ended]

    def _verify_drafts(self, logits: Tensor) -> Ints:
        """Returns each row's new tokens: its draft as far as the model agrees, and one more."""
        is_drafted, is_first = self._drafts != NO_TOKEN, np.ones(len(self), dtype=bool)
        tokens = np.full((len(self), 1 + is_drafted.shape[1]), NO_TOKEN)
        tokens[np.column_stack([is_first, is_drafted])] = self._choose_next_tokens(logits)
        is_right = is_drafted & (tokens[:, :-1] == self._drafts)
        is_confirmed = is_right & ~self._is_stop_token(self._drafts)
        is_kept = np.logical_and.accumulate(np.column_stack([is_first, is_confirmed]), axis=1)
        if (is_not_finite := (is_kept & (tokens == NO_TOKEN)).any(axis=1)).any():
            raise LogitsNotFiniteError(self._columns[_LANE, is_not_finite].tolist())
        return np.where(is_kept, tokens, NO_TOKEN)

    def _choose_next_tokens(self, logits: Tensor) -> Ints:
        """Returns the token after each input, or NO_TOKEN where the logits are not finite."""
        columns = upload(self.build_inputs(), self._device)
        width = int(self._columns[_SEEN_COUNT].max())
        logprobs = logits.float().log_softmax(dim=1) if self._rules.top_logprobs else None
        seen = self._seen[:, :width]
        chosen = choose_tokens(logits, self._rules, seen, columns[_SEED], columns[_DEPTH])
        if logprobs is not None:
            self._record_logprobs(logprobs, chosen)
        if self._rules.repetition_penalty != 1:
            self._widen_seen(width + 1)
            self._seen.scatter_(1, columns[_SEEN_COUNT, :, None], chosen[:, None])
        # NaN counts as the largest number, so the chosen token's logit speaks for its row.
        is_finite = logits.gather(1, chosen[:, None])[:, 0].isfinite()
        # This is the one place where a step waits for the device.
        return torch.where(is_finite, chosen, NO_TOKEN).cpu().numpy()

    def _record_logprobs(self, logprobs: Tensor, chosen: Tensor) -> None:
        """Stores the top log-probabilities. A later step overwrites those after a wrong draft."""
        likeliest = logprobs.topk(min(self._rules.top_logprobs, logprobs.shape[1])).indices
        tokens = torch.cat([likeliest, chosen[:, None]], dim=1)
        places = self.build_inputs()[[_LANE, _PROMPT, _DEPTH]].T.tolist()
        rows = zip(places, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True)
        for (lane, prompt, depth), ids, values in rows:
            step = dict(zip(ids, values, strict=True))
            self._logprobs.setdefault(lane, {})[prompt, depth] = step

    def pop_logprobs(self, lane: int, group: PromptGroup) -> list[list[dict[int, float]]]:
        """Removes and returns a lane's log-probabilities, by prompt, step and token."""
        if not (stored := self._logprobs.pop(lane, None)):
            return []
        return [
            [stored[at, len(prompt) - 1 + step] for step in range(self._lengths[lane, at])]
            for at, prompt in enumerate(group.tokens)
        ]

    def _is_stop_token(self, tokens: Ints) -> NDArray[np.bool_]:
        return np.asarray((tokens[..., None] == self._endings).any(axis=-1))

    def get_replies(self, lane: int, prompts: int) -> list[list[int]]:
        """Returns the tokens generated for each of a lane's prompts."""
        lengths = self._lengths[lane]
        return [self._generated[lane, at, : lengths[at]].tolist() for at in range(prompts)]

    def _keep_rows(self, rows: Ints) -> None:
        """Keeps only the replies at these indices, and drops the decoding state of the others."""
        self._columns, kept = self._columns[:, rows], upload(rows, self._device)
        if self._rules.repetition_penalty != 1:
            self._seen = self._seen[kept]
        for layer, state in self.states.items():
            self.states[layer] = tuple(part[kept.to(part.device)] for part in state)


@dataclass(frozen=True)
class _BucketBatch:
    """The rows whose lanes share a bucket, laid out as lanes × rows with padding."""

    bucket: Bucket
    places: slice
    rows: Tensor | slice  # their numbers in the part
    index: tuple[Tensor, ...]  # for each of them, its lane, its line there, and its slot
    grid: Tensor  # the number of the row at each lane and line
    view: AttentionView

    def attend(self, layer: Layer, queries: Tensor, new: Entries, output: Tensor) -> None:
        """Caches these rows' new keys and values, and writes their attention into `output`."""
        rows, (lanes, lines, slots), grid = self.rows, self.index, self.grid
        if grid.device != (device := queries.device):
            lanes, lines, slots, grid = (tensor.to(device) for tensor in (*self.index, grid))
            rows = rows if isinstance(rows, slice) else rows.to(device)
        keys, values = (stored[self.places] for stored in self.bucket.get_layer(layer.index, new))
        for stored, entry in zip((keys, values), new, strict=True):
            stored[lanes, :, slots] = entry.transpose(0, 1)[rows]
        output[rows] = self.view.attend(layer, queries[grid], (keys, values))[lanes, lines]


class DecodePart:
    """One more token for every reply under way, with any draft, as a part of a step."""

    def __init__(self, replies: ActiveReplies, cache: KVCache) -> None:
        """Gathers a decode step's input tokens, and allocates their slots in the KV cache."""
        self._replies, columns = replies, replies.build_inputs()
        self._columns, lanes = upload(columns, cache.device), columns[_LANE]
        self.tokens, self.positions = self._columns[_TOKEN], self._columns[_POSITION, None]
        self.wanted: Ints = np.arange(len(lanes))
        starts = np.maximum.accumulate(self.wanted * (lanes != np.append(-1, lanes[:-1])))
        lines, added = self.wanted - starts, np.bincount(lanes, minlength=len(cache.used))
        cache.make_room(added)
        index = np.stack([self.wanted, cache.place[lanes], lines, cache.used[lanes] + lines])
        cache.used += added
        capacities = cache.capacity[lanes]
        self._buckets = [
            self._build_bucket_batch(bucket, index[:, is_here])
            for capacity, bucket in cache.buckets.items()
            if (is_here := capacities == capacity).any()
        ]

    def _build_bucket_batch(self, bucket: Bucket, index: Ints) -> _BucketBatch:
        """Lays out the rows of one bucket as a padded grid, and records what their slots show."""
        places = slice(int(index[1].min()), int(index[1].max()) + 1)
        index[1] -= places.start
        height, longest = (int(column.max()) + 1 for column in index[2:])
        grid = np.zeros((places.stop - places.start, height), dtype=np.int64)
        grid[index[1], index[2]] = index[0]
        on_device, grid_on_device = (upload(array, self.tokens.device) for array in (index, grid))
        numbers, lanes, lines, slots = on_device
        rows = slice(None) if index.shape[1] == len(self.wanted) else numbers
        rank, depth = self._columns[_RANK : _DEPTH + 1].int()
        visibility = bucket.visibility[places]
        visibility[lanes, :, slots] = torch.stack([rank, rank + 1, depth], dim=1)[rows]
        query_rows = torch.stack([rank, depth, depth], dim=1)[grid_on_device].transpose(1, 2)
        # The padding is masked out.
        view = AttentionView(query_rows, visibility[:, :, : longest + -longest % ALIGNMENT])
        return _BucketBatch(bucket, places, rows, (lanes, lines, slots), grid_on_device, view)

    def attend(self, layer: Layer, queries: Tensor, new: Entries, output: Tensor) -> None:
        """Caches the replies' new keys and values, and writes their attention into `output`."""
        for bucket in self._buckets:
            bucket.attend(layer, queries, new, output)

    def run_recurrent_layer(self, layer: Any, hidden: Tensor) -> Tensor:
        """Advances a recurrent layer by one token for each reply, and stores the new states."""
        states, index = self._replies.states, layer.layer_idx
        output, states[index] = recurrent.advance(layer, hidden[:, None], states[index])
        return output[:, 0]
