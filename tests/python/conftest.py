import gc
import itertools
import os
import signal
import sys

import pytest

pytest.register_assert_rewrite("harness", "large_models")
# cuBLAS reads these as it starts. It is deterministic only with this workspace or one of 32 MiB,
# which is far more than most tests' models hold. test_null_card.py runs with torch's defaults.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")
os.environ.setdefault("CUBLASLT_WORKSPACE_SIZE", "128")
os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
# On a GPU, transformers would download kernels from the hub.
os.environ.setdefault("USE_HUB_KERNELS", "0")
# No test may depend on how fast this machine is.
os.environ.setdefault("NULL_CARD_HOST_TIME_SCALE", "0")
# Nor on its number of cores: the CPU's kernels take workspace for each thread.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import torch  # noqa: E402
from torch import distributed  # noqa: E402

import harness  # noqa: E402
import null_card  # noqa: E402
import virtual_device  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda", "virtual"],
        default="cpu",
        help="where the tests train; each test's marks say which devices it is for",
    )
    parser.addoption(
        "--pretrained", action="store_true", help="download the hub's models, in their full size"
    )
    parser.addoption(
        "--quick", action="store_true", help="only one case of each test, and none that is slow"
    )
    parser.addoption(
        "--rebuild", action="store_true", help="also the tests that build Ebbtide anew"
    )


def pytest_configure(config):
    harness.DEVICE = config.option.device
    # A shell's background job starts with Ctrl-C ignored, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    def is_for_this_device(item):
        marks = [mark.args for mark in item.iter_markers("devices")] or [["cpu"]]
        if item.get_closest_marker("needs_values" if null_card.IS_PRESENT else "null_card"):
            return False
        return all(config.option.device in devices for devices in marks)

    config.hook.pytest_deselected(items=[i for i in items if not is_for_this_device(i)])
    items[:] = filter(is_for_this_device, items)
    if config.option.quick:
        quick = one_case_of_each(item for item in items if not item.get_closest_marker("slow"))
        config.hook.pytest_deselected(items=[item for item in items if item not in quick])
        items[:] = quick


def one_case_of_each(items):
    """Successive tests take successive cases, so that recomputation and offload both get some."""
    tests = itertools.groupby(items, key=lambda item: (item.path, item.originalname))
    cases_by_test = [list(cases) for _, cases in tests]
    return [cases[at % len(cases)] for at, cases in enumerate(cases_by_test)]


@pytest.fixture(params=list(harness.MODES))
def mode(request):
    """Ebbtide's options with recomputation forced, and with offload forced."""
    return harness.MODES[request.param]


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Another test may have called fully_shard, which counts for the whole process.
    monkeypatch.setattr("ebbtide._runtime.is_fsdp_in_use", lambda: False)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def count_steps_on_the_host(monkeypatch):
    """As they are in a program. Torch 2.11's optimizers would use the tests' default device."""

    def on_the_host(make_state):
        def making_state(*args, **kwargs):
            with torch.device("cpu"):
                return make_state(*args, **kwargs)

        return making_state

    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and "_init_group" in vars(kind):
            monkeypatch.setattr(kind, "_init_group", on_the_host(kind._init_group))


@pytest.fixture(autouse=True)
def _on_device(monkeypatch):
    if harness.DEVICE == "cpu":
        yield
        return
    if harness.DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if harness.DEVICE == "virtual" and not virtual_device.LIBRARY.exists():
        pytest.skip("the virtual device has not been built")
    count_steps_on_the_host(monkeypatch)
    gc.collect()
    if harness.DEVICE == "virtual":
        virtual_device.install()
        virtual_device.reset()
    torch.use_deterministic_algorithms(harness.DEVICE == "cuda")
    with torch.device(harness.DEVICE):
        harness.start_libraries()
        yield
    torch.use_deterministic_algorithms(False)
    if harness.DEVICE == "virtual":
        assert virtual_device.take_faults() == []


@pytest.fixture(autouse=True)
def _forget_accelerators():
    yield
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Each new runtime searches the heap for optimizers once, and these tests make thousands."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
