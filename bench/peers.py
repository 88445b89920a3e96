"""Other ways to save activation memory. Each changes a workload in place."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from workloads import Workload
from workloads.base import EACH_BLOCK

Peer = Callable[[Workload], None]
aten = torch.ops.aten
LAYERS = [aten.mm.default, aten.addmm.default, aten.convolution.default]


def each_block(workload: Workload) -> None:
    workload.checkpoint_blocks()


def every_other_block(workload: Workload) -> None:
    turns = itertools.cycle([True, False])

    @functools.cache
    def is_chosen(_block: object) -> bool:
        return next(turns)

    def run(block: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return EACH_BLOCK(block, *inputs) if is_chosen(block) else block(*inputs)

    workload.checkpoint_blocks(run)


def selective(saved_ops: list[Any]) -> Peer:
    contexts = functools.partial(create_selective_checkpoint_contexts, saved_ops)
    return lambda workload: workload.checkpoint_blocks(
        functools.partial(EACH_BLOCK, context_fn=contexts)
    )


def compiled(activation_memory_budget: float) -> Peer:
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    # Dynamo shares compiled code between models of one class, unless their back ends differ.
    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        with config.patch(activation_memory_budget=activation_memory_budget):
            return compile_fx(graph, inputs)

    def apply(workload: Workload) -> None:
        model = workload.model
        for module in model if isinstance(model, nn.ModuleList) else [model]:
            module.compile(backend=backend, dynamic=False)

    return apply


def save_on_cpu(workload: Workload) -> None:
    train_step = workload.train_step

    def hooked(batch: tuple[Any, ...]) -> Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return train_step(batch)

    workload.train_step = hooked  # type: ignore[method-assign]


def peers(device: str, compile_budgets: list[float]) -> dict[str, Peer]:
    """By name: the method, and after a colon its setting."""
    return {
        "checkpoint: each block": each_block,
        "checkpoint: every other block": every_other_block,
        "selective checkpoint: keeps layers": selective(LAYERS),
        "selective checkpoint: keeps layers and bmm": selective([*LAYERS, aten.bmm.default]),
        **({} if device == "cpu" else {"save_on_cpu: pinned": save_on_cpu}),
        **{f"torch.compile: budget {budget}": compiled(budget) for budget in compile_budgets},
    }
