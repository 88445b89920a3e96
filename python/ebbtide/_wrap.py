from typing import Literal, TypeVar, get_args

import torch
from torch import nn

from ebbtide import _native
from ebbtide._forward import Forward, runtimes_in, wrapped_in
from ebbtide._graph import Graph
from ebbtide._options import Amount, PathText, Verify, checked_device, require_module
from ebbtide._runtime import Runtime
from ebbtide._stats import Stats
from ebbtide._torch_internals import weights_in

ModuleT = TypeVar("ModuleT", bound=nn.Module)
TargetT = TypeVar("TargetT")
Mark = Literal["keep", "offload", "never_recompute"]


def wrap(
    model: ModuleT,
    budget: Amount = None,
    *,
    host_budget: Amount = None,
    link_bandwidth: Amount = None,
    recompute: bool = True,
    plan: PathText | None = None,
    verify: Verify = "all",
    split_ops: bool = True,
    offload_state: bool = True,
    device: torch.device | str | int | None = None,
) -> ModuleT:
    """Puts the model under a memory budget, and returns the same object.

    A step opens when its forward is entered with gradients on, and covers the loss and backward.
    The options are those of `Runtime`. Wrapping again replaces them.

    `device` takes the place of `model.to(device)`, and also serves a model that is larger than the
    device: what does not fit waits in host memory.
    """
    require_module("wrap", model)
    runtime = Runtime(
        budget,
        host_budget=host_budget,
        link_bandwidth=link_bandwidth,
        recompute=recompute,
        plan=plan,
        verify=verify,
        split_ops=split_ops,
        offload_state=offload_state,
    )
    target = None if device is None else checked_device(device)
    runtime._core.check_device(list(model.parameters()))
    Forward.install(model).set_runtime(runtime)
    if target is not None:
        runtime._core.begin_loading(target, weights_in(model))
        try:
            model.to(target)
        finally:
            runtime._core.end_loading(weights_in(model))
    return model


def unwrap(model: ModuleT) -> ModuleT:
    """Undoes `wrap`, if it was done, and returns the model. Existing graphs stay usable.

    State that is on the host comes back to the device, as far as that has room.
    Of a model that is not wrapped itself, such as DDP's, it unwraps the modules inside.
    """
    require_module("unwrap", model)
    for forward in wrapped_in(model):
        forward.set_runtime(None)
    return model


def _runtime_of(function: str, model: nn.Module) -> Runtime:
    require_module(function, model)
    runtimes = runtimes_in(model)
    if len(runtimes) != 1:
        holds = f", and {len(runtimes)} modules inside it are" if runtimes else ""
        raise ValueError(
            f"ebbtide.{function}: this module is not wrapped{holds}; pass what wrap() was given"
        )
    return runtimes[0]


def stats(model: nn.Module) -> Stats:
    """What the wrapped model's last step did. It may be inside another, such as DDP's."""
    return _runtime_of("stats", model).stats()


def graph(model: nn.Module) -> Graph:
    """The wrapped model's last recorded step, with its plan and what was measured of it."""
    return _runtime_of("graph", model).graph(model)


def mark(target: TargetT, how: Mark | None) -> TargetT:
    """Overrides the planner for a module or an op, and returns it. No marked op is ever replayed.

    Args:
        target: A module, an op such as `torch.ops.aten.addmm`, or an op's name, "aten::addmm".
            An op is marked in all its overloads, for the whole process.
        how: "keep" leaves what it saves for backward on the device. "offload" sends that to the
            host, as far as `host_budget` allows. "never_recompute" leaves the choice between
            those two to the planner. None removes the mark.
    """
    if how is not None and how not in get_args(Mark):
        raise ValueError(f"ebbtide.mark: how must be one of {get_args(Mark)} or None, not {how!r}")
    if isinstance(target, nn.Module):
        forward = Forward.install(target)
        forward.mark = how
        forward.remove_if_idle()
    else:
        _native.mark(_op_name(target), getattr(_native.Mark, how or "none"))
    return target


def _op_name(op: object) -> str:
    if isinstance(op, str):
        return op
    # An overload, a packet of overloads, or the result of torch.library.custom_op.
    packet = getattr(op, "overloadpacket", op)
    name = getattr(packet, "_qualified_op_name", None) or getattr(op, "_qualname", None)
    if not isinstance(name, str):
        raise TypeError(
            f"ebbtide.mark: expected a module or an op such as torch.ops.aten.addmm, not {op!r}"
        )
    return name
