"""Tells runtimes of the process's optimizers: what state they hold, and when they step."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ebbtide import _native
from ebbtide._tensors import tensors_in

_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_watches: "weakref.WeakSet[OptimizerWatch]" = weakref.WeakSet()


class OptimizerWatch:
    """One runtime's view of the optimizers."""

    def __init__(self, core: _native.RuntimeCore) -> None:
        self._core = core
        self._has_searched = False
        self._updated_since_forward: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updating: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        _watches.add(self)

    def before_forward(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns (parameter, state) pairs on the CPU. A GPU's allocator counts them by itself."""
        if not self._has_searched:
            # State that was loaded, or made before the wrapping, has been through no hook.
            _optimizers.update(_existing_optimizers())
            self._has_searched = True
        self._updated_since_forward.clear()
        return [
            (parameter, tensor)
            for optimizer in list(_optimizers)
            for parameter, state in list(optimizer.state.items())
            if isinstance(parameter, torch.Tensor) and parameter.is_cpu
            for tensor in tensors_in(state)
        ]

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        # Otherwise the gradients come from training that this runtime had no part in.
        if optimizer in self._updated_since_forward and not has_closure:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if self._core.begin_update(parameters):
            self._updating.add(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._updating:
            self._updating.remove(optimizer)
            self._updated_since_forward.add(optimizer)
            self._core.end_update(list(tensors_in(optimizer.state)))


def _with_subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _existing_optimizers() -> list[Optimizer]:
    # type(), since isinstance() runs the __class__ property of proxies and lazy modules.
    return [
        found
        for found in gc.get_referrers(*_with_subclasses(Optimizer))
        if issubclass(type(found), Optimizer) and "state" in vars(found)
    ]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _watches or torch.compiler.is_compiling():
        return
    _optimizers.add(optimizer)
    has_closure = any(callable(value) for value in (*args, *kwargs.values()))
    for watch in list(_watches):
        watch.before_update(optimizer, has_closure)


def _after_step(optimizer: Optimizer, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
    if not _watches or torch.compiler.is_compiling():
        return
    for watch in list(_watches):
        watch.after_update(optimizer)


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
