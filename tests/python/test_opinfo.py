"""Replays each differentiable float32 op of PyTorch's own OpInfo database."""

import contextlib
import ctypes
import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import ebbtide
from ebbtide._native import evict_all
from measure import digest

pytestmark = pytest.mark.slow

SAMPLES_PER_OP = 4
OPS = [op for op in op_db if op.supports_autograd and op.supports_dtype(torch.float32, "cpu")]
M_PERTURB = -6


def fill_fresh_memory_with(byte):
    """So that bytes which a kernel leaves unwritten differ between its run and its replay."""
    ctypes.CDLL(None).mallopt(M_PERTURB, byte)


def run_sample(op, sample, runtime=None):
    """Returns digests of the op's results as backward sees them, and of its gradients.

    Also returns whether any result has memory of its own, and is no view of an input.
    """
    given = (sample.input, sample.args, sample.kwargs)
    leaves = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor) and t.requires_grad]
    # These are made before the step and held through it, so only the op can be replayed.
    first, args, kwargs = inputs = tree_map_only(
        torch.Tensor, lambda t: t.clone() if t.requires_grad else t, given
    )
    torch.manual_seed(0)
    with runtime.step() if runtime else contextlib.nullcontext():
        fill_fresh_memory_with(0x11)
        results = [
            result.to_dense()
            for result in tree_leaves(op.op(first, *args, **kwargs))
            if isinstance(result, torch.Tensor) and result.requires_grad
        ]
        computes = bool(addresses(results) - addresses(tree_leaves(inputs)))
        # Each square saves its result, and its gradient depends on every bit of that.
        losses = [(result * result).real.sum() for result in results]
        del results
        if runtime and losses:
            evict_all()
        fill_fresh_memory_with(0x22)
        gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses else []
    tensors = (*gradients, torch.get_rng_state())
    return [digest(t.to_dense()) for t in tensors if t is not None], computes


def addresses(values):
    dense = (v for v in values if isinstance(v, torch.Tensor) and v.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr() for tensor in dense if tensor.numel() > 0}


@pytest.fixture(autouse=True)
def _ordinary_memory_afterwards():
    yield
    fill_fresh_memory_with(0)


@pytest.mark.filterwarnings("ignore:(?!ebbtide)")
def test_every_differentiable_op_replays_bit_for_bit():
    computing, replayed, different = set(), set(), set()
    for op in OPS:
        samples = op.sample_inputs("cpu", torch.float32, requires_grad=True)
        for sample in itertools.islice(samples, SAMPLES_PER_OP):
            try:
                plain, computes = run_sample(op, sample)
            except RuntimeError:
                continue
            if run_sample(op, sample)[0] != plain:
                continue
            runtime = ebbtide.Runtime("4GiB", verify="all")
            try:
                is_equal = run_sample(op, sample, runtime)[0] == plain
            except RuntimeError as error:
                print(op.full_name, error)
                is_equal = False
            if not is_equal:
                different.add(op.full_name)
            if computes:
                computing.add(op.full_name)
            if computes and runtime.stats().recomputed_ops > 0:
                replayed.add(op.full_name)
    print(f"{len(replayed)} of the {len(computing)} ops that compute were recomputed")
    print("Not recomputed:", *sorted(computing - replayed))
    assert not different
    assert len(replayed) >= 0.9 * len(computing) >= 0.6 * len(OPS)
