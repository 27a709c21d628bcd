"""Questions for the scorer, and a short training run that one or two ranks can make."""

import json
import random
import sys
from pathlib import Path

CANNOT = "Cannot answer from the caption"
QUESTIONS = [
    {"question": "Which colour?", "choices": ["red", "blue", "green", "gray"], "answer": "red"},
    {"question": "Which animal?", "choices": ["cat", "dog"], "answer": "cat"},
    {"question": "How many?", "choices": ["one", "two", "three", "four"], "answer": "two"},
]


def careful(seen):
    """It picks the first word of the caption that is an option, and otherwise abstains."""
    options = [line[3:] for line in seen.text.split("Options:\n")[1].split("\n")]
    words = seen.text.split("\n")[1].split()
    return seen.letter_of(next((word for word in words if word in options), CANNOT))


def trainer_for(base, output, **arguments):
    """Dropout makes its weights depend on the random states, and on the model's mode."""
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    for module in (own for own in model.modules() if hasattr(own, "attention_dropout")):
        module.attention_dropout = 0.3

    def collate(_):
        ids = torch.tensor([random.sample(range(100, 900), 12)])
        return {"input_ids": ids, "labels": ids}

    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
    settings |= {"report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 1}
    settings |= {"remove_unused_columns": False, "gradient_accumulation_steps": 2}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(output, **settings | arguments),
        data_collator=collate,
        train_dataset=list(range(99)),
        processing_class=transformers.AutoProcessor.from_pretrained(base),
    )


if __name__ == "__main__":
    from tellback.training import BenchmarkCallback

    base, reader, data, output = sys.argv[1:]
    trainer = trainer_for(base, output, ddp_find_unused_parameters=True)
    settings = {"reader_args": f"pretrained={reader}", "gen_kwargs": "max_gen_toks=3"}
    settings |= {"data": data, "options": {"allow_unfinished": True}, "report": False}
    trainer.add_callback(BenchmarkCallback(trainer, "captionqa", **settings))
    trainer.train()
    logged = [own["step"] for own in trainer.state.log_history if "eval_captionqa_score" in own]
    Path(output, f"rank{trainer.args.process_index}.json").write_text(json.dumps(logged))
