"""Runs programs in processes of their own, for what torch or the null card reads only once."""

import inspect
import os
import subprocess
import sys

# conftest.py sets these for the tests' small models.
TEST_SETTINGS = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "TORCH_CUBLAS_WORKSPACE_CACHE",
)


def run_python(*arguments, cwd=None, **environment):
    """With torch's default workspaces. It must exit with status 0. Returns what it has printed."""
    inherited = {name: value for name, value in os.environ.items() if name not in TEST_SETTINGS}
    given = {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, "-W", "error:ebbtide", *arguments],
        cwd=cwd,
        env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path)} | given,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"status {done.returncode}: {done.stderr[-3000:]}"
    return done.stdout


def run_function(function, *arguments, **environment):
    """Calls a function of a module, with arguments that `repr` can write."""
    module, name = inspect.getmodule(function).__name__, function.__name__
    return run_python("-c", f"import {module}; {module}.{name}(*{arguments!r})", **environment)
