import functools

import pytest
import torch

from harness import MODES
from measure import Trainer
from workloads import WORKLOADS, bert, biggan, marian, randla

pytestmark = pytest.mark.slow

STEPS = 4
# The share of the plain peak that checkpointing each block by hand is known to reach.
KNOWN_SHARES = {"randla": 0.45, "bert": 0.32, "bert-sdpa": 0.32, "biggan-g": 0.69, "marian": 0.31}
NAMES = [*KNOWN_SHARES, "biggan"]


@functools.cache
def plain_run(name):
    return Trainer(WORKLOADS[name]).run(STEPS)


@functools.cache
def checkpointing_peak_bytes(name):
    """What hand checkpointing reaches here, or the known share if that is lower."""

    def make():
        workload = WORKLOADS[name]()
        workload.checkpoint_blocks()
        return workload

    known_bytes = int(KNOWN_SHARES.get(name, 1) * max(plain_run(name).peak_bytes))
    return min(known_bytes, max(Trainer(make).run(STEPS).peak_bytes))


@pytest.mark.parametrize("means", [*MODES, "both"])
@pytest.mark.parametrize("name", NAMES)
def test_trains_bit_equal_at_the_peak_of_hand_checkpointing(name, means):
    plain = plain_run(name)
    budget = checkpointing_peak_bytes(name)
    # With too little host memory for offload alone, both means are needed.
    scarce_host_bytes = (max(plain.peak_bytes) - budget) // 4
    options = MODES.get(means, {"host_budget": scarce_host_bytes, "link_bandwidth": "50GB/s"})
    run = Trainer(WORKLOADS[name], {"budget": budget, **options}).run(STEPS)

    assert run.results == plain.results
    assert max(run.peak_bytes) <= budget
    for stats, plain_peak_bytes in zip(run.stats, plain.peak_bytes, strict=True):
        if plain_peak_bytes > budget:
            assert stats.recomputed_ops + stats.offloaded_bytes > 0
    assert any(stats.recomputed_ops for stats in run.stats) == (means != "offload")
    assert any(stats.offloaded_bytes for stats in run.stats) == (means != "recompute")
    if name != "marian":
        last = run.stats[-1]
        assert last.peak_bytes == pytest.approx(run.peak_bytes[-1], rel=0.01)
        assert 0.97 * last.predicted_peak_bytes <= run.peak_bytes[-1] <= budget
        assert 1 <= last.plans_made <= 3


@pytest.mark.parametrize("name", [*NAMES, "per-sample"])
def test_an_ample_budget_evicts_nothing(name):
    plain = plain_run(name)
    options = {"budget": int(1.05 * max(plain.peak_bytes)), "host_budget": "1GiB"}
    run = Trainer(WORKLOADS[name], options).run(STEPS)
    assert run.results == plain.results
    planned = [stats for stats in run.stats if stats.predicted_peak_bytes]
    assert planned
    assert all(stats.recomputed_ops == stats.offloaded_bytes == 0 for stats in planned)
    assert all(stats.kept_bytes > 0 for stats in planned)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (randla.RandLaNet, 1_242_307),
        (lambda: biggan.Generator(96, 1000, 128), 70_433_988),
        (lambda: biggan.Discriminator(96, 1000), 87_982_370),
        (lambda: marian.Translator(marian.FULL), pytest.approx(62.6e6, rel=1e-3)),
        (lambda: bert.BertForMaskedWords(bert.BASE), pytest.approx(109.5e6, rel=1e-3)),
    ],
)
def test_full_sizes_have_the_published_parameter_counts(build, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == count
