"""Stands between a program and the few calls of torch's that Ebbtide must see and has no hook for.

Each patch calls what it replaces, and changes nothing for tensors that no runtime knows.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from ebbtide import _native
from ebbtide._optimizers import before_loading, drop_weak_references
from ebbtide._torch_internals import uncompiled


def _keep_saved_tensors_themselves() -> None:
    """Under saved-tensor hooks, autograd gives backward new objects."""
    unpack: Any = vars(torch._C._FunctionBase)["saved_tensors"].__get__

    @uncompiled()
    def saved_tensors(ctx: object) -> tuple[torch.Tensor | None, ...]:
        return _native.as_they_were_saved(unpack, ctx)

    BackwardCFunction.saved_tensors = property(saved_tensors)  # type: ignore[assignment]


def _let_go_before_a_swap() -> None:
    """`swap_tensors` refuses a tensor to which anything has a weak reference."""
    swap = torch._C._swap_tensor_impl

    def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
        drop_weak_references(first, second)
        swap(first, second)

    torch._C._swap_tensor_impl = swap_tensors  # type: ignore[assignment]


def _watch_optimizers_load() -> None:
    """It copies all state to the weights' device, before any step has shown whether that fits."""
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        before_loading(self, state_dict)
        load(self, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _exporting_an_alias(export: Callable[..., object]) -> Callable[..., object]:
    @uncompiled()
    @functools.wraps(export)
    def export_alias(tensor: object, /, *args: Any, **kwargs: Any) -> object:
        if isinstance(tensor, torch.Tensor):
            tensor = _native.before_export(tensor)
        return export(tensor, *args, **kwargs)

    return export_alias


def watch_exports() -> None:
    """A DLPack view holds its tensor, so the life of an alias shows how long the view lasts."""
    for owner, name in (
        (torch._C, "_to_dlpack"),
        (torch._C, "_to_dlpack_versioned"),
        (torch.utils.dlpack, "to_dlpack"),
        (torch, "to_dlpack"),
    ):
        setattr(owner, name, _exporting_an_alias(getattr(owner, name)))


@functools.cache
def patch_torch() -> None:
    _keep_saved_tensors_themselves()
    _let_go_before_a_swap()
    _watch_optimizers_load()


@functools.cache
def report_pointers() -> None:
    """For torch 2.11, which does not tell when Triton, Inductor or CuPy takes a pointer."""
    take_pointer = torch.Tensor.data_ptr

    @uncompiled()
    @functools.wraps(take_pointer)
    def data_ptr(tensor: torch.Tensor, /) -> int:
        _native.note_pointer(tensor)
        return take_pointer(tensor)

    torch.Tensor.data_ptr = data_ptr  # type: ignore[method-assign, assignment]
