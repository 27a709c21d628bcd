"""The packed loop and transformers' own `generate`, on the same lists of tokens."""

import random

import numpy as np
import torch

from tellback.models.packed.decode import DecodeRules
from tellback.models.packed.network import Network
from tellback.models.packed.prefill import Prefill
from tellback.models.packed.scheduler import BatchSizes, Scheduler, run_steps
from tellback.models.packed.tree import PromptGroup

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# So small that prompts span steps and blocks.
SMALL = BatchSizes(groups=3, prompts=64, step=23, block=7, drafts=64)


def questions(seed=0, captions=(19, 0, 30), each=4):
    """For each caption, prompts of a system message, the caption and a question."""
    rng = random.Random(seed)

    def words(count, kinds=900):
        return [20 + rng.randrange(kinds) for _ in range(count)]

    system = words(11)
    return [
        [system + caption + words(2, kinds=2) + words(rng.randrange(9)) for _ in range(each)]
        for caption in map(words, captions)
    ]


def scheduler_of(network, groups, rules, sizes=SMALL, seeds=None):
    waiting = (
        Prefill(
            PromptGroup(
                index,
                group,
                [np.arange(len(prompt))[None] for prompt in group],
                seeds[index] if seeds else [0] * len(group),
            ),
            is_recurrent=network.is_recurrent,
        )
        for index, group in enumerate(groups)
    )
    return Scheduler(waiting, sizes, rules, network.device)


def finished(model, groups, rules, sizes=SMALL, seeds=None):
    network = Network(model)
    steps = run_steps(network, scheduler_of(network, groups, rules, sizes, seeds))
    return sorted((done for step in steps for done in step), key=lambda done: done.group.tag)


def packed(model, groups, tokens=5, endings=(), sizes=SMALL, seeds=None, **rules):
    rules = DecodeRules(tokens, frozenset(endings), **rules)
    return [done.replies for done in finished(model, groups, rules, sizes, seeds)]


def plain(model, groups, tokens=5, endings=(), **settings):
    """One prompt at a time, so without padding."""

    def reply(prompt):
        ids = torch.tensor([prompt], device=model.device)
        made = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=tokens,
            eos_token_id=list(endings) or None,
            do_sample=False,
            **settings,
        )
        return made[0, len(prompt) :].tolist()

    return [list(map(reply, group)) for group in groups]


def largest_error(model, groups, reference=None):
    """Between the two paths' log-probabilities of the token after each prompt."""
    tokens = tuple(range(20, 220))
    done = finished(model, groups, DecodeRules(1, frozenset(), top_logprobs=10**6))
    ours = [[steps[0][token] for token in tokens] for group in done for steps in group.logprobs]
    with torch.no_grad():
        logits = [
            (reference or model)(
                torch.tensor([prompt], device=model.device), use_cache=False
            ).logits[0, -1]
            for group in groups
            for prompt in group
        ]
    expected = torch.stack(logits).float().log_softmax(1)[:, tokens].cpu()
    return float((torch.tensor(ours) - expected).abs().max())
