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
# vLLM has no kernels for narrower heads.
WIDE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type == 'image' %}IMAGE{% else %}{{ c.text }}{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}reply:"
)
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_INTERNVL_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def _tokenizer(named_tokens=None):
    own = {"extra_special_tokens": named_tokens} if named_tokens else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM, **own)
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return tokenizer, TEXT | ids | {"vocab_size": len(tokenizer), "bos_token_id": 1}


def _save(folder, kind, config, processor, generation):
    torch.manual_seed(0)
    model = kind.from_config(config)
    for name, weights in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # Gemma 3 starts blind, with zeros here
            torch.nn.init.normal_(weights)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def text_model(folder, family, generation=None, **settings):
    tokenizer, text = _tokenizer()
    config = transformers.AutoConfig.for_model(family, **text | settings)
    return _save(folder, transformers.AutoModelForCausalLM, config, tokenizer, generation)


def vision_model(folder, family, generation=None, **settings):
    tokenizer, text = _tokenizer(
        {"gemma3": _GEMMA_TOKENS, "internvl": _INTERNVL_TOKENS}.get(family)
    )
    build = {"gemma3": _gemma, "internvl": _internvl, "idefics3": _tiled, "smolvlm": _tiled}
    config, processor = build.get(family, _qwen)(family, tokenizer, text | settings)
    return _save(folder, transformers.AutoModelForImageTextToText, config, processor, generation)


def _gemma(family, tokenizer, text):
    """As in the real one, both the template and the tokenizer begin with a BOS."""
    tokenizer.add_bos_token = True
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])  # vLLM looks these up
    text["vocab_size"] = len(tokenizer)
    start, end, image = tokenizer.convert_tokens_to_ids(list(_GEMMA_TOKENS.values()))
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = transformers.Gemma3Config(
        text_config=text | {"sliding_window": 8, "layer_types": layers},
        vision_config=_TOWER | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        boi_token_index=start,
        eoi_token_index=end,
        image_token_index=image,
        tie_word_embeddings=False,
    )
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer,
        chat_template="{{ bos_token }}" + TEMPLATE.replace("IMAGE", "<start_of_image>"),
        image_seq_length=4,
    )
    return config, processor


def _internvl(family, tokenizer, text):
    config = transformers.InternVLConfig(
        text_config=text | {"model_type": "qwen2"},
        vision_config=_TOWER | {"image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=4),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=TEMPLATE.replace("IMAGE", "<IMG_CONTEXT>\n"),
    )
    return config, processor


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
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"model_type": "llama"},
        vision_config=_TOWER | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return config, processor


def _qwen(family, tokenizer, text):
    start, image, end, video = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    tokenizer.image_token, tokenizer.image_token_id = QWEN_TOKENS[1], image
    sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": text["hidden_size"]}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 14} | {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": text["hidden_size"]},
        "qwen2_5_vl": sizes | {"fullatt_block_indexes": [1]},
        "qwen3_vl": sizes | {"deepstack_visual_indexes": [0, 1]},
        "qwen3_5": sizes,
    }[family]
    sections = [part * text["head_dim"] // 8 for part in (2, 1, 1)]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    if family == "qwen3_5":
        rope["partial_rotary_factor"] = 1.0
        text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        text |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
        text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"initializer_range": 0.3},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(),
        tokenizer=tokenizer,
        video_processor=transformers.Qwen2VLVideoProcessor(),
        chat_template=TEMPLATE.replace("IMAGE", "".join(QWEN_TOKENS[:3])),
    )
    return config, processor
