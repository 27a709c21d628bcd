from transformers import AutoTokenizer


def get_tokenizer(tokenizer_name, *, tokenizer_mode, trust_remote_code, revision, **kwargs):
    return AutoTokenizer.from_pretrained(tokenizer_name, revision=revision, **kwargs)
