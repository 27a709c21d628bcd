"""Fine-tune a captioner with transformers' Trainer, and score it on CaptionQA at each save.

    python examples/training/finetune.py --data my-set/questions.jsonl \\
        --captions my-set/captions.json --output_dir out
    tellback table out/tellback

The data is a file in CaptionQA's format, and the captions go from its ids to the texts to learn.
To stay short, this scores the images that it trains on. A real run would hold some out.
"""

import argparse
import json
from pathlib import Path

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

from tellback.training import BenchmarkCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--captions", type=Path, required=True)
parser.add_argument("--output_dir", required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--reader_args", default="pretrained=google/flan-t5-base")
parser.add_argument("--steps", type=int, default=2)
given = parser.parse_args()

items = list(map(json.loads, given.data.read_text(encoding="utf-8").splitlines()))
captions = json.loads(given.captions.read_text(encoding="utf-8"))
processor = AutoProcessor.from_pretrained(given.model, do_image_splitting=False)


def collate(batch: list[dict]) -> dict:
    (item,) = batch
    asked = [{"type": "image"}, {"type": "text", "text": "Describe this image in detail."}]
    chat = [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": [{"type": "text", "text": captions[item["id"]]}]},
    ]
    image = Image.open(given.data.parent / item["images"][0]).convert("RGB")
    text = processor.apply_chat_template(chat)
    inputs = processor(text=[text], images=[[image]], return_tensors="pt")
    ids = inputs["input_ids"]
    return {**inputs, "labels": ids.masked_fill(ids == processor.image_token_id, -100)}


trainer = Trainer(
    model=AutoModelForImageTextToText.from_pretrained(given.model, dtype="float32"),
    args=TrainingArguments(
        given.output_dir,
        max_steps=given.steps,
        save_steps=1,
        save_only_model=True,
        per_device_train_batch_size=1,
        remove_unused_columns=False,
    ),
    data_collator=collate,
    train_dataset=items,
    processing_class=processor,
)
trainer.add_callback(
    BenchmarkCallback(
        trainer,
        "captionqa",
        data=given.data,
        reader_args=given.reader_args,
        gen_kwargs="max_gen_toks=48",
    )
)
trainer.train()
