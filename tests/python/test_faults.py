"""Each fault ends in recovery or a clear error, and the next step works."""

import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import ebbtide
from harness import (
    ACTIVATION_BYTES,
    ROWS,
    assert_trains_exactly,
    batch,
    check,
    evicted,
    is_capturing,
    plain_step,
    tight,
    tower,
)


def raise_error(*_):
    raise ValueError("from the user's code")


def press_control_c(*_):
    signal.raise_signal(signal.SIGINT)


def fail_in_an_op(*_):
    torch.ones(2, 3) @ torch.ones(2, 3)


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (raise_error, ValueError),
        (press_control_c, KeyboardInterrupt),
        (fail_in_an_op, RuntimeError),
    ],
)
def test_an_exception_passes_through_and_the_next_step_works(
    fault, error, phase, earlier_steps, mode
):
    model = ebbtide.wrap(tower(), **tight(mode))
    for _ in range(earlier_steps):
        plain_step(model)
    layer = model[5].first
    hook = (
        layer.register_forward_hook(fault)
        if phase == "forward"
        else layer.bias.register_hook(fault)
    )
    with pytest.raises(error) as caught:
        plain_step(model)
    hook.remove()
    # The traceback keeps the graph alive, yet other work is no longer held to the budget.
    torch.ones(100 * ACTIVATION_BYTES)
    assert_trains_exactly(model, mode)
    del caught
    assert_trains_exactly(model, mode)


def test_an_error_that_the_model_catches_itself(mode):
    def function(_, x):
        x = x * 2
        with pytest.raises(RuntimeError):
            x.add_(torch.ones(7))
        return x

    check(lambda: tower(function), mode, share=0.7)


def test_a_graph_dropped_without_backward(mode):
    model = ebbtide.wrap(tower(), **tight(mode))
    for _ in range(3):
        model(batch())
        assert not is_capturing()
        assert_trains_exactly(model, mode)


def test_a_graph_that_outlives_the_wrapping(mode):
    def step(model, _):
        loss = model(batch()).sum()
        ebbtide.unwrap(model)
        with torch.no_grad():
            model[0].first.bias.add_(1)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    def run(wrap):
        torch.manual_seed(0)
        return step(wrap(tower()), 0)

    wrapped = run(lambda model: ebbtide.wrap(model, **tight(mode)))
    assert all(map(torch.equal, wrapped, run(lambda model: model)))
    assert not is_capturing()


def test_a_full_host_pool_falls_back_to_recomputation_or_says_so():
    options = tight({"host_budget": 3 * ACTIVATION_BYTES, "link_bandwidth": "1TB/s"})
    model = ebbtide.wrap(tower(), **options)
    for _ in range(2):
        assert_trains_exactly(model, options)
        assert ebbtide.stats(model).recomputed_ops > 0
    with pytest.raises(ebbtide.BudgetError, match="larger host_budget"):
        plain_step(ebbtide.wrap(model, **options, recompute=False))


def test_after_a_step_the_thread_is_as_it_was(mode):
    gc.collect()
    assert not is_capturing()
    keys = str(torch._C._dispatch_tls_local_include_set())
    model = ebbtide.wrap(tower(), **tight(mode))
    (loss,) = plain_step(model)
    with torch.inference_mode():
        torch.ones(100 * ACTIVATION_BYTES)
    leaf = torch.ones(3, requires_grad=True)
    # Under any hooks, autograd would give back another object.
    assert leaf.sin().grad_fn._saved_self is leaf
    assert str(torch._C._dispatch_tls_local_include_set()) == keys
    assert loss.isfinite()


def test_a_step_is_over_even_if_an_unused_output_lives_on(mode):
    outputs = []
    model = ebbtide.wrap(tower(lambda _, x: outputs.append(x[:8].sin()) or x), **tight(mode, 24))
    plain_step(model)
    before = ebbtide.stats(model)
    plain_step(tower(depth=20))
    assert ebbtide.stats(model) == before
    outputs.clear()
    assert not is_capturing()


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_data_loader_workers_forked_in_the_middle_of_a_step(mode):
    def step(model, _):
        loss = model(batch()).sum()
        # A worker's batch is larger than the budget, which is no concern of the worker's.
        loader = DataLoader(
            TensorDataset(torch.ones(4, 8)),
            batch_size=2,
            num_workers=2,
            collate_fn=lambda rows: torch.ones(100 * ACTIVATION_BYTES)[: len(rows)].clone(),
            multiprocessing_context="fork",
            timeout=60,
        )
        loaded = list(loader)
        loss.backward()
        return loaded

    check(tower, mode, step, steps=2)


def run_script(body):
    prelude = "import os, torch, ebbtide\nfrom harness import *\ntorch.set_num_threads(1)\n"
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(body)],
        env={**os.environ, "PYTHONPATH": f"{root / 'bench'}:{root / 'tests' / 'python'}"},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_exit_with_copies_in_flight_and_training_in_a_forked_child():
    done = run_script("""
        options = tight(OFFLOAD) | {"link_bandwidth": "20MB/s"}
        model = ebbtide.wrap(tower(), **options)
        plain_step(model)
        pending = model(batch()).square().mean()
        if os.fork() == 0:
            assert_trains_exactly(model, OFFLOAD)
            print("child trained", flush=True)
            raise SystemExit
        assert os.wait()[1] == 0
        model[4].first.bias.register_hook(lambda _: print("leaving", flush=True) or exit(0))
        pending.backward()
    """)
    assert (done.returncode, done.stdout) == (0, "child trained\nleaving\n"), done.stderr


def test_a_real_out_of_memory_error_evicts_and_retries():
    done = run_script("""
        import ctypes, resource
        # Each tensor gets a mapping of its own, so that freeing it gives its addresses back.
        M_MMAP_THRESHOLD = -3
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
        model = tower(depth=12)
        inputs = batch(64 * ROWS)
        model(inputs[:ROWS]).sum().backward()
        model.zero_grad()
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 30 * inputs.nbytes, -1))
        try:
            model(inputs)
        except RuntimeError as error:
            print("plain:", "allocate memory" in str(error))
        ebbtide.wrap(model, budget="100GiB")(inputs).sum().backward()
        print("recomputed:", ebbtide.stats(model).recomputed_ops > 0)
        wrapped = gradients(model)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        model.zero_grad()
        ebbtide.unwrap(model)(inputs).sum().backward()
        print("equal:", gradients(model) == wrapped)
    """)
    assert done.stdout == "plain: True\nrecomputed: True\nequal: True\n", done.stderr


def heap_bytes():
    """All that malloc has handed out: tensors, the host pool and Ebbtide's own records."""

    class MallocInfo(ctypes.Structure):
        _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]

    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    info = read()
    return info.field4 + info.field7


@pytest.mark.parametrize("kind", ["steady", "changing shapes", "overlapping graphs"])
def test_memory_stays_flat_over_2000_steps(kind, mode):
    model = ebbtide.wrap(tower(depth=2), **{"budget": ACTIVATION_BYTES, **mode})
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    evictions = 0
    for index in range(2000):
        if index == 500:
            settled_bytes = heap_bytes()
        rows = ROWS // 10 - (index * 7 % 40 if kind == "changing shapes" else 0)
        optimizer.zero_grad()
        loss = model(batch(rows)).sum()
        loss.backward(retain_graph=kind == "overlapping graphs")
        optimizer.step()
        evictions += evicted(ebbtide.stats(model), mode) > 0
    assert heap_bytes() - settled_bytes < 16 * resource.getpagesize()
    assert evictions > 500
