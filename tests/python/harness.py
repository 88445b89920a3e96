"""Runs a scenario plainly and under a budget, and compares the two."""

import contextlib
import gc
import threading
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import ebbtide
from measure import PeakMeter, digest, storage_bytes, training_state, weights_of

# Set from the command line.
DEVICE = "cpu"
ON_ANY_DEVICE = pytest.mark.devices("cpu", "cuda", "virtual")
ON_CPU_ONLY = pytest.mark.devices("cpu")

RECOMPUTE = {"host_budget": 0}
OFFLOAD = {"host_budget": "1GiB", "recompute": False}
MODES = {"recompute": RECOMPUTE, "offload": OFFLOAD}

ROWS, WIDTH = 1024, 32
ACTIVATION_BYTES = ROWS * WIDTH * 4


def needing_values(names, *marked):
    """The names as parameters. The marked ones branch on data, which the null card has none of."""
    return [
        pytest.param(name, marks=[pytest.mark.needs_values] * (name in marked)) for name in names
    ]


class Block(nn.Module):
    """`function(block, x)` between two ordinary layers, so that there is always much to evict."""

    def __init__(self, function=None, setup=None):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.function = function
        if setup:
            setup(self)

    def forward(self, x):
        x = self.first(x).sin()
        if self.function:
            x = self.function(self, x)
        return self.second(x.sin()).sin()


def tower(function=None, setup=None, depth=8):
    return nn.Sequential(*(Block(function, setup) for _ in range(depth)))


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH)


def plain_step(model, _index=0):
    loss = model(batch()).square().mean()
    loss.backward()
    return [loss]


@dataclass
class Outcome:
    results: list = field(default_factory=list)
    peak_bytes: list = field(default_factory=list)
    stats: list = field(default_factory=list)


def train(make, step, options=None, *, steps=3, explicit=False, optimizer=torch.optim.SGD):
    """`step(model, index)` runs forward and backward, and returns further tensors to compare."""
    if DEVICE != "cpu":
        # An accelerator's budget counts whatever earlier runs have left.
        gc.collect()
    torch.manual_seed(0)
    model = make()
    runtime = ebbtide.Runtime(**options) if options and explicit else None
    if options and not explicit:
        ebbtide.wrap(model, **options)
    update = optimizer(model.parameters(), lr=0.01)
    outcome = Outcome()
    with PeakMeter(torch.device(DEVICE), storage_bytes(weights_of(model))) as meter:
        for index in range(steps):
            update.zero_grad()
            with meter.step():
                with runtime.step() if runtime else contextlib.nullcontext():
                    extras = step(model, index) or []
                update.step()
            if options:
                outcome.stats.append(runtime.stats() if runtime else ebbtide.stats(model))
            state = training_state(model, torch.device(DEVICE))
            outcome.results.append((state, [digest(extra) for extra in extras]))
            del extras
    outcome.peak_bytes = meter.peak_bytes
    return outcome


def start_libraries():
    """What they keep for good is then there before a test sets its budget, and no more."""
    if DEVICE == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
        plain_step(tower(depth=2))


def let_autograd_finish():
    """Plain torch too can abort if Python exits while autograd's thread still frees a backward.

    That thread takes work in order, so this waits for a backward that holds no Python object.
    """

    def backward():
        leaf = torch.zeros((), device=DEVICE, requires_grad=True)
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((leaf.clone(),), (leaf.detach(),), False, False, (), True, True)

    thread = threading.Thread(target=backward)
    thread.start()
    thread.join()


def standing_bytes():
    """What an accelerator holds between tests, such as cuBLAS's workspaces."""
    if DEVICE == "cpu":
        return 0
    gc.collect()
    return torch.accelerator.memory_allocated()


def evicted(stats, mode):
    return stats.offloaded_bytes if mode["host_budget"] else stats.recomputed_ops


def check(make, mode, step=plain_step, *, share=0.6, **how):
    """Every step is bit-equal to the plain run, is inside `share` of its peak, and evicts."""
    plain = train(make, step, **how)
    base_bytes = standing_bytes()
    budget = base_bytes + int(share * (max(plain.peak_bytes) - base_bytes))
    wrapped = train(make, step, {"budget": budget, **mode}, **how)
    assert wrapped.results == plain.results
    assert max(wrapped.peak_bytes) <= budget
    for stats, plain_peak_bytes in zip(wrapped.stats, plain.peak_bytes, strict=True):
        assert evicted(stats, mode) > 0 or plain_peak_bytes <= budget
    return wrapped


def tight(mode, activations=16):
    """Options under which the default tower, which holds 40 activations, must evict."""
    return {"budget": standing_bytes() + activations * ACTIVATION_BYTES, **mode}


def gradients(model):
    return [digest(parameter.grad) for parameter in model.parameters()]


def assert_trains_exactly(model, mode, twin=None, step=plain_step, seed=1):
    """The wrapped tower's next step evicts, and gives the gradients of a plain twin."""
    twin = tower() if twin is None else twin
    twin.load_state_dict(model.state_dict())
    for each in (twin, model):
        each.zero_grad()
        torch.manual_seed(seed)
        step(each)
    assert gradients(model) == gradients(twin)
    assert evicted(ebbtide.stats(model), mode) > 0


def is_capturing():
    """After one op, which is when a finished step lets go of the thread."""
    torch.zeros(1)
    return "DeferredInit" in str(torch._C._dispatch_tls_local_include_set())
