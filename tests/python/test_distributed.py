"""DDP and FSDP2: two ranks under torchrun, on gloo over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ebbtide
from distributed_ranks import SCENARIOS, STEPS
from harness import MODES, RECOMPUTE, batch, plain_step, tight, tower

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    paths = [str(HERE.parents[1] / "bench"), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *where, "distributed_ranks.py", folder],
        cwd=HERE,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_each_rank_is_exact_and_hooks_and_collectives_run_as_often(ranks, scenario, name):
    for rank in ranks:
        plain, wrapped = rank[scenario]["plain"], rank[scenario][name]
        assert wrapped["results"] == plain["results"]
        assert wrapped["peak_bytes"] <= wrapped["options"]["budget"]
        assert min(wrapped["recomputed" if name == "recompute" else "offloaded"]) > 0
        assert wrapped["counts"] == plain["counts"]
        assert wrapped["counts"]["collectives"] >= STEPS
        assert {count for key, count in wrapped["counts"].items() if "." in key} == {STEPS}


def test_ranks_on_one_host_share_its_memory(ranks):
    for rank in ranks:
        assert rank["default budget"] == pytest.approx(rank["default budget alone"] / 2, rel=0.3)


@pytest.mark.devices("virtual", "cuda")
def test_ranks_on_one_host_share_the_default_host_budget(monkeypatch):
    def host_budget_bytes():
        model = ebbtide.wrap(tower(depth=1))
        plain_step(model)
        return ebbtide.graph(model).report().to_dict()["host_budget_bytes"]

    alone = host_budget_bytes()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert host_budget_bytes() == pytest.approx(alone / 4, rel=0.3)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_weight_that_other_code_has_freed_is_an_error_and_is_not_read(steps_before):
    model = ebbtide.wrap(tower(), **tight(RECOMPUTE, 12))
    for _ in range(steps_before):
        model.zero_grad()
        plain_step(model)
    model.zero_grad()
    loss = model(batch()).square().mean()
    for block in model:
        # Plain backward does not read it.
        block.first.bias.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="ebbtide"):
        torch.autograd.grad(loss, model[0].first.weight)
