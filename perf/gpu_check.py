"""Time the packed path, the stock path and vLLM on random models, and print a table.

    python perf/gpu_check.py [--tiny] [--no_vllm] [--repeats 3]

It needs no network and no weights. On a GPU the models have the shapes of Qwen2.5-7B and
Qwen2.5-VL-7B, in bfloat16; on a CPU, or with --tiny, they are tiny. `make gpu-check` first tests
that packed and stock replies are the same.
"""

import argparse
import os
import random
import tempfile
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import fakes
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from PIL import Image
from tabulate import tabulate
from timing import Work, in_turns
from vllm_baseline import Job, vllm_ready

from support import tiny
from tellback.models.backends.hf_loading import load_hugging_face
from tellback.models.engine import free_device_memory
from tellback.models.spec import ModelSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Scale:
    names: tuple[str, str]
    text: dict
    vision: dict
    dtype: str
    captions: int  # with 50 questions each
    images: int
    longest_side: int
    caption_tokens: int
    stock_sizes: tuple[int, ...]


TINY = Scale(("tiny Qwen2", "tiny Qwen2.5-VL"), tiny.WIDE, {}, "float32", 1, 4, 112, 8, (4,))
FULL = Scale(
    ("Qwen2.5-7B", "Qwen2.5-VL-7B"),
    {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "head_dim": 128}
    | {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064}
    | {"initializer_range": 0.02},
    {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    | {"fullatt_block_indexes": [7, 15, 23, 31], "initializer_range": 0.02},
    *("bfloat16", 16, 64, 1120, 128, (16, 64)),
)


def random_model(scale: Scale, *, sees: bool) -> HFLM:
    if sees:
        kind = transformers.AutoModelForImageTextToText
        config, processor = tiny.vision_parts("qwen2_5_vl", **scale.text)
        config.vision_config.update(scale.vision)
    else:
        kind, (processor, text) = transformers.AutoModelForCausalLM, tiny.tokenizer_and_sizes()
        config = transformers.Qwen2Config(**text | scale.text)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = kind.from_config(config, dtype=getattr(torch, scale.dtype)).eval()
    return load_hugging_face(ModelSpec(model, {"processor": processor}), {})


def prepare(root: Path, scale: Scale, *, sees: bool) -> tuple[str, Work, Job]:
    lm = random_model(scale, sees=sees)
    engine = {"model": str(root / "model"), "dtype": scale.dtype, "max_model_len": 4096}
    if not sees:
        data = fakes.write_questions(root / "data", scale.captions, 50 * scale.captions)
        work = Work.of(lm, "captionqa", data=data, captions=data / "captions.json")
        prompts = [lm.tok_encode(request.context) for request in work.requests]
        name = f"{scale.names[0]}: {len(prompts)} questions, 50 for each caption"
        return name, work, Job(engine, prompts, work.settings["max_gen_toks"])
    data, rng = fakes.write_questions(root / "data", scale.images, scale.images), random.Random(0)
    for index in range(scale.images):
        size = [rng.randint(scale.longest_side // 3, scale.longest_side) for _ in range(2)]
        Image.effect_noise(size, 64).convert("RGB").save(data / f"{index}.jpg")
    work = Work.of(lm, "captionqa_caption", data=data).but(max_gen_toks=scale.caption_tokens)
    files = [str(data / f"{request.id.partition('_')[2]}.jpg") for request in work.requests]
    name = f"{scale.names[1]}: {len(files)} captions of {scale.caption_tokens} tokens"
    return name, work, Job(engine, [r.context for r in work.requests], scale.caption_tokens, files)


def row(scale: Scale, given: argparse.Namespace, *, sees: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as root:
        name, work, job = prepare(Path(root), scale, sees=sees)
        stock = work.best_stock(scale.stock_sizes, max(scale.stock_sizes))
        timed = in_turns({"packed": work.packed(), "stock": stock}, given.repeats)
        if given.with_vllm:
            work.lm.model.save_pretrained(job.engine["model"])
            (work.lm.processor if sees else work.lm.tokenizer).save_pretrained(job.engine["model"])
        del work, stock
        free_device_memory()  # vLLM wants nearly all of it
        if given.with_vllm:
            with vllm_ready(job) as vllm:
                timed |= in_turns({"vLLM": vllm}, given.repeats)
    ours = timed["packed"][0]
    peers = {
        peer: f"{seconds:.2f} s ({seconds / ours:.1f}×)" for peer, (seconds, _) in timed.items()
    }
    return [name, f"{ours:.2f} s", peers["stock"], peers.get("vLLM", "not run")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", default=DEVICE == "cpu")
    parser.add_argument("--no_vllm", action="store_true", help="even if it is installed")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    given.with_vllm = not given.no_vllm and find_spec("vllm") is not None
    scale = TINY if given.tiny else FULL
    rows = [row(scale, given, sees=sees) for sees in (False, True)]
    packages = ["torch", "transformers", "lm_eval", *["vllm"] * given.with_vllm]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(
        f"\nRandom weights in {scale.dtype} on {device}, with {versions}.\nEach time is the median "
        f"of {given.repeats}, without loading. A ratio above 1 means that packed is faster.\n"
    )
    print(tabulate(rows, ["Work", "Packed", "Stock", "vLLM"], tablefmt="github"))
    if given.tiny:
        print("\nThese models are tiny, so the times only show that everything runs.")


if __name__ == "__main__":
    main()
