"""Reads tensors from weight files, and matches their names across trainers and versions."""

import zipfile
from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from more_itertools import map_reduce
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from tellback.models.checkpoint.places import File
from tellback.utils.errors import InputError

Tensors = dict[str, Tensor]
# Levels that PEFT, DDP, FSDP and torch.compile put into a name, or that transformers 5 moved.
_WRAPPERS = {
    *("base_model", "base_layer", "modules_to_save", "token_adapter", "default", "module"),
    *("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
    *("model", "language_model", "vision_model"),
}


def read_tensors(files: Iterable[File], device: Literal["cpu", "meta"] = "cpu") -> Tensors:
    """Returns the tensors in weight files by name. The files are memory-mapped, not read."""
    tensors: Tensors = {}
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
        tensors |= stored
    return tensors


def holds_no_weights(file: File) -> bool:
    """Returns whether a file holds only training state: an optimizer's, or no float tensors."""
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
    """Returns whether a loaded object has float tensors anywhere outside an optimizer's state."""
    if isinstance(stored, Mapping):
        return "param_groups" not in stored and _has_weights(list(stored.values()))
    if isinstance(stored, list | tuple):
        return any(map(_has_weights, stored))
    return isinstance(stored, Tensor) and stored.is_floating_point() and stored.ndim > 0


def strip_wrappers(name: str) -> str:
    """Returns a tensor's or a module's name without the levels that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class NameResolver:
    """Finds the current name of a module or a tensor that was saved under another name."""

    def __init__(self, present: Iterable[str]) -> None:
        """Indexes the model's current names by their form without wrappers such as `module`."""
        self._by_plain_name = map_reduce(present, strip_wrappers)

    def find(self, saved: str) -> str | None:
        """Returns the current name for a saved name, or None if there is no unambiguous match."""
        candidates = self._by_plain_name.get(strip_wrappers(saved), [])
        exact = [name for name in candidates if f".{saved}".endswith(f".{name}")]
        if exact:
            return max(exact, key=len)
        return candidates[0] if len(candidates) == 1 else None


def are_copies(tensors: Mapping[str, Tensor], originals: Mapping[str, Tensor]) -> bool:
    """Returns whether each of these tensors is among the originals, in any floating-point type."""
    names = NameResolver(originals)
    # One format may spell out the tensors that another leaves to be tied.
    tables = [tensor for name, tensor in originals.items() if "embed" in name or "shared" in name]
    return all(
        are_equal_tensors(tensor, originals[match])
        if (match := names.find(name))
        else any(are_equal_tensors(tensor, table) for table in tables)
        for name, tensor in tensors.items()
    )


def are_equal_tensors(one: Tensor, other: Tensor) -> bool:
    """Returns whether two tensors are equal in the narrower of their two dtypes."""
    if one.shape != other.shape:
        return False
    narrower = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(one.to(narrower), other.to(narrower))
