"""Real checkpoints whose weights are set so that they reason and then answer, or give a rating.

Their layers add nothing, so each token depends only on the one before it.
"""

import math
from itertools import pairwise

import torch
import transformers

from support import tiny

THOUGHT = ["Let", " me", " take", " a", " look", ".", " A", " fits", " badly"]
ANSWER = ["B", " is", " right", ",", " as", " anyone", " sees"]
# As Qwen3.5's template does, this opens the block in the prompt, or gives an empty one.
SWITCHED = "<think>{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"


def thinking_model(
    folder, *, sees, prompt_end=SWITCHED, marks=("<think>", "</think>"), loops=False
):
    """It says THOUGHT between the marks, and then ANSWER. With `loops` it thinks for ever."""
    kind, processor_class = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    if sees:
        kind, processor_class = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
        tiny.vision_model(folder, "idefics3", **tiny.WIDE)
    else:
        tiny.text_model(folder, "llama", **tiny.WIDE)
    model, processor = kind.from_pretrained(folder), processor_class.from_pretrained(folder)
    tokenizer = processor.tokenizer if sees else processor
    tokenizer.add_tokens(list(marks), special_tokens=marks[0] != "<think>")  # Qwen's are plain
    tokenizer.add_tokens([word for word in [*THOUGHT, *ANSWER] if len(word) > 1])
    processor.chat_template += prompt_end
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ending = [THOUGHT[0]] if loops else [marks[1]]
    chains = [[":", marks[0], *THOUGHT, *ending], [marks[1], *ANSWER, tokenizer.eos_token]]
    steps = [pair for chain in chains for pair in pairwise(chain)]
    _set_steps(model, tokenizer, steps)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def rating_model(folder, words):
    """A vision model that says `words`, and then 4 or 5 with the probabilities 0.75 and 0.25."""
    tiny.vision_model(folder, "idefics3", **tiny.WIDE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    tokenizer = processor.tokenizer
    tokenizer.add_tokens([word for word in words if len(word) > 1])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    _set_steps(model, tokenizer, list(pairwise([":", *words, "4", tokenizer.eos_token])))
    head = model.get_output_embeddings().weight
    scale = head.shape[1] ** 0.5  # of a one-hot vector after the last norm
    with torch.no_grad():
        head[tokenizer.convert_tokens_to_ids("5"), len(words)] = 3 - math.log(3) / scale
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def _set_steps(model, tokenizer, steps):
    for name, weights in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weights.zero_()
    embeddings = model.get_input_embeddings().weight.zero_()
    for slot, step in enumerate(steps):
        (before,), (after,) = (tokenizer.encode(t, add_special_tokens=False) for t in step)
        embeddings[before, slot] = model.get_output_embeddings().weight[after, slot] = 3
