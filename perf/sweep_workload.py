"""Random checkpoints and a made-up question set, for timing a sweep without a network.

    python perf/sweep_workload.py FOLDER [--tiny] [--checkpoints 3]

At full size the models have the shapes of Qwen2.5-VL-7B and Qwen2.5-7B, and the set has the size
of CaptionQA's public one. Random weights would never end a reply, so the output head is set up to
walk through a list of words: a captioner writes a caption of fixed length whose words depend on
the image, and the reader says one letter.
"""

import argparse
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers
from more_itertools import chunked
from PIL import Image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import tiny

WORDS_AT_EACH_POSITION = 4
EMBEDDING_SCALE = 8  # so large that a token's embedding outweighs what the layers add to it
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Scale:
    text: dict[str, object]
    vision: dict[str, object]
    dtype: torch.dtype
    images: int
    questions_each: int
    widths: tuple[int, int]  # the least and the most; an image's height is 0.72 of its width
    caption_tokens: int


TINY = Scale(
    text={"hidden_size": 256, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.02},
    vision={"hidden_size": 128, "intermediate_size": 128},
    dtype=torch.float32,
    images=4,
    questions_each=3,
    widths=(84, 140),
    caption_tokens=8,
)
FULL = Scale(
    text={
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "head_dim": 128,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152_064,
        "initializer_range": 0.02,
    },
    vision={
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "fullatt_block_indexes": [7, 15, 23, 31],
        "initializer_range": 0.02,
    },
    dtype=torch.bfloat16,
    images=657,
    questions_each=13,
    widths=(800, 1280),
    caption_tokens=400,
)


def write_set(folder: Path, scale: Scale) -> None:
    """Writes JPEG images of smooth noise, and multiple-choice questions that all differ."""
    folder.mkdir(parents=True)
    vocabulary = tiny.tokenizer_and_sizes()[0].get_vocab()
    words = sorted(token[1:] for token in vocabulary if token[0] == "Ġ" and token[1:].isalpha())

    def write_item(index: int) -> str:
        rng = random.Random(index)
        width = rng.randint(*scale.widths)
        noise = np.random.default_rng(index).integers(0, 256, (90, 120, 3), dtype=np.uint8)
        image = Image.fromarray(noise).resize((width, round(0.72 * width)))
        image.save(folder / f"{index}.jpg", quality=90)
        questions = []
        for _ in range(scale.questions_each):
            choices = [" ".join(rng.sample(words, 3)) for _ in range(5)]
            question = f"What {' '.join(rng.sample(words, 10))}?"
            questions.append({"question": question, "choices": choices, "answer": choices[0]})
        return json.dumps(
            {"id": f"nat_{index}", "images": [f"{index}.jpg"], "questions": questions}
        )

    with ThreadPoolExecutor() as pool:
        (folder / "questions.jsonl").write_text(
            "\n".join(pool.map(write_item, range(scale.images)))
        )


def add_caption_words(tokenizer: transformers.PreTrainedTokenizerBase, scale: Scale) -> list[int]:
    """Adds the words of which captions are made, each as one token. Returns their ids."""
    words = [f" word{number:04}" for number in range(WORDS_AT_EACH_POSITION * scale.caption_tokens)]
    tokenizer.add_tokens(words)
    return tokenizer.convert_tokens_to_ids(words)


@torch.no_grad()
def write_model(
    folder: Path,
    config: transformers.PretrainedConfig,
    tokenizer: transformers.PreTrainedTokenizerBase,
    reply: list[list[int]],
    scale: Scale,
    seed: int,
) -> None:
    """`reply` lists the tokens among which the model chooses at each position."""
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, len(tokenizer))
    loader = transformers.AutoModelForCausalLM
    if text is not config:
        loader = transformers.AutoModelForImageTextToText
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model = loader.from_config(config, dtype=scale.dtype)
    embeddings = model.get_input_embeddings().weight.normal_(0, EMBEDDING_SCALE)
    head = model.get_output_embeddings().weight
    end_of_prompt = tokenizer.encode("reply:")[-1:]
    for current, following in pairwise([end_of_prompt, *reply, [tokenizer.eos_token_id]]):
        head[following] += embeddings[current].sum(0) * 10 / text.hidden_size
    model.save_pretrained(folder, max_shard_size="4GB")


def write_workload(root: Path, scale: Scale, checkpoints: int) -> None:
    write_set(root / "set", scale)
    tokenizer, text = tiny.tokenizer_and_sizes()
    add_caption_words(tokenizer, scale)
    letters = tokenizer.convert_tokens_to_ids(["A", "B"])
    config = transformers.Qwen2Config(**text | scale.text)
    write_model(root / "reader", config, tokenizer, [letters], scale, seed=0)
    tokenizer.save_pretrained(root / "reader")
    for number in range(1, checkpoints + 1):
        config, processor = tiny.vision_parts("qwen2_5_vl", **scale.text)
        config.vision_config.update(scale.vision)
        processor.image_processor.size = {"shortest_edge": 3136, "longest_edge": 12_845_056}
        words = add_caption_words(processor.tokenizer, scale)
        random.Random(number).shuffle(words)
        reply = list(chunked(words, WORDS_AT_EACH_POSITION))
        write_model(root / f"vl{number}", config, processor.tokenizer, reply, scale, seed=number)
        processor.save_pretrained(root / f"vl{number}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--checkpoints", type=int, default=3)
    given = parser.parse_args()
    write_workload(given.folder, TINY if given.tiny else FULL, given.checkpoints)
