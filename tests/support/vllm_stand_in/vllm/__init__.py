"""The part of vLLM 0.35 that tellback and the harness call, computed by transformers.

It takes only names that vLLM takes, and keeps its awkward habits: it prints to descriptor 1,
ignores a checkpoint's generation defaults, and adds special tokens to every text prompt. After a
reload it keeps its caches, its first end tokens, and any weight that the new files lack.
"""

from vllm.engine import LLM, EngineArgs, LLMEngine, SamplingParams

TextPrompt = TokensPrompt = dict
__all__ = ["LLM", "EngineArgs", "LLMEngine", "SamplingParams", "TextPrompt", "TokensPrompt"]
