"""A process may end with graphs, exported tensors, hooks and copy threads alive."""

import os
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import ebbtide
import exiting_programs
import harness

pytestmark = harness.ON_ANY_DEVICE


@pytest.mark.parametrize("name", exiting_programs.PROGRAMS)
def test_the_process_exits_cleanly(name):
    if name.startswith("forked") and harness.DEVICE != "cpu":
        pytest.skip("a forked child cannot use its parent's accelerator")
    done = subprocess.run(
        [sys.executable, "-W", "ignore", exiting_programs.__file__, harness.DEVICE, name],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


@harness.ON_CPU_ONLY
def test_what_the_step_of_an_ended_thread_holds_is_freed_by_a_later_step():
    arrays = []

    def leave_a_step_open():
        array = np.ones((harness.ROWS, harness.WIDTH), np.float32)
        arrays.append(weakref.ref(array))
        ebbtide.wrap(harness.tower(), **harness.tight(harness.RECOMPUTE))(torch.from_numpy(array))

    thread = threading.Thread(target=leave_a_step_open)
    thread.start()
    thread.join()
    # The thread's own objects go a little after join returns.
    while Path(f"/proc/self/task/{thread.native_id}").exists():
        time.sleep(0.001)
    harness.plain_step(ebbtide.wrap(harness.tower(depth=1)))
    assert arrays[0]() is None
