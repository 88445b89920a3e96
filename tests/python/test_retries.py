"""An op that runs out of memory is run again, and the program must not be able to tell."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import ebbtide
import null_card
import virtual_device
from harness import OFFLOAD, batch, gradients, tight, tower


def keep_products(_context, op, *_arguments, **_options):
    is_product = op is torch.ops.aten.addmm.default
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, keep_products)
REGIONS = {
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
}


class EndsInRegion(nn.Module):
    """The op that is `failing` allocations into the region's nth run is refused."""

    def __init__(self, run_region, nth=0, failing=-1):
        super().__init__()
        self.before, self.inside = tower(depth=4), tower(depth=2)
        self.run_region, self.runs_left, self.failing = run_region, nth, failing

    def region(self, x):
        if self.runs_left == 0:
            virtual_device.configure(allocations_before_failure=self.failing)
        self.runs_left -= 1
        return self.inside(x)

    def forward(self, x):
        return self.run_region(self.region, self.before(x))


def one_step(model):
    torch.manual_seed(1)
    model(batch()).square().mean().backward()
    return gradients(model)


@pytest.mark.devices("virtual")
@pytest.mark.parametrize("nth", [0, 1], ids=["in forward", "in backward"])
@pytest.mark.parametrize("name", REGIONS)
def test_backward_gets_the_right_saved_tensors_after_a_refusal_in_a_region(name, nth):
    def made(*refusal):
        torch.manual_seed(0)
        return EndsInRegion(REGIONS[name], *refusal)

    want, survived = one_step(made()), 0
    for failing in range(12):
        model = ebbtide.wrap(made(nth, failing), **tight({"host_budget": "1GiB"}, 60))
        # An op under a dispatch mode cannot be run twice, since the mode may count it.
        with contextlib.suppress(*[torch.OutOfMemoryError] * (name == "selective")):
            assert one_step(model) == want, failing
            survived += 1
    assert survived > 0


@pytest.mark.devices("virtual")
@pytest.mark.parametrize("failing", range(4))
def test_a_users_hook_packs_each_tensor_once(failing):
    def packed_shapes(*refusal):
        shapes = []

        def hooked(region, x):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: shapes.append(tensor.shape) or tensor.detach(), lambda tensor: tensor
            ):
                return region(x)

        one_step(ebbtide.wrap(EndsInRegion(hooked, *refusal), **tight(OFFLOAD, 60)))
        return shapes

    refusals = torch.accelerator.memory_stats()["num_ooms"]
    assert packed_shapes(0, failing) == packed_shapes()
    assert torch.accelerator.memory_stats()["num_ooms"] == refusals + 1


@pytest.mark.devices("cuda")
@pytest.mark.null_card
def test_a_region_survives_the_desktop_taking_memory():
    """There are no values here, so a tensor is known by its strides."""
    strides = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.t())
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            strides.append(ctx.saved_tensors[0].stride())
            return gradient

    def repeat(function, count, x):
        return functools.reduce(lambda x, _: function(x), range(count), x)

    class Model(nn.Linear):
        def forward(self):
            x = repeat(torch.cos, 18, self.weight)
            return REGIONS["checkpoint"](lambda x: Probe.apply(repeat(torch.sin, 12, x)), x)

    model = ebbtide.wrap(Model(8192, 8192), host_budget="8GiB")
    model().sum().backward()
    refusals = torch.cuda.memory_stats()["num_ooms"]
    with null_card.occupied(2**30):
        for _ in range(2):
            model().sum().backward()
    assert torch.cuda.memory_stats()["num_ooms"] > refusals
    assert strides == [(1, 8192)] * 3
