"""Finds what an optimizer holds and what its update takes, by running it on the meta device."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from ebbtide import _native
from ebbtide._errors import TraceError
from ebbtide._offline.meta_mode import MetaMode
from ebbtide._offline.twins import Twins
from ebbtide._tensors import tensors_in

Factory = Callable[[list[nn.Parameter]], optim.Optimizer]
OptimizerLike = str | optim.Optimizer | Factory | Sequence[optim.Optimizer] | None

FACTORIES: dict[str, Factory] = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "sgd": optim.SGD,
    "sgd-momentum": functools.partial(optim.SGD, momentum=0.9),
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
}


class Update(NamedTuple):
    state_bytes: int
    temporary_bytes: int


def _bytes_of(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tensors) if tensor.is_meta)


def _optimizers(given: OptimizerLike, parameters: list[nn.Parameter]) -> list[optim.Optimizer]:
    if isinstance(given, str):
        if given.lower() not in FACTORIES:
            raise ValueError(f"ebbtide: optimizer: {given!r} is none of {', '.join(FACTORIES)}")
        given = FACTORIES[given.lower()]
    made = given(parameters) if callable(given) else given
    optimizers = list(made) if isinstance(made, Sequence) else [made]
    if not all(isinstance(each, optim.Optimizer) for each in optimizers):
        raise TypeError(
            "ebbtide: optimizer: expected a name, an optimizer, a list of them, or a function "
            f"from parameters to one, not {given!r}"
        )
    return optimizers  # type: ignore[return-value]


def _stand_in(real: optim.Optimizer, twins: Twins, *, is_for_cpu: bool) -> optim.Optimizer:
    """With no hooks, and without the `step` that a scheduler binds to the real one."""
    twin = object.__new__(type(real))
    for name, value in vars(real).items():
        if name != "step":
            vars(twin)[name] = collections.OrderedDict() if name.endswith("_hooks") else value
    # Some make their state as they are made.
    twin.state = collections.defaultdict(dict)
    for parameter, state in real.state.items():
        twin.state[twins.of(parameter)] = twins.of_all(state)
        # The count of steps is read, so it must be real.
        if isinstance(state.get("step"), Tensor):
            twin.state[twins.of(parameter)]["step"] = torch.ones(())
    twin.param_groups = []
    for group in real.param_groups:
        settings = {**group, "params": [twins.of(parameter) for parameter in group["params"]]}
        if settings.get("foreach", False) is None:
            settings["foreach"] = not is_for_cpu and not group.get("fused")
        # The meta device has neither. Updating one weight at a time takes about as little.
        settings |= {key: False for key in ("fused", "capturable") if key in settings}
        twin.param_groups.append(settings)
    return twin


def _measure(optimizer: optim.Optimizer, twins: Twins, *, is_for_cpu: bool) -> Update:
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if not trained:
        return Update(_bytes_of(optimizer.state), 0)
    for parameter in trained:
        parameter.grad = torch.empty_like(parameter)
    standing = [*trained, *(p.grad for p in trained), *tensors_in(optimizer.state)]
    with contextlib.closing(_native.Tracer(is_for_cpu, standing, [])) as tracer:
        try:
            with MetaMode(twins):
                optimizer.step()
        except TraceError:
            # Adafactor reads norms, but has made all its state by then.
            if not all(optimizer.state.get(parameter) for parameter in trained):
                raise
        peak_bytes = tracer.finish([]).floor_bytes
    state_bytes = _bytes_of(optimizer.state)
    return Update(state_bytes, max(peak_bytes - state_bytes - 2 * _bytes_of(trained), 0))


def measure_update(model: nn.Module, given: OptimizerLike, *, is_for_cpu: bool) -> Update | None:
    """Neither the model nor an optimizer that is given is changed."""
    if given is None:
        return None
    twins = Twins()
    parameters: list[Any] = [twins.of(p) for p in model.parameters() if p.requires_grad]
    updates = [
        _measure(_stand_in(optimizer, twins, is_for_cpu=is_for_cpu), twins, is_for_cpu=is_for_cpu)
        for optimizer in (_optimizers(given, parameters) if parameters else [])
    ]
    return Update(
        sum(update.state_bytes for update in updates),
        max((update.temporary_bytes for update in updates), default=0),
    )
