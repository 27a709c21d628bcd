"""Tiny randomly initialised checkpoints of real families, with SmolVLM's tokenizer."""

import torch
import transformers

from support import SMOLVLM

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # large enough for a wrong mask or position to change the reply
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type == 'image' %}IMAGE{% else %}{{ c.text }}{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}reply:"
)
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]


def _tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return tokenizer, TEXT | ids | {"vocab_size": len(tokenizer), "bos_token_id": 1}


def _save(folder, kind, config, processor, generation):
    torch.manual_seed(0)
    model = kind.from_config(config)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def text_model(folder, family, generation=None, **settings):
    tokenizer, text = _tokenizer()
    config = transformers.AutoConfig.for_model(family, **text | settings)
    return _save(folder, transformers.AutoModelForCausalLM, config, tokenizer, generation)


def vision_model(folder, family):
    tokenizer, text = _tokenizer()
    build = _qwen if family.startswith("qwen") else _tiled
    config, processor = build(family, tokenizer, text)
    return _save(folder, transformers.AutoModelForImageTextToText, config, processor, None)


def _tiled(family, tokenizer, text):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    parts = {
        "tokenizer": tokenizer,
        "image_seq_len": 4,
        "chat_template": TEMPLATE.replace("IMAGE", "<image>"),
    }
    if family == "smolvlm":
        images, videos = (
            transformers.SmolVLMImageProcessor(**sizes),
            transformers.SmolVLMVideoProcessor(),
        )
        processor = transformers.SmolVLMProcessor(images, video_processor=videos, **parts)
    else:
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessor(**sizes), **parts
        )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"model_type": "llama"},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return config, processor


def _qwen(family, tokenizer, text):
    start, image, end, video = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    tokenizer.image_token, tokenizer.image_token_id = QWEN_TOKENS[1], image
    vision = {"depth": 2, "num_heads": 2, "patch_size": 14} | {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "out_hidden_size": 32,
            "fullatt_block_indexes": [1],
        },
        "qwen3_vl": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0, 1],
        },
    }[family]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"initializer_range": 0.3},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[family]
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(),
        tokenizer=tokenizer,
        video_processor=transformers.Qwen2VLVideoProcessor(),
        chat_template=TEMPLATE.replace("IMAGE", "".join(QWEN_TOKENS[:3])),
    )
    return config, processor
