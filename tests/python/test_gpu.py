import functools
import gc
import os

import pytest
import torch

from measure import Trainer
from workloads import WORKLOADS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["randla", "bert", "bert-sdpa", "marian"])
def test_trains_bit_equal_inside_the_budget(name, mode):
    def run(options=None):
        gc.collect()
        return Trainer(functools.partial(WORKLOADS[name], "small", 32, "cuda"), options).run(4)

    plain = run()
    assert run().results == plain.results, "two plain runs differ, so nothing can be compared"
    budget = int(0.6 * max(plain.peak_bytes))
    wrapped = run({"budget": budget, **mode})
    assert wrapped.results == plain.results
    assert max(wrapped.peak_bytes) <= budget
    assert any(stats.recomputed_ops + stats.offloaded_bytes for stats in wrapped.stats)
