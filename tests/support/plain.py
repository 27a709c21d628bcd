"""Replies from transformers alone, as a model's card would get them."""

import transformers
from PIL import Image

CAPTION_PROMPT = "Describe this image in detail."


def image(folder, name):
    return Image.open(folder / f"{name}.png")


def ask(model, processor, images, text, tokens):
    """The prompt's token ids, and the reply."""
    prompt, made = generate(model, processor, images, text, tokens)
    return prompt, processor.decode(made, skip_special_tokens=True)


def generate(model, processor, images, text, tokens):
    """The token ids of the prompt and of the reply."""
    parts = [
        *({"type": "image", "image": image} for image in images),
        {"type": "text", "text": text},
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    prompt = inputs["input_ids"][0].tolist()
    made = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, len(prompt) :]
    return prompt, made.tolist()


def load(weights, processor=None, adapter=None):
    model = transformers.AutoModelForImageTextToText.from_pretrained(weights, use_kernels=False)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model, transformers.AutoProcessor.from_pretrained(processor or weights)


def captions(loaded, folder, tokens):
    """Of the set that `data.write_captionqa` wrote."""
    colors = {"nat_1": ["red"], "nat_2": ["green"], "emb_1": ["blue", "red"]}
    return {
        name: ask(*loaded, [image(folder, c) for c in shown], CAPTION_PROMPT, tokens)[1]
        for name, shown in colors.items()
    }
