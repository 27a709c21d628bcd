"""The host's time for one decode step of 64 captions, with 2,500-token prompts and a penalty.

    python perf/host_time.py

The model is as narrow as it can be, so that arithmetic takes almost no time. What is left of it,
in the attention kernel, is taken off. "tellback" is scheduling, planning attention, choosing
tokens and keeping the replies. "The layers" is the Python and the kernel calls of the model's
forward pass, which grows with its depth. Each time is the median of 150 steps.
"""

import statistics
import time
from collections import Counter

import timing  # noqa: F401 (it puts `support` on the path)
import torch
from smoke import choose_size

from support import packing, tiny
from tellback.models.packed import attention
from tellback.models.packed.decode import DecodeRules
from tellback.models.packed.network import Network
from tellback.models.packed.scheduler import BatchSizes

CAPTIONS, PROMPT, STEPS = choose_size((64, 2500, 150), (2, 20, 3))
spent: Counter[str] = Counter()


def clock(owner: object, name: str, label: str) -> None:
    usual = getattr(owner, name)

    def timed(*given: object, **named: object) -> object:
        started = time.perf_counter()
        result = usual(*given, **named)
        spent[label] += time.perf_counter() - started
        return result

    setattr(owner, name, timed)


@torch.inference_mode()
def measure(layers: int, vocabulary: int) -> tuple[float, float]:
    narrow = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": vocabulary}
    network = Network(tiny.text_network("qwen2", num_hidden_layers=layers, **narrow)[0])
    groups = [[[20 + (index + at) % 900 for at in range(PROMPT)]] for index in range(CAPTIONS)]
    rules, sizes = DecodeRules(1000, frozenset(), 1.05), BatchSizes(CAPTIONS, 1, 8192, 256)
    scheduler, ours, theirs = packing.scheduler_of(network, groups, rules, sizes), [], []
    while len(ours) < STEPS:
        spent.clear()
        started = time.perf_counter()
        step = scheduler.schedule()
        scheduler.process_logits(step, network.logits(step))
        if not step.prompts:
            ours.append(time.perf_counter() - started - spent["forward"] + spent["mask"])
            theirs.append(spent["forward"] - spent["mask"] - spent["kernel"])
    return 1000 * statistics.median(ours), 1000 * statistics.median(theirs)


if __name__ == "__main__":
    clock(Network, "logits", "forward")
    clock(attention.AttentionView, "build_mask", "mask")
    clock(attention, "scaled_dot_product_attention", "kernel")
    for layers, vocabulary in [(1, 1000), (1, 49_152), (28, 1000)]:
        ours, theirs = measure(layers, vocabulary)
        print(
            f"{layers} layer(s), a vocabulary of {vocabulary:,}: tellback {ours:.1f} ms, "
            f"the layers {theirs:.1f} ms"
        )
