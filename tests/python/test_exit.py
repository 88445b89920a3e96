"""A process may end with graphs, exported tensors, hooks and copy threads alive."""

import os
import subprocess
import sys

import pytest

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
