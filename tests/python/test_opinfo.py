"""Replays each differentiable float32 op of PyTorch's own OpInfo database."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import ebbtide
from measure import digest

pytestmark = pytest.mark.slow

SAMPLES_PER_OP = 4
BUDGET_BYTES = 4 << 30
OPS = [op for op in op_db if op.supports_autograd and op.supports_dtype(torch.float32, "cpu")]


def run_sample(op, sample, runtime):
    """Returns digests of the op's results as backward sees them, and of its gradients."""
    given = (sample.input, sample.args, sample.kwargs)
    leaves = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor) and t.requires_grad]
    torch.manual_seed(0)
    with runtime.step():
        # The op's inputs must be recomputed too, where they can be.
        first, args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.clone() if t.requires_grad else t, given
        )
        results = [
            result.to_dense()
            for result in tree_leaves(op.op(first, *args, **kwargs))
            if isinstance(result, torch.Tensor) and result.requires_grad
        ]
        # Each square saves its result, and its gradient depends on every bit of that.
        losses = [(result * result).real.sum() for result in results]
        del first, args, kwargs, results
        squeeze()
        gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses else []
    return [digest(t.to_dense()) for t in (*gradients, torch.get_rng_state()) if t is not None]


def squeeze():
    """Asks for all of the budget. That fails, but only after evicting all that can go."""
    try:
        torch.empty(BUDGET_BYTES, dtype=torch.uint8)
    except ebbtide.BudgetError:
        return


class NoRuntime:
    step = staticmethod(torch.enable_grad)


@pytest.mark.filterwarnings("ignore:(?!ebbtide)")
def test_every_differentiable_op_replays_bit_for_bit():
    replayed, different = set(), set()
    for op in OPS:
        samples = op.sample_inputs("cpu", torch.float32, requires_grad=True)
        for sample in itertools.islice(samples, SAMPLES_PER_OP):
            try:
                plain = run_sample(op, sample, NoRuntime)
            except RuntimeError:
                continue
            if run_sample(op, sample, NoRuntime) != plain:
                continue
            runtime = ebbtide.Runtime(BUDGET_BYTES)
            if run_sample(op, sample, runtime) != plain:
                different.add(op.full_name)
            if runtime.stats().recomputed_ops > 0:
                replayed.add(op.full_name)
    print(f"{len(replayed)} of {len(OPS)} ops were recomputed")
    assert not different
    assert len(replayed) >= 0.9 * len(OPS)
