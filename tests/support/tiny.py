"""Tiny random checkpoints of real families. Nothing is downloaded for them."""

from pathlib import Path

import tokenizers
import torch
import transformers

# A byte-level BPE of 2,000 tokens, learnt from the help texts of Python 3.11 without their digits.
# It is stored, because each version of Python would give other tokens and so other replies.
_TOKENIZER = Path(__file__).with_name("tiny_tokenizer.json")
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # large enough for a wrong mask or position to change the reply
}
# Given to each family that has a setting of that name.
_WHERE_KNOWN = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("shared_intermediate_size", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"), 8),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "v_head_dim": 12},
    **{"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_chunk_size": 8, "mamba_d_ssm": 64},
    "query_pre_attn_scalar": 8,
    **{"sliding_window": 8, "use_sliding_window": False, "tie_word_embeddings": False},
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_CONVOLVING = {"layer_types": ["conv", "full_attention", "conv"]}
_OF_FAMILY = {
    **dict.fromkeys(("gemma2", "gemma3_text", "cohere2", "olmo3", "exaone4", "gpt_oss"), _SLIDING),
    **dict.fromkeys(
        ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "granitemoehybrid"), _LINEAR
    ),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _CONVOLVING),
    **{name: {"num_key_value_heads": 4} for name in ("deepseek_v2", "deepseek_v3")},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    | {"num_kv_shared_layers": 2, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 2100, "hidden_size_per_layer_input": 8},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
}
# vLLM has no kernels for narrower heads.
WIDE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type == 'image' %}IMAGE"
    "{% elif c.type == 'video' %}<video>{% else %}{{ c.text }}{% endif %}"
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


def tokenizer_and_sizes(named_tokens=None):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_file(str(_TOKENIZER)),
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"},
        extra_special_tokens=named_tokens or {},
        chat_template=TEMPLATE,
    )
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return tokenizer, TEXT | ids | {"vocab_size": len(tokenizer), "bos_token_id": 1}


def _network(kind, config, generation):
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    for name, weights in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # Gemma 3 starts blind, with zeros here
            torch.nn.init.normal_(weights)
        elif name.endswith("A_log"):  # or a recurrent state would be forgotten at once
            torch.nn.init.constant_(weights, -3)
    model.generation_config.update(**generation or {})
    return model


def _saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def _for_family(family, text):
    usual = dir(transformers.CONFIG_MAPPING[family])
    known = {name: value for name, value in _WHERE_KNOWN.items() if name in usual}
    return known | text | _OF_FAMILY.get(family, {})


def text_network(family, generation=None, **settings):
    """The model, and its tokenizer."""
    tokenizer, text = tokenizer_and_sizes()
    config = transformers.AutoConfig.for_model(family, **_for_family(family, text) | settings)
    return _network(transformers.AutoModelForCausalLM, config, generation), tokenizer


def text_model(folder, family, generation=None, **settings):
    return _saved(folder, *text_network(family, generation, **settings))


def vision_parts(family, **settings):
    """The model's configuration, and its processor."""
    named = {"gemma3": _GEMMA_TOKENS, "internvl": _INTERNVL_TOKENS}.get(family)
    tokenizer, text = tokenizer_and_sizes(named)
    build = {"gemma3": _gemma, "internvl": _internvl, "llava_onevision": _llava}
    build |= {"idefics3": _tiled, "smolvlm": _tiled}
    return build.get(family, _qwen)(family, tokenizer, text | settings)


def vision_model(folder, family, generation=None, **settings):
    config, processor = vision_parts(family, **settings)
    model = _network(transformers.AutoModelForImageTextToText, config, generation)
    # As trained ones, it does not write image markers, which backends would spell differently.
    markers = set(processor.tokenizer.added_tokens_decoder) - {processor.tokenizer.eos_token_id}
    model.get_output_embeddings().weight.data[sorted(markers)] = 0
    return _saved(folder, model, processor)


def _llava(family, tokenizer, text):
    grids = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32], [64, 64]]}
    config = transformers.LlavaOnevisionConfig(
        text_config=text | {"model_type": "qwen2"},
        vision_config=_TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        **grids,
    )
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, **grids),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(size={"height": 32, "width": 32}),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )
    return config, processor


def _gemma(family, tokenizer, text):
    """As in the real one, both the template and the tokenizer begin with a BOS."""
    tokenizer.add_bos_token = True
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])  # vLLM looks these up
    text["vocab_size"] = len(tokenizer)
    start, end, image = tokenizer.convert_tokens_to_ids(list(_GEMMA_TOKENS.values()))
    config = transformers.Gemma3Config(
        text_config=_for_family("gemma3_text", {}) | text,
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
        transformers.InternVLVideoProcessor(size={"height": 32, "width": 32}),
        image_seq_length=4,
        chat_template=TEMPLATE.replace("IMAGE", "<IMG_CONTEXT>\n"),
    )
    return config, processor


def _tiled(family, tokenizer, text):
    rows = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *rows]
    tokenizer.add_tokens(marks, special_tokens=True)
    text["vocab_size"] = len(tokenizer)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    parts = {
        "tokenizer": tokenizer,
        "image_seq_len": 4,
        "chat_template": TEMPLATE.replace("IMAGE", "<image>"),
    }
    if family == "smolvlm":
        images, videos = (
            transformers.SmolVLMImageProcessor(**sizes),
            transformers.SmolVLMVideoProcessor(**sizes),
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
    }[family.removesuffix("_moe")]
    sections = [part * text["head_dim"] // 8 for part in (2, 1, 1)]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    if family.startswith("qwen3"):
        text = _for_family(f"{family}_text", text)
    if family.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 1.0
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
    videos = "Qwen3VL" if family.startswith("qwen3") else "Qwen2VL"
    small = {"patch_size": 14, "size": {"shortest_edge": 28 * 28, "longest_edge": 256 * 256}}
    clip = "<|vision_start|><|video_pad|><|vision_end|>"
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(),
        tokenizer=tokenizer,
        video_processor=getattr(transformers, f"{videos}VideoProcessor")(**small),
        chat_template=TEMPLATE.replace("IMAGE", "".join(QWEN_TOKENS[:3])).replace("<video>", clip),
    )
    return config, processor
