"""A card's kernel sums a row in an order that its launch decides, so each piece of an op must be
launched like the whole."""

import pytest
import torch

import ebbtide
import null_card
import virtual_device
from ebbtide._check.pieces import run_rows
from ebbtide._native import split_all
from processes import run_function

# Real vocabularies, and the widths around those at which torch changes its launch.
WIDTHS = [1001, 8160, 8161, 32000, 50257, 128256, 130560, 131072, 131073, 151936, 201088, 262144]
CARDS = {"RTX 4060": (24, 1536), "T4": (40, 1024), "RTX 4090": (128, 1536), "H100": (132, 2048)}
OPS = {
    "sum": lambda x: x.sum(1),
    "sum in float32": lambda x: x.sum(1, dtype=torch.float32),
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(1).amax(1),
    "log_softmax": lambda x: x.log_softmax(1).amax(1),
}


def summing_kernels(launches):
    """Each with what decides its order: its block, and how many blocks share a row."""
    return {
        (launch.kernel, launch.block, launch.grid[1])
        for launch in launches
        if "sum_functor" in launch.kernel or "softmax" in launch.kernel.lower()
    }


def launches_in_pieces(function, x, runtime):
    with runtime.step():
        source = x.clone()
        split_all(16)
        with null_card.logging_launches() as launches:
            function(source)
    # The fingerprints of a step are sums too.
    return [launch for launch in launches if "sum_functorIlll" not in launch.kernel]


def compare_launches():
    runtime, split_count = ebbtide.Runtime("100%", host_budget=0), 0
    for width in WIDTHS:
        # Torch halves the larger of these at the greater widths.
        for rows, dtype in ((700, torch.bfloat16), (2000, torch.float32), (4100, torch.float32)):
            x = torch.empty(rows, width, dtype=dtype, device="cuda")
            for name, function in OPS.items():
                with null_card.logging_launches() as whole:
                    function(x)
                # The first run has the trials.
                pieces = [launches_in_pieces(function, x, runtime) for _ in range(2)][-1]
                assert summing_kernels(pieces) == summing_kernels(whole) != set(), (name, x.shape)
                split_count += len(pieces) > len(whole)
    assert split_count == len(WIDTHS) * 3 * len(OPS)


@pytest.mark.devices("cuda")
@pytest.mark.null_card
@pytest.mark.parametrize("card", CARDS)
def test_each_piece_is_launched_like_the_whole(card):
    multiprocessors, threads = CARDS[card]
    run_function(
        compare_launches,
        NULL_CARD_MIB=80_000,
        NULL_CARD_MULTIPROCESSORS=multiprocessors,
        NULL_CARD_MULTIPROCESSOR_THREADS=threads,
    )


@pytest.mark.devices("virtual")
def test_a_sum_that_differs_only_at_its_real_width_fails_its_trial():
    def sums(x, _):
        return (x * 2).sum(1)

    virtual_device.configure(uneven_sum_width=3000)
    rows = torch.randn(64, 3000)
    with pytest.warns(UserWarning, match="aten::sum on Float gave other bits in pieces"):
        assert run_rows(sums, rows, None, 16) == run_rows(sums, rows, None, 0)
