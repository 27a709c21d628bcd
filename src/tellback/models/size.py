"""How many parameters a model has, without loading it."""

import math
import re
from contextlib import suppress
from pathlib import Path

from tellback.models.spec import ModelSpec

_SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(\d+(?:\.\d+)?)([mb])(?![a-z0-9])", re.IGNORECASE)


def parameter_count(spec: ModelSpec) -> int | None:
    """From a name such as `…-7B-…`, else from a local checkpoint's headers."""
    name = spec.sources.weights if "base" in spec.revisions else spec.args.get("pretrained")
    name = str(name or spec.name)
    if stated := _SIZE_IN_NAME.search(Path(name).name):
        return round(float(stated[1]) * (1e9 if stated[2] in "bB" else 1e6))
    from safetensors import SafetensorError, safe_open

    total = 0
    for file in Path(name).expanduser().glob("*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            total += sum(math.prod(tensors.get_slice(key).get_shape()) for key in names)
    return total or None
