"""The baseline for a sweep: CaptionQA as a short script on vLLM, with vLLM's default settings.

    python perf/plain_vllm.py caption SET OUTPUT CHECKPOINT
    python perf/plain_vllm.py read SET OUTPUT READER

A sweep runs `caption` once for each checkpoint, and then `read` once for all of their captions.
"""

import argparse
import json
from pathlib import Path

from PIL import Image

SYSTEM = (
    "You are given a caption describing an image, and a question about the image. "
    "Answer with a SINGLE LETTER (A, B, C, ...), no explanation."
)
CONTEXT_LENGTH = 8192


def write_captions(items: list[dict], data: Path, output: Path, checkpoint: Path) -> None:
    from vllm import LLM, SamplingParams

    limits = {"image": 1, "video": 0}
    llm = LLM(str(checkpoint), max_model_len=CONTEXT_LENGTH, limit_mm_per_prompt=limits)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this image in detail."}]
    prompt = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    images = [Image.open(data / item["images"][0]) for item in items]
    prompts = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
    replies = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1024), use_tqdm=False)
    captions = [reply.outputs[0].text for reply in replies]
    (output / checkpoint.name).mkdir(parents=True)
    (output / checkpoint.name / "captions.json").write_text(json.dumps(captions))


def build_messages(caption: str, question: dict) -> list[dict[str, str]]:
    choices = [*question["choices"], "Cannot answer from the caption"]
    options = "\n".join(f"{chr(ord('A') + index)}. {text}" for index, text in enumerate(choices))
    parts = [f"Caption:\n{caption}", f"Question:\n{question['question']}", f"Options:\n{options}"]
    text = "\n\n".join([*parts, "Answer:"])
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]


def write_answers(items: list[dict], output: Path, reader: Path) -> None:
    from vllm import LLM, SamplingParams

    llm = LLM(str(reader), max_model_len=CONTEXT_LENGTH)
    for file in sorted(output.glob("*/captions.json")):
        conversations = [
            build_messages(caption, question)
            for item, caption in zip(items, json.loads(file.read_text()), strict=True)
            for question in item["questions"]
        ]
        tokens = llm.get_tokenizer().apply_chat_template(
            conversations, add_generation_prompt=True, return_dict=False
        )
        prompts = [{"prompt_token_ids": row} for row in tokens]
        replies = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
        answers = [reply.outputs[0].text for reply in replies]
        file.with_name("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["caption", "read"])
    for name in ("data", "output", "model"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    rows = list(map(json.loads, (given.data / "questions.jsonl").read_text().splitlines()))
    if given.stage == "caption":
        write_captions(rows, given.data, given.output, given.model)
    else:
        write_answers(rows, given.output, given.model)
