"""Train a captioner with TRL's GRPO, rewarded by what a reader can answer from its captions.

    pip install trl
    python examples/training/grpo.py --data my-set/questions.jsonl --output_dir out

The data is a file in CaptionQA's format. The defaults are small enough for a CPU.
"""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset, Image
from transformers import AutoProcessor
from trl import GRPOConfig, GRPOTrainer

import tellback
from tellback.training import trl_reward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--output_dir", required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--reader_args", default="pretrained=google/flan-t5-base")
parser.add_argument("--steps", type=int, default=2)
given = parser.parse_args()

rows = [
    {
        "prompt": [{"role": "user", "content": "Describe this image in detail."}],
        "image": str(given.data.parent / item["images"][0]),
        "questions": item["questions"],
    }
    for item in map(json.loads, given.data.read_text(encoding="utf-8").splitlines())
]
settings = GRPOConfig(
    given.output_dir,
    max_steps=given.steps,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=32,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
    report_to="none",
)
with tellback.CaptionScorer(reader_args=given.reader_args) as scorer:
    GRPOTrainer(
        model=given.model,
        processing_class=AutoProcessor.from_pretrained(given.model, do_image_splitting=False),
        reward_funcs=trl_reward(scorer, sample=8),
        args=settings,
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
    ).train()
