"""A second tree of modules over a model's own weights, which can be rebuilt freely.

The model itself is never touched, so a caller who passed it in can go on using it at any time.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_SHARED = ("_parameters", "_buffers")


def twin_of(module: Any) -> Any:
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        is_own_table = name.startswith("_") and name not in _SHARED and isinstance(value, dict)
        vars(twin)[name] = value.copy() if is_own_table else _rebound(value, module, twin)
    twin._compiled_call_impl = None
    for name, child in module._modules.items():
        twin._modules[name] = child if child is None else twin_of(child)
    return twin


def can_have_twin(model: nn.Module) -> bool:
    """A `forward` that was replaced by a closure would lead from the twin back to the model."""
    return all(
        _rebound(forward, module, None) is not forward
        for module in model.modules()
        if (forward := vars(module).get("forward")) and next(module.children(), None) is not None
    )


def is_plain(module: nn.Module) -> bool:
    """Whether it does only what its class says, so that an equivalent may replace it."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def replace_modules(twin: nn.Module, replacement: Callable[[Any], nn.Module | None]) -> None:
    """Replaces each module for which `replacement` gives another, from the leaves up."""
    for name, child in twin.named_children():
        replace_modules(child, replacement)
        if (new := replacement(child)) is not None:
            twin._modules[name] = new


def _rebound(value: Any, module: nn.Module, twin: Any) -> Any:
    """Device maps and kernel libraries replace a module's methods with ones tied to it."""
    if isinstance(value, MethodType) and value.__self__ is module:
        return partial(value.__func__, twin)
    if isinstance(value, partial) and value.args and value.args[0] is module:
        return partial(value.func, twin, *value.args[1:], **value.keywords)
    return value
