"""Models as training holds them in memory, and ways to save or damage them."""

import json

import peft
import torch
from safetensors.torch import load_file, save_file

WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"


def with_lora(model, **settings):
    """Its updates are random, as if it had been trained."""
    torch.manual_seed(1)
    usual = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    config = peft.LoraConfig(**usual | {"init_lora_weights": False} | settings)
    return peft.get_peft_model(model, config).eval()


def shaken(model, word):
    """Changes the weights with this word in their names, and returns them."""
    torch.manual_seed(2)
    named = {name: weight for name, weight in model.named_parameters() if word in name}
    assert named
    return {name: w.data.add_(0.3 * torch.randn_like(w)).clone() for name, w in named.items()}


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def rewrite(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})


def drop(file, word):
    rewrite(file, lambda tensors: {name: t for name, t in tensors.items() if word not in name})


def rename(file, old, new):
    rewrite(file, lambda tensors: {name.replace(old, new): t for name, t in tensors.items()})


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
