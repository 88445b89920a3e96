"""`ebbtide check` passes on a sound device, and fails on one with a fault."""

import getpass
import json
import os
import signal
import socket
from pathlib import Path

import pytest
import torch

import harness
import virtual_device
from ebbtide._check import models, training
from ebbtide._check.verdict import judge
from ebbtide._command import main

ON_VIRTUAL = pytest.mark.devices("virtual")


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Gives the exit code, the lines printed, and the report."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def call(*arguments):
        output = tmp_path / "result.json"
        # As from a shell, tensors are made on the host unless the check says otherwise.
        with torch.device("cpu"):
            code = main(["check", "-o", str(output), *arguments])
        printed = "".join(capfd.readouterr()).splitlines()
        return code, printed, json.loads(output.read_text()) if output.exists() else None

    return call


@pytest.fixture
def _one_model(monkeypatch):
    monkeypatch.setattr(training, "MODELS", {"residual net": models.ResidualNet})


def failures(report):
    return {check["name"] for check in report["checks"] if check["outcome"] == "fail"}


@pytest.mark.slow
@pytest.mark.needs_values
@harness.ON_ANY_DEVICE
def test_a_sound_device_passes_and_the_report_names_nobody(run):
    code, printed, report = run()
    assert (code, failures(report), report["finished"]) == (0, set(), True)
    by_name = {check["name"]: check for check in report["checks"]}
    for name, check in by_name.items():
        assert sum(line.startswith(f"{check['outcome']}  {name}  ") for line in printed) == 1
    skipped = {name for name, check in by_name.items() if check["outcome"] == "skip"}
    assert skipped <= {
        f"recompute: {name}"
        for name in ("transposed convolution", "running sum", "top k", "scattered sum")
    }
    assert bool(skipped) == (harness.DEVICE != "cpu")
    figures = by_name["transformer: offload"]["figures"]
    assert figures["peak_bytes"] <= figures["budget_bytes"] < figures["plain_peak_bytes"]
    assert 0 <= figures["copy_overlap"] <= 1
    words = set(json.dumps(report).replace('"', " ").replace("/", " ").split())
    assert not words & {getpass.getuser(), socket.gethostname(), Path.cwd().name}


@ON_VIRTUAL
@pytest.mark.usefixtures("_one_model")
@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        ({"unrepeatable_op": "aten::_softmax"}, {"recompute: softmax"}),
        ({"corrupts_copies": True}, {"copies to the host and back", "residual net: offload"}),
        ({"failing_call": "cudaMemcpyAsync"}, {"copies to the host and back"}),
        ({"omitted_waits": "default<in"}, {"copies to the host and back"}),
    ],
    ids=["kernel", "bytes", "driver", "order"],
)
def test_a_fault_fails_the_checks_that_meet_it(run, fault, failing):
    virtual_device.configure(**fault)
    code, printed, report = run()
    virtual_device.take_faults()
    assert code == 1
    assert failing <= failures(report)
    assert "recompute: matrix product" not in failures(report)
    assert sum(line.startswith("FAIL") for line in printed) == len(failures(report))


@ON_VIRTUAL
@pytest.mark.usefixtures("_one_model")
def test_a_run_that_goes_over_its_budget_fails(run, monkeypatch):
    wrap = training.wrap

    def wrap_loosely(model, budget, **options):
        wrap(model, budget=1.2 * budget, **options)

    monkeypatch.setattr(training, "wrap", wrap_loosely)
    code, printed, _ = run()
    assert code == 1
    assert sum("OVER THE BUDGET" in line for line in printed) == 3


@pytest.mark.parametrize("path", ["/home/ada lovelace/x.py", r"C:\Users\ada\x.py", "~/ada/x"])
def test_messages_lose_their_paths(path):
    def fail():
        raise OSError(f"cannot open '{path}' at 9 GiB/s\nmore in {path}")

    assert judge(fail).detail == "OSError: cannot open '<path>' at 9 GiB/s"


def test_bad_input_is_refused_before_any_check(run, tmp_path):
    for arguments, cause in [
        (["--device", "cuda:99"], 'no "cuda:99" here, only cpu'),
        (["-o", str(tmp_path / "missing" / "result.json")], "No such file"),
    ]:
        code, printed, report = run(*arguments)
        assert (code, len(printed), report) == (2, 1, None)
        assert cause in printed[0]
