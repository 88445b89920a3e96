"""The null card itself: what it counts, and how its clocks move."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import null_card
from doc_samples import ROOT
from processes import run_function

pytestmark = [pytest.mark.devices("cuda"), pytest.mark.null_card]

GIB = 2**30
LINK_BYTES_PER_SECOND, MEMORY_BYTES_PER_SECOND, HALF_FLOPS_PER_SECOND = 12.8e9, 235e9, 28e12


def seconds_of(work):
    torch.cuda.synchronize()
    with null_card.counting() as counts:
        work()
        torch.cuda.synchronize()
    return counts["seconds"]


def test_torchs_allocator_is_refused_what_the_card_lacks_and_each_free_waits():
    torch.cuda.empty_cache()
    with null_card.counting() as counts:
        torch.empty(6 * GIB, dtype=torch.uint8)
        torch.empty(7 * GIB, dtype=torch.uint8)
    assert [counts[name] for name in ("mallocs", "refusals", "frees", "waits")] == [3, 1, 1, 1]
    with null_card.occupied(GIB), pytest.raises(torch.OutOfMemoryError):
        torch.empty(7 * GIB, dtype=torch.uint8)


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes():
    x = torch.empty(8, 4096, 4096, dtype=torch.bfloat16)
    assert seconds_of(x.sin) == pytest.approx(2 * x.nbytes / MEMORY_BYTES_PER_SECOND, rel=0.2)
    product_seconds = 2 * 8 * 4096**3 / HALF_FLOPS_PER_SECOND
    assert seconds_of(lambda: x @ x) == pytest.approx(product_seconds, rel=0.05)
    x = x.float()
    assert seconds_of(lambda: x @ x) == pytest.approx(3 * product_seconds, rel=0.05)


def copy_both_ways(expected_passes):
    on_card = torch.empty(2, GIB, dtype=torch.uint8, device="cuda")
    pinned = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)

    def copy():
        for target, source in ((on_card[0], pinned), (pinned, on_card[1])):
            with torch.cuda.Stream():
                target.copy_(source, non_blocking=True)

    assert seconds_of(copy) == pytest.approx(
        expected_passes * GIB / LINK_BYTES_PER_SECOND, rel=0.01
    )


@pytest.mark.parametrize("engines", [1, 2])
def test_one_copy_engine_makes_the_directions_take_turns(engines):
    run_function(copy_both_ways, 2 // engines, NULL_CARD_COPY_ENGINES=engines)


def test_a_thread_that_pins_has_a_clock_of_its_own():
    def pin():
        card, start = ctypes.CDLL(None), ctypes.c_void_p()
        with null_card.counting() as counts:
            card.cudaHostAlloc(ctypes.byref(start), ctypes.c_size_t(GIB), 0)
        card.cudaFreeHost(start)
        return counts

    with null_card.counting() as own, ThreadPoolExecutor(1) as pool:
        others = pool.submit(pin).result()
    assert others["pinned_bytes"] == GIB
    assert own["seconds"] < 0.01 < others["seconds"]


def test_the_caller_of_backward_goes_on_from_where_autograds_thread_got_to():
    x = torch.empty(GIB // 4, requires_grad=True)
    y = x.sin()
    y.register_hook(lambda gradient: gradient + gradient.contiguous().sum().item())
    loss = y.sum()
    torch.cuda.synchronize()
    with null_card.counting() as counts:
        loss.backward()
    assert counts["seconds"] > GIB / MEMORY_BYTES_PER_SECOND


def test_a_convolution_takes_a_workspace_and_falls_back_without_one():
    convolution, x = nn.Conv2d(64, 64, 3, padding=1), torch.empty(256, 64, 128, 128)
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad(), null_card.counting() as counts:
        convolution(x)
        assert torch.cuda.max_memory_allocated() > 4 * x.nbytes
        torch.cuda.empty_cache()
        with null_card.occupied(4 * GIB):
            convolution(x)
    assert (counts["convolutions"], counts["fallback_convolutions"]) == (1, 1)


def compile_and_run():
    null_card.time_triton_kernels()
    x, fused = torch.empty(GIB // 4, device="cuda"), torch.compile(lambda x: x.sin().cos().exp())
    fused(x)
    assert seconds_of(lambda: fused(x)) == pytest.approx(2 * GIB / MEMORY_BYTES_PER_SECOND, rel=0.1)


def test_inductors_kernel_takes_one_pass(tmp_path):
    run_function(compile_and_run, TORCHINDUCTOR_CACHE_DIR=tmp_path, TRITON_CACHE_DIR=tmp_path)


def test_the_script_passes_on_arguments_and_the_status_and_names_what_is_missing(tmp_path):
    def run(*command, **environment):
        script = ROOT / "scripts/null-card"
        return subprocess.run(["env", *environment.values(), script, *command], capture_output=True)

    assert run("sh", "-c", 'exit "${#1}"', "-", "a b").returncode == 3
    assert b"usage" in run().stderr
    assert b"scripts/setup --dev" in run("true", build=f"EBBTIDE_BUILD_DIR={tmp_path}").stderr
