"""What the package needs of torch's private Python interfaces."""

import contextlib
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Caller = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_callers: weakref.WeakKeyDictionary[type, Caller] = weakref.WeakKeyDictionary()
_observed_device_types: set[str] = set()


def uncompiled(*, compiles_callees: bool = False) -> Callable[[FunctionT], FunctionT]:
    """`torch.compile` leaves the function as it is, and ends its graph at a call to it.

    `torch.compiler.disable` would import all of Dynamo, which takes seconds.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip, as_usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT

    def decorate(function: FunctionT) -> FunctionT:
        strategy = frames._FrameExecStrategy(skip, as_usual if compiles_callees else skip)
        frames.set_code_exec_strategy(function.__code__, strategy)
        vars(function)["_torchdynamo_disable"] = True
        vars(function)["_torchdynamo_disable_msg"] = (
            "Ebbtide cannot act inside a compiled graph. Leave fullgraph off, or wrap further out"
        )
        return function

    return decorate


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


@uncompiled(compiles_callees=True)
def _call_unseen(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return function(*args, **kwargs)


def caller_for(module: torch.nn.Module) -> Caller:
    """A frame from which Dynamo compiles the same graphs of a forward as it would unwrapped.

    That is one graph, even of torch's own classes, except under an older torch's `Module.compile`.
    Dynamo keeps few versions of any one code object, so each class gets a copy.
    """
    if module._compiled_call_impl is not None and not hasattr(
        torch._dynamo.OptimizedModule, "_should_wrap_module_call_impl"
    ):
        return _call_unseen
    module_class = type(module)
    if module_class not in _callers:
        _callers[module_class] = types.FunctionType(_call.__code__.replace(), globals())
    return _callers[module_class]


@uncompiled()
def called_module() -> torch.nn.Module | None:
    """The module whose `__call__` has called the caller of this, if one has."""
    frame = sys._getframe(1).f_back
    if frame is None or frame.f_globals is not vars(torch.nn.modules.module):
        return None
    module: torch.nn.Module | None = frame.f_locals.get("self")
    return module


def is_replica(module: torch.nn.Module) -> bool:
    """It is what `nn.DataParallel` has made for one card."""
    return "_is_replica" in vars(module)


def weights_in(model: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, a tied one as often as it is used.

    `parameters()` and `buffers()` build a name for each, which takes a few percent of a short step.
    """
    found: list[torch.Tensor | None] = []
    modules, seen = [model], {id(model)}
    for module in modules:
        found += module._parameters.values()
        found += module._buffers.values()
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [weight for weight in found if weight is not None]


def step_hook_count(optimizer: torch.optim.Optimizer) -> int:
    """Of those that run before or after its step, its own and those of all optimizers."""
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return own + len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> Callable[[], Any]:
    step: Any = type(optimizer).step
    bare = step.__wrapped__ if getattr(step, "hooked", False) else step
    return types.MethodType(bare, optimizer)


def is_transforming() -> bool:
    """This call is inside a `torch.func` transform."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_fsdp_in_use() -> bool:
    """`fully_shard` makes a subclass for each class of module that it is given."""
    mixin = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return mixin is not None and bool(mixin.__subclasses__()) and torch.distributed.is_initialized()


def is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


@uncompiled()
def memory_fraction(device_type: str, index: int) -> float | None:
    """The share of the device that its allocator may take; None if torch does not say."""
    read = getattr(getattr(torch, device_type, None), "get_per_process_memory_fraction", None)
    return None if read is None else float(read(index))


@uncompiled()
def observe_refusals(device_type: str, observer: Callable[[int, int, int, int], None]) -> bool:
    """Returns whether the allocator calls the observer as it runs out. Only the first is added."""
    attach = getattr(torch._C, f"_{device_type}_attach_out_of_memory_observer", None)
    if attach is not None and device_type not in _observed_device_types:
        attach(observer)
        _observed_device_types.add(device_type)
    return attach is not None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """With torch 2.11, a checkpointed region's hooks stay on while its exception is alive."""
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as restoring:
        while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            restoring.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield
