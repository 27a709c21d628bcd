"""Checkpoints as transformers' Trainer leaves them, which is without a processor."""

import torch
import transformers
from peft import LoraConfig, get_peft_model


def train(base, output, *, lora, sees=True, rank=4):
    """Saves checkpoint-5 and checkpoint-10."""
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_pretrained(base)
    if lora:
        targets = r".*(?<!encoder)\.layers\.\d+\.self_attn\.[qv]_proj"
        model = get_peft_model(model, LoraConfig(r=rank, target_modules=targets))
    ids = torch.arange(100, 116)
    arguments = transformers.TrainingArguments(
        output,
        **{"max_steps": 10, "save_steps": 5, "learning_rate": 0.05, "use_cpu": True},
        **{"report_to": [], "disable_tqdm": True, "remove_unused_columns": False},
    )
    rows = [{"input_ids": ids, "labels": ids}]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return output
