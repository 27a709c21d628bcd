"""Replies from transformers alone, as a model's card would get them."""

import transformers
from PIL import Image

CAPTION_PROMPT = "Describe this image in detail."


def ask(model, processor, images, text, tokens):
    """The prompt's token ids, and the reply."""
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
    return prompt, processor.decode(made, skip_special_tokens=True)


def load(weights, processor=None, adapter=None):
    model = transformers.AutoModelForImageTextToText.from_pretrained(weights)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model, transformers.AutoProcessor.from_pretrained(processor or weights)


def captions(loaded, folder, tokens):
    """Of the set that `data.write_captionqa` wrote."""
    colors = {"nat_1": ["red"], "nat_2": ["green"], "emb_1": ["blue", "red"]}
    return {
        name: ask(
            *loaded, [Image.open(folder / f"{c}.png") for c in shown], CAPTION_PROMPT, tokens
        )[1]
        for name, shown in colors.items()
    }
