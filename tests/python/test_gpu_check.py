import os
import subprocess
from pathlib import Path

import pytest

from capped_card.batch_search import Bracket, search_batch
from capped_card.card import Timeline

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


@pytest.mark.parametrize("largest", [0, 1, 5, 14, 15, 16, 49, 330])
def test_the_search_finds_the_largest_batch(largest):
    bracket = search_batch(lambda batch: batch <= largest, 15, lambda _: True)
    assert bracket.fitting <= largest < bracket.failing <= bracket.fitting * 1.02 + 1


def test_a_search_that_is_out_of_time_says_what_it_knows():
    assert search_batch(lambda batch: batch < 99, 5, lambda batch: batch < 30) == Bracket(20, None)
    assert search_batch(lambda batch: batch < 5, 16, lambda _: False) == Bracket(4, 8)


def test_copy_overlap_counts_time_under_several_kernels_once():
    assert Timeline([(0, 3), (1, 2), (2, 4), (7, 20)], [(2, 8), (10, 12)]).copy_overlap() == 5 / 8
    assert Timeline([(0, 3)], []).copy_overlap() is None


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 1, "no GPU to check"),
        (["bert-9"], 2, "unknown argument 'bert-9'"),
        (["--seconds", "soon"], 2, "--seconds needs a whole number"),
        (["--results"], 2, "--results needs a value"),
    ],
)
def test_it_fails_at_once_and_says_why(arguments, status, message, tmp_path):
    results = tmp_path / "results.jsonl"
    done = subprocess.run(
        [SCRIPT, "--results", results, *arguments],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert message in done.stderr
    assert not results.exists()
