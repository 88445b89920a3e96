"""Tells runtimes of the process's optimizers: what state they hold, and when they step."""

import functools
import gc
import inspect
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ebbtide import _native
from ebbtide._tensors import tensors_in
from ebbtide._torch_internals import is_fsdp_in_use, local_part, step_hook_count

_TRAINED_OUTSIDE_ANY_STEP = (
    "ebbtide: a wrapped model has been trained with no step open, and so without its budget. Its "
    "weights were used in a way that Ebbtide cannot see. Put forward and backward inside "
    "`with runtime.step():`, after `runtime = ebbtide.Runtime(budget)`."
)
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_watches: "weakref.WeakSet[OptimizerWatch]" = weakref.WeakSet()
_watch_numbers = itertools.count()
# Each with what tells whether it has changed.
_states: weakref.WeakKeyDictionary[Optimizer, tuple[object, _native.OptimizerState]] = (
    weakref.WeakKeyDictionary()
)
_foreseen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def _parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _state_of(optimizer: Optimizer) -> _native.OptimizerState:
    """Reads it anew only if it has changed: a process may have many large optimizers."""
    # Some optimizers, such as L-BFGS, add to lists in their state as they go.
    first = next(iter(optimizer.state.values()), None)
    key = id(optimizer.state), len(optimizer.state), sum(1 for _ in tensors_in(first))
    known = _states.get(optimizer)
    if known is None or known[0] != key or known[1].is_stale():
        pairs = [
            (local_part(parameter), local_part(tensor))
            for parameter, state in list(optimizer.state.items())
            if isinstance(parameter, torch.Tensor)
            for tensor in tensors_in(state)
        ]
        known = _states[optimizer] = key, _native.OptimizerState(pairs)
    return known[1]


def _is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _is_made_of_ops(optimizer: Optimizer) -> bool:
    """Nothing but torch's own code runs between Ebbtide's two hooks."""
    return _is_torchs_own(optimizer) and step_hook_count(optimizer) == len(_HOOKS)


def _foreseen_bytes(optimizer: Optimizer) -> int:
    # Most programs never need the meta device.
    from ebbtide._offline.update import state_bytes_after_update

    if optimizer not in _foreseen:
        _foreseen[optimizer] = state_bytes_after_update(optimizer)
    return _foreseen[optimizer]


class OptimizerWatch:
    """One runtime's view of the optimizers."""

    def __init__(self, core: _native.RuntimeCore) -> None:
        self._core = core
        self._has_searched = False
        self._updated_since_forward: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updating: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._model: weakref.ref[torch.nn.Module] | None = None
        # As it was when a step last opened, or the model was wrapped.
        self._outside_save_count = 0
        self._has_had_step = False
        self._number = next(_watch_numbers)
        _watches.add(self)

    def expect_training_of(self, model: torch.nn.Module | None) -> None:
        """A warning follows, once, if it is ever trained with no step open."""
        self._model = None if model is None or self._core.is_disabled() else weakref.ref(model)
        self._outside_save_count = _native.outside_save_count()

    def claim_on(self, weights: list[torch.Tensor]) -> tuple[int, int] | None:
        """Higher for the runtime that is likelier to train these; None if it surely does not."""
        if model := self._model and self._model():
            return None if set(weights).isdisjoint(model.parameters()) else (2, self._number)
        if self._core.has_weight_among(weights):
            return 1, self._number
        # A runtime learns of its models only in its first step.
        return None if self._has_had_step else (0, self._number)

    def is_updating(self, optimizer: Optimizer) -> bool:
        return optimizer in self._updating

    def warn_if_idle(self, optimizer: Optimizer) -> None:
        model = self._model() if self._model else None
        has_had_step = self._has_had_step and optimizer not in self._updated_since_forward
        if (
            model is None
            or has_had_step
            or _native.outside_save_count() == self._outside_save_count
        ):
            return
        trained = {p for p in _parameters_of(optimizer) if p.grad is not None}
        if not trained.isdisjoint(model.parameters()):
            self._model = None
            warnings.warn(_TRAINED_OUTSIDE_ANY_STEP, stacklevel=2)

    def before_forward(self) -> list[_native.OptimizerState]:
        """Returns the state of every optimizer. The runtime picks out that of its weights."""
        if not self._has_searched:
            # State that was loaded, or made before the wrapping, has been through no hook.
            _optimizers.update(_existing_optimizers())
            self._has_searched = True
        self._updated_since_forward.clear()
        self._outside_save_count, self._has_had_step = _native.outside_save_count(), True
        return [_state_of(optimizer) for optimizer in list(_optimizers)]

    def foresee_state_bytes(self, weights: list[torch.Tensor]) -> int:
        """What the weights' optimizers that have yet to step will hold, if it may not fit."""
        # Another's step may launch kernels by pointer, and a meta tensor's is null.
        fresh = [each for each in list(_optimizers) if not each.state and _is_torchs_own(each)]
        if not fresh or not self._core.may_move_state_of(weights):
            return 0
        ours = set(weights)
        return sum(_foreseen_bytes(o) for o in fresh if not ours.isdisjoint(_parameters_of(o)))

    @staticmethod
    def shards() -> list[torch.Tensor]:
        """Of every optimizer's sharded parameters. In forward, a module shows the gathered ones."""
        parameters = (p for optimizer in list(_optimizers) for p in _parameters_of(optimizer))
        return [local_part(p) for p in parameters if local_part(p) is not p]

    def before_update(
        self, optimizer: Optimizer, *, has_closure: bool, is_made_of_ops: bool
    ) -> None:
        # Otherwise the gradients come from training that this runtime had no part in.
        if optimizer in self._updated_since_forward and not has_closure:
            return
        parameters = [local_part(p) for p in _parameters_of(optimizer)]
        if self._core.begin_update(parameters, is_made_of_ops):
            self._updating.add(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._updating:
            self._updating.remove(optimizer)
            self._updated_since_forward.add(optimizer)
            self._core.end_update(_state_of(optimizer))


def optimizers_of(model: torch.nn.Module) -> list[Optimizer]:
    """Torch's own, which are sure to run on shapes alone."""
    weights = set(model.parameters())
    ours = (each for each in list(_optimizers) if not weights.isdisjoint(_parameters_of(each)))
    return list(filter(_is_torchs_own, ours))


def before_loading(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Lets one runtime send to the host what does not fit of the state that is about to come."""
    weights = list(_parameters_of(optimizer))
    claims = {claim: watch for watch in list(_watches) if (claim := watch.claim_on(weights))}
    size_bytes = sum(tensor.nbytes for tensor in tensors_in(state_dict.get("state")))
    if claims and size_bytes > 0 and not is_fsdp_in_use():
        claims[max(claims)]._core.expect_optimizer_state(weights, size_bytes)


def drop_weak_references(*tensors: torch.Tensor) -> None:
    for watch in list(_watches):
        watch._core.drop_weak_references(tensors)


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


def _begin_update(optimizer: Optimizer, *, has_closure: bool, is_made_of_ops: bool) -> None:
    for watch in list(_watches):
        watch.before_update(optimizer, has_closure=has_closure, is_made_of_ops=is_made_of_ops)
    # One model's step may have taken another's weights in.
    if not has_closure and not any(watch.is_updating(optimizer) for watch in list(_watches)):
        for watch in list(_watches):
            watch.warn_if_idle(optimizer)


def _announcing(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    """The update proper begins only once the closure has run, and may call it again."""

    @functools.wraps(closure)
    def announced(*args: Any, **kwargs: Any) -> Any:
        _begin_update(optimizer, has_closure=True, is_made_of_ops=False)
        result = closure(*args, **kwargs)
        _begin_update(optimizer, has_closure=True, is_made_of_ops=_is_made_of_ops(optimizer))
        return result

    return announced


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not _watches or torch.compiler.is_compiling():
        return None
    _optimizers.add(optimizer)
    has_closure = any(callable(value) for value in (*args, *kwargs.values()))
    is_made_of_ops = not has_closure and _is_made_of_ops(optimizer)
    _begin_update(optimizer, has_closure=has_closure, is_made_of_ops=is_made_of_ops)
    if not has_closure:
        return None

    def announced(value: Any) -> Any:
        # Another's optimizer may take a module, say, and do more with it than call it.
        is_closure = inspect.isfunction(value) or (callable(value) and _is_torchs_own(optimizer))
        return _announcing(optimizer, value) if is_closure else value

    return tuple(map(announced, args)), {name: announced(value) for name, value in kwargs.items()}


def _after_step(optimizer: Optimizer, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
    if not _watches or torch.compiler.is_compiling():
        return
    for watch in list(_watches):
        watch.after_update(optimizer)


_HOOKS = (
    register_optimizer_step_pre_hook(_before_step),
    register_optimizer_step_post_hook(_after_step),
)
