"""Finds, validates and assembles a checkpoint's weights, adapter, processor and chat template.

The modules run in this order. The first three import no torch, so that a model's identity is quick
to compute.

- `places` lists the files of a folder or a hub repository.
- `layout` classifies each file by its name. Add a trainer's new layout here.
- `sources` selects the files that make up the model, and hashes them.
- `processors` and `chat_format` assemble the processor and its chat template.
- `tensors`, `weights` and `adapters` check the stored tensors against a model on the meta device.
- `pretrained` runs these checks for a `ModelSpec`.
"""
