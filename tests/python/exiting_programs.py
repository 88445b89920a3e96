"""Programs that end, or drop their runtime, with things still alive.

usage: exiting_programs.py DEVICE NAME. Each must exit with status 0 and print only "done".
"""

import atexit
import ctypes
import gc
import itertools
import os
import sys
import threading
import time

import numpy as np
import torch

import ebbtide
import harness
import virtual_device
from harness import RECOMPUTE, ROWS, WIDTH, batch, plain_step, tight, tower

SLOW_OFFLOAD = {"host_budget": "1GiB", "link_bandwidth": "20MB/s"}
PROGRAMS = {}
kept = []


def program(function):
    return PROGRAMS.setdefault(function.__name__, function)


def numpy_batch():
    return torch.from_numpy(np.ones((ROWS, WIDTH), np.float32)).to(harness.DEVICE)


def trained(mode=RECOMPUTE, function=None, steps=2, activations=16):
    model = ebbtide.wrap(tower(function), **tight(mode, activations))
    for _ in range(steps):
        plain_step(model)
    stats = ebbtide.stats(model)
    assert stats.recomputed_ops + stats.offloaded_bytes > 0
    return model


def hooked(_block, x):
    held = x.detach()
    x.register_hook(lambda gradient: gradient + 0 * held)
    return x


@program
def graph_over_foreign_memory():
    model = trained()
    kept.append(model(numpy_batch()))
    kept.append(
        model(
            torch.frombuffer(bytearray(ROWS * WIDTH * 4), dtype=torch.float32)
            .view(ROWS, WIDTH)
            .to(harness.DEVICE)
        )
    )


@program
def graph_that_outlives_the_interpreter():
    output = trained()(numpy_batch())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(output))


@program
def graph_dropped_with_no_op_after_it():
    trained()(numpy_batch())


@program
def copies_under_way():
    kept.append(trained(SLOW_OFFLOAD, steps=1)(numpy_batch()))


@program
def exported_tensors_and_hooks():
    def export(block, x):
        kept.append(
            (torch.utils.dlpack.to_dlpack(x.detach()[:1].cos()), x.detach()[:1].sin().cpu().numpy())
        )
        return hooked(block, x)

    # On an accelerator, what is exported and hooked counts against the budget for good.
    model = trained(function=export, steps=1, activations=32)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        kept.append(model[0](numpy_batch()))
    kept.append(model(numpy_batch()))


@program
def saved_tensor_whose_data_was_replaced():
    def replace(_block, x):
        result = x.sin()
        x.data = numpy_batch()[:1].expand_as(x) if _block is model[0] else x.data
        return result

    model = ebbtide.wrap(tower(replace), **tight(RECOMPUTE, 30))
    kept.append(model(numpy_batch()))


@program
def exit_in_the_middle_of_forward():
    model = trained()
    model[5].function = lambda _block, _x: finish()
    model(numpy_batch())


@program
def exit_inside_an_explicit_step():
    step = ebbtide.Runtime(**tight(RECOMPUTE)).step()
    step.__enter__()
    kept.extend([step, tower()(numpy_batch())])


@program
def plan_being_searched():
    model = ebbtide.wrap(tower(depth=400), **tight(RECOMPUTE, 200))
    plain_step(model)
    kept.append(model(numpy_batch()))


@program
def thread_that_ends_with_its_graph_alive():
    def work():
        with torch.device(harness.DEVICE):
            kept.append(trained()(numpy_batch()))
            trained()(numpy_batch())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@program
def daemon_thread_with_a_graph():
    is_ready = threading.Event()

    def work():
        with torch.device(harness.DEVICE):
            kept.append(trained()(numpy_batch()))
        is_ready.set()
        time.sleep(600)

    threading.Thread(target=work, daemon=True).start()
    is_ready.wait()


@program
def training_in_an_exit_handler():
    model = trained()
    output = model(numpy_batch())
    # This runs last, and lets autograd's thread finish. No thread can be started by then.
    atexit.register(time.sleep, 0.5)
    atexit.register(lambda: kept.append((output.sum().backward(), model(numpy_batch()))))


@program
def training_in_a_finalizer():
    class Late:
        def __init__(self):
            self.output = trained(SLOW_OFFLOAD if harness.DEVICE == "cpu" else RECOMPUTE, steps=1)(
                numpy_batch()
            )

        # By now Python may have emptied the module of the mode that sets the default device.
        def __del__(self, without_modes=torch._C.DisableTorchFunction):
            with without_modes():
                self.output.sin()

    kept.append(Late())


@program
def forked_child_that_exits_normally():
    kept.append(trained(SLOW_OFFLOAD, steps=1)(numpy_batch()))
    if (child := os.fork()) == 0:
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0


@program
def every_order_of_dropping():
    for mode in (RECOMPUTE, {"host_budget": "1GiB", "recompute": False}):
        for order in itertools.permutations(["model", "runtime", "output", "input"]):
            alive = {"model": tower(hooked, depth=4), "input": numpy_batch()}
            alive["runtime"] = ebbtide.Runtime(**tight(mode, 18))
            with alive["runtime"].step():
                alive["output"] = alive["model"](alive["input"])
            for name in order:
                del alive[name]
                gc.collect()
            batch()


def finish():
    harness.let_autograd_finish()
    print("done")
    sys.exit(0)


if __name__ == "__main__":
    harness.DEVICE = sys.argv[1]
    if harness.DEVICE == "virtual":
        virtual_device.install()
    torch.set_num_threads(1)
    torch.set_default_device(harness.DEVICE)
    harness.start_libraries()
    gc.freeze()
    PROGRAMS[sys.argv[2]]()
    finish()
