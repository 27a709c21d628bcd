"""The tensors in files of weights, under names that do not depend on who saved them."""

import zipfile
from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from more_itertools import map_reduce
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from tellback.models.checkpoint.sources import File
from tellback.utils.errors import InputError

Tensors = dict[str, Tensor]
# Levels that PEFT, DDP, FSDP and torch.compile put into a name, or that transformers 5 moved.
_WRAPPERS = {
    *("base_model", "base_layer", "modules_to_save", "token_adapter", "default", "module"),
    *("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
    *("model", "language_model", "vision_model"),
}


def tensors_in(files: Iterable[File], device: Literal["cpu", "meta"] = "cpu") -> Tensors:
    """The files are mapped and not read, so only the values that are looked at cost time."""
    found: Tensors = {}
    for file in (file for file in files if not file.name.endswith(".json")):
        path = file.path
        try:
            stored = load_state_dict(path, map_location=device)
            if not all(isinstance(value, Tensor) for value in stored.values()):
                raise ValueError("it holds more than tensors")
        except Exception as error:  # each format's reader has errors of its own
            raise InputError(
                f"{file}: cannot be read as weights ({str(error).strip().splitlines()[0][:160]}). "
                "If it is still being written, wait. Otherwise copy or save it again."
            ) from None
        found |= stored
    return found


def holds_no_weights(file: File) -> bool:
    """Whether it is a trainer's state: an optimizer's, or one without fractional numbers."""
    try:
        if zipfile.is_zipfile(file.path) and not file.name.endswith(".npz"):
            with zipfile.ZipFile(file.path) as archive:
                if not any("/data/" in name for name in archive.namelist()):
                    return True
        stored = load_state_dict(file.path, map_location="meta")
    except Exception:
        return False
    return not _has_weights(stored)


def _has_weights(stored: object) -> bool:
    if isinstance(stored, Mapping):
        return "param_groups" not in stored and _has_weights(list(stored.values()))
    if isinstance(stored, list | tuple):
        return any(map(_has_weights, stored))
    return isinstance(stored, Tensor) and stored.is_floating_point() and stored.ndim > 0


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class Names:
    """Finds today's name for a module or a tensor that was saved under another."""

    def __init__(self, present: Iterable[str]) -> None:
        self._alike = map_reduce(present, plain_name)

    def find(self, saved: str) -> str | None:
        alike = self._alike.get(plain_name(saved), [])
        exact = [name for name in alike if f".{saved}".endswith(f".{name}")]
        return max(exact, key=len) if exact else alike[0] if len(alike) == 1 else None


def are_copies(tensors: Mapping[str, Tensor], originals: Mapping[str, Tensor]) -> bool:
    """Whether each of these tensors is among the originals, in any floating-point type."""
    names = Names(originals)
    # One format may spell out the tensors that another leaves to be tied.
    tables = [tensor for name, tensor in originals.items() if "embed" in name or "shared" in name]
    return all(
        is_same(tensor, originals[found])
        if (found := names.find(name))
        else any(is_same(tensor, table) for table in tables)
        for name, tensor in tensors.items()
    )


def is_same(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    narrower = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(one.to(narrower), other.to(narrower))
