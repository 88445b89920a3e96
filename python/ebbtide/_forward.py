import collections
import contextlib
import gc
import inspect
import warnings
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from ebbtide import _native
from ebbtide._calls import Call, note_call
from ebbtide._runtime import Runtime
from ebbtide._sharding import ShardedForward
from ebbtide._tensors import named_weights, tensors_in
from ebbtide._torch_internals import (
    Caller,
    called_module,
    caller_for,
    is_fsdp_in_use,
    is_replica,
    is_transforming,
    uncompiled,
    weights_in,
)

_UNDER_A_TRANSFORM = (
    "ebbtide: this call is inside a torch.func transform, whose tensors cannot be evicted, so it "
    "runs without the budget. A transform inside a wrapped model's forward is fine."
)
_UNDER_DATA_PARALLEL = (
    "ebbtide: nn.DataParallel has copied a wrapped model to several cards, but a budget is for "
    "one. Trainer does that wherever two are visible. Set CUDA_VISIBLE_DEVICES to one card, or "
    "start a process for each with torchrun."
)

_MOST_CALLS_IN_A_TRACED_STEP = 16
_forwards: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Forward]]" = (
    weakref.WeakKeyDictionary()
)
# A model stays wrapped even if a library throws its forward away. One that has replaced another may
# refer to the module, so that is kept in the module itself, under this name.
_KEPT_NAME = "_ebbtide_forward"
_kept: "weakref.WeakKeyDictionary[nn.Module, Forward]" = weakref.WeakKeyDictionary()


def _has_own_forward(module: nn.Module) -> bool:
    """A pickle of a model that Accelerate has prepared, for one, comes back with its class's."""
    own = vars(module).get("forward")
    is_inherited = isinstance(own, MethodType) and own.__func__ is type(module).forward
    return own is not None and not is_inherited


class _Entry:
    """What one call has opened."""

    step: _native.Scope | None = None
    sharded: ShardedForward | None = None
    marked: _native.MarkScope | None = None

    @uncompiled()
    def close(self, result: object, *, has_failed: bool) -> None:
        if self.marked is not None:
            self.marked.close()
        if self.step is None:
            return
        try:
            if self.sharded is not None:
                self.sharded.close(result)
            if self.step.needs_hold():
                for tensor in tensors_in(result):
                    self.step.hold_by(tensor)
        finally:
            self.step.close(has_failed)


class Forward:
    """Stands in for one module's `forward`, as an attribute of that instance.

    Unlike hooks, it also sees direct calls of `forward`, and always gets to clean up. It refers to
    the module weakly, so that `del model` frees the weights at once.
    """

    def __init__(
        self,
        module: nn.Module,
        replaced: Callable[..., Any] | None,
        runtime: Runtime | None = None,
        mark: str | None = None,
    ) -> None:
        self._module = weakref.ref(module)
        self._replaced = replaced
        self._calls = collections.deque[Call](maxlen=_MOST_CALLS_IN_A_TRACED_STEP)
        self.runtime = runtime
        self.mark = mark
        self.__name__ = "forward"
        _forwards[module] = weakref.ref(self)
        if runtime is not None:
            self._expect_training(runtime)

    def _expect_training(self, runtime: Runtime) -> None:
        if self._replaced is None:
            _kept[self.module] = self
        else:
            vars(self.module)[_KEPT_NAME] = self
        runtime._optimizers.expect_training_of(self.module)
        runtime._core.expect_parts()

    @staticmethod
    def find(module: nn.Module) -> "Forward | None":
        """Also finds it under whatever other libraries have put over it since."""
        found = _forwards.get(module)
        if found and _has_own_forward(module):
            return found()
        return _kept.get(module) or vars(module).get(_KEPT_NAME)

    @staticmethod
    def install(module: nn.Module) -> "Forward":
        forward = Forward.find(module)
        if forward is None:
            # A scripted module's class has no forward to fall back on.
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            replaced = module.forward if is_scripted else vars(module).get("forward")
            forward = vars(module)["forward"] = Forward(module, replaced)
        elif not _has_own_forward(module):
            vars(module)["forward"], forward._replaced = forward, None
        return forward

    def set_runtime(self, runtime: Runtime | None) -> None:
        if self.runtime is not None:
            _kept.pop(self.module, None)
            vars(self.module).pop(_KEPT_NAME, None)
            self.runtime._optimizers.expect_training_of(None)
            self.runtime._core.retire(runtime is None)
        self.runtime = runtime
        if runtime is not None:
            self._expect_training(runtime)
        self.remove_if_idle()

    def remove_if_idle(self) -> None:
        attributes = vars(self.module)
        if self.runtime or self.mark or attributes.get("forward") is not self:
            return
        del _forwards[self.module], attributes["forward"]
        if self._replaced is not None:
            attributes["forward"] = self._replaced

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("ebbtide: keep a reference to the module, not only to its forward")
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this, and training frameworks read the signature."""
        return self._forward_of(self.module)

    def _forward_of(self, module: nn.Module) -> Callable[..., Any]:
        if self._replaced is not None:
            return self._replaced
        bound: Callable[..., Any] = type(module).forward.__get__(module)
        return bound

    @property
    def __func__(self) -> Callable[..., Any]:
        """As of a method. Accelerate takes a forward apart, and binds this to the module again."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            own = self if module is self._module() else Forward.find(module)
            return (own or type(module).forward.__get__(module))(*args, **kwargs)

        signature = inspect.signature(self)
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(
            parameters=[first, *signature.parameters.values()]
        )
        return forward

    @uncompiled(compiles_callees=True)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, forward, entry = self._enter(called_module(), args, kwargs)
        result, has_failed = None, True
        try:
            result = call(forward, args, kwargs)
            has_failed = False
            return result
        finally:
            entry.close(result, has_failed=has_failed)

    @uncompiled()
    def _enter(
        self, called: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Caller, Callable[..., Any], _Entry]:
        # A shallow copy of the module has the same attributes, and so this forward.
        if called is None or vars(called).get("forward") is not self:
            called = self.module
        module, entry = called, _Entry()
        call, forward = caller_for(module), self._forward_of(module)
        if self.runtime is not None:
            self._open_step(self.runtime, module, (args, kwargs), entry)
        if self.mark is not None:
            entry.marked = _native.MarkScope(getattr(_native.Mark, self.mark))
        return call, forward, entry

    def _open_step(
        self, runtime: Runtime, module: nn.Module, inputs: object, entry: _Entry
    ) -> None:
        if is_replica(module) and not runtime._core.is_disabled():
            raise RuntimeError(_UNDER_DATA_PARALLEL)
        if not torch.is_grad_enabled():
            runtime._core.note_call_without_graph()
        elif is_transforming():
            warnings.warn(_UNDER_A_TRANSFORM, stacklevel=3)
        else:
            self._calls.append(call := note_call(module, inputs))
            entry.step = runtime._open(module, inputs, is_explicit=False, call_number=call.number)
            if is_fsdp_in_use():
                entry.sharded = ShardedForward(module)

    def __reduce__(self) -> tuple[type["Forward"], tuple[Any, ...]]:
        replaced = self._replaced if _has_own_forward(self.module) else None
        return Forward, (self.module, replaced, self.runtime, self.mark)


def wrapped_in(model: nn.Module) -> list[Forward]:
    """The model's own if it is wrapped, and otherwise those of the modules inside it."""
    forwards = [Forward.find(module) for module in model.modules()]
    wrapped = [forward for forward in forwards if forward and forward.runtime]
    return wrapped[:1] if forwards[0] in wrapped else wrapped


def _wrapped_models() -> list[tuple[nn.Module, Runtime]]:
    found = [(module, Forward.find(module)) for module in list(_forwards)]
    return [(module, forward.runtime) for module, forward in found if forward and forward.runtime]


@uncompiled()
def wrapped_weights() -> list[torch.Tensor]:
    return [weight for module, _ in _wrapped_models() for weight in weights_in(module)]


@uncompiled()
def enter_model_of(weight: torch.Tensor) -> _native.Scope | None:
    """For an op on the weight outside any step. Of nested wrapped models, the outermost rules."""
    models = [(weights_in(module), module, runtime) for module, runtime in _wrapped_models()]
    for weights, module, runtime in sorted(models, key=lambda model: -len(model[0])):
        if any(each is weight for each in weights):
            return runtime._open(module, (), is_explicit=False, is_part_call=True)
    return None


def all_named_weights() -> list[tuple[str, torch.Tensor]]:
    """Of every model in the process, since `Runtime.step` is told of none."""
    # type(), since isinstance() runs the __class__ property of proxies and lazy modules.
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    modules = [each for each in (*_forwards, *found) if "_modules" in vars(each)]
    inner = {id(child) for module in modules for child in module.children()}
    outermost = (module for module in modules if id(module) not in inner)
    named: list[tuple[str, torch.Tensor]] = []
    for module in outermost:
        # It may be anybody's, and half made.
        with contextlib.suppress(Exception):
            named += named_weights(module, "")
    return named


def runtimes_in(model: nn.Module) -> list[Runtime]:
    return [forward.runtime for forward in wrapped_in(model) if forward.runtime]
