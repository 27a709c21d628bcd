"""Builds a twin: a copy of a model's module tree that shares its weights. The twin can be modified
freely, while a caller who passed in the model goes on using the untouched original."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_SHARED = ("_parameters", "_buffers")


def build_twin(module: Any) -> Any:
    """Returns a recursive copy of a module that shares the module's parameters and buffers."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        is_own_table = name.startswith("_") and name not in _SHARED and isinstance(value, dict)
        vars(twin)[name] = value.copy() if is_own_table else _rebind_to_twin(value, module, twin)
    twin._compiled_call_impl = None
    for name, child in module._modules.items():
        twin._modules[name] = child if child is None else build_twin(child)
    return twin


def can_build_twin(model: nn.Module) -> bool:
    """Returns False if a `forward` was replaced by a closure, which would call the original."""
    return all(
        _rebind_to_twin(forward, module, None) is not forward
        for module in model.modules()
        if (forward := vars(module).get("forward")) and next(module.children(), None) is not None
    )


def is_unpatched(module: nn.Module) -> bool:
    """Returns whether a module has no hooks and no replaced `forward`."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def replace_modules(twin: nn.Module, replacement: Callable[[Any], nn.Module | None]) -> None:
    """Replaces each module for which `replacement` gives another, from the leaves up."""
    for name, child in twin.named_children():
        replace_modules(child, replacement)
        if (new := replacement(child)) is not None:
            twin._modules[name] = new


def _rebind_to_twin(value: Any, module: nn.Module, twin: Any) -> Any:
    """Rebinds a method or partial from `module` to `twin`. Other values are returned unchanged."""
    if isinstance(value, MethodType) and value.__self__ is module:
        return partial(value.__func__, twin)
    if isinstance(value, partial) and value.args and value.args[0] is module:
        return partial(value.func, twin, *value.args[1:], **value.keywords)
    return value
