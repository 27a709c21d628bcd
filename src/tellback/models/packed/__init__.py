"""The packed path, which computes shared prompt prefixes once, on the harness's own models.

`scheduler.run_steps` is the main loop: it schedules a step, runs it, and processes its logits.

- `engine`, `support` and `vision` turn requests into groups of prompts.
- `tree` and `prefill` walk each group's prefix tree.
- `decode` and `drafts` choose the next tokens, and propose drafts copied from the prompt.
- `attention`, `cache` and `recurrent` hold the keys, values and recurrent states.
- `network`, `twin` and `fused` run a forward pass over the model's own weights.
- `device` sizes the batches, and `self_check` compares the logits with the model's own.

No family has attention code of its own. To pack another family, add its `model_type` to `support`
and run `pytest tests/models/packed`, which compares every family with transformers' `generate`.
"""
