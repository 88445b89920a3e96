import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ebbtide import _native
from ebbtide._graph import Graph, model_name
from ebbtide._optimizers import OptimizerWatch
from ebbtide._options import (
    Amount,
    PathText,
    Verify,
    checked_amount,
    checked_flag,
    checked_path,
    checked_verify,
    require_module,
)
from ebbtide._stats import Stats
from ebbtide._tensors import named_weights, tensors_in
from ebbtide._torch_internals import is_fsdp_in_use, local_part, uncompiled, weights_in
from ebbtide._torch_patches import patch_torch


class Runtime:
    """One budget over several models, or several backward passes, in one step.

    Args:
        budget: The most tensor memory on the device at any moment of a step: bytes, "7GiB",
            "7.5 GB", or "90%" of the device. Default: what the device has free; steps leave a
            margin of it where they can.
        host_budget: The most host memory for offload; 0 turns offload off. Default: half of the
            available RAM on a GPU, 0 on the CPU.
        link_bandwidth: Bytes a second each way, also as "12GB/s". On a GPU it replaces the
            measured rate; on the CPU it paces the copy threads.
        recompute: False turns recomputation off.
        plan: A plan file. It is followed once the first step has shown that it matches. If it does
            not, there is a warning, and a new plan is made.
        verify: How much of each recomputed tensor is compared with the original: "all", "sample"
            or "off". If they differ, backward raises RuntimeError, and the step can be run again.
        split_ops: False never runs a chain of ops in pieces, nor moves a tensor that the program
            still holds. Either happens only where the budget cannot be kept otherwise.
        offload_state: False leaves weights, gradients and optimizer state on the device. Otherwise
            they wait in host memory, inside `host_budget`, where nothing else keeps the budget.

    Raises:
        ValueError, TypeError: An option is malformed. The message names it.
    """

    def __init__(
        self,
        budget: Amount = None,
        *,
        host_budget: Amount = None,
        link_bandwidth: Amount = None,
        recompute: bool = True,
        plan: PathText | None = None,
        verify: Verify = "all",
        split_ops: bool = True,
        offload_state: bool = True,
    ) -> None:
        self._core = _native.RuntimeCore(
            checked_amount("budget", budget),
            checked_amount("host_budget", host_budget),
            checked_amount("link_bandwidth", link_bandwidth),
            checked_flag("recompute", recompute),
            b"" if plan is None else checked_path("plan", plan),
            checked_verify(verify),
            checked_flag("split_ops", split_ops),
            checked_flag("offload_state", offload_state),
        )
        self._make_alike = functools.partial(
            Runtime,
            budget,
            host_budget=host_budget,
            link_bandwidth=link_bandwidth,
            recompute=recompute,
            plan=plan,
            verify=verify,
            split_ops=split_ops,
            offload_state=offload_state,
        )
        self._optimizers = OptimizerWatch(self._core)
        patch_torch()

    def step(self) -> AbstractContextManager[None]:
        """What this thread does in the block is one step.

        The step goes on after the block until the graph made in it has been used or dropped.
        """
        return _Step(self)

    def stats(self) -> Stats:
        """What the last step did."""
        return Stats(**self._core.stats())

    def graph(self, *models: torch.nn.Module) -> Graph:
        """The last step that was recorded, with its plan and what was measured of it.

        Its ops are named after the submodules of `models`. Raises RuntimeError before any backward.
        """
        weights = []
        for model in models:
            require_module("Runtime.graph", model)
            weights += named_weights(model, type(model).__name__ if len(models) > 1 else "")
        step = self._core.last_step(weights)
        step.model = model_name(*models)
        return Graph(step)

    def __reduce__(self) -> tuple[Callable[[], "Runtime"], tuple[Any, ...]]:
        """A copy has the same options, and learns afresh."""
        return self._make_alike, ()

    @uncompiled()
    def _open(
        self,
        module: torch.nn.Module | None,
        inputs: object,
        *,
        is_explicit: bool,
        call_number: int = 0,
        is_part_call: bool = False,
    ) -> _native.Scope:
        weights = [] if module is None else weights_in(module)
        states = self._optimizers.before_forward()
        if is_sharded := is_fsdp_in_use():
            weights = [*map(local_part, weights), *self._optimizers.shards()]
        tensors = list(tensors_in(inputs))
        foreseen_bytes = 0 if is_sharded else self._optimizers.foresee_state_bytes(weights)
        return _native.Scope(
            self._core,
            weights,
            tensors,
            states,
            foreseen_bytes,
            is_sharded,
            is_explicit,
            call_number,
            is_part_call,
        )


class _Step(AbstractContextManager[None]):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @uncompiled()
    def __enter__(self) -> None:
        self._scope = self._runtime._open(None, (), is_explicit=True)

    @uncompiled()
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._scope.close(kind is not None)
