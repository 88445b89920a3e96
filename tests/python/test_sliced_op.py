import pytest
import torch
from torch import nn

import ebbtide
from harness import ON_ANY_DEVICE, RECOMPUTE, standing_bytes, train

SHAPE = (17, 512, 1024)
SCORE_BYTES = 17 * 512 * 1024 * 4


class Scores(nn.Module):
    """Softmax's gradient comes transposed, so its kernel copies it."""

    def __init__(self, dimension):
        super().__init__()
        self.query = nn.Parameter(torch.randn(*SHAPE[:2], 2))
        self.key = nn.Parameter(torch.randn(SHAPE[0], 2, SHAPE[2]))
        self.value = nn.Parameter(torch.randn(SHAPE[0], 2, SHAPE[2]))
        self.dimension = dimension

    def forward(self):
        return (self.value @ (self.query @ self.key).softmax(self.dimension).mT).square().sum()


def step(model, _index):
    model().backward()


@ON_ANY_DEVICE
@pytest.mark.parametrize("dimension", [-1, 1, 0])
def test_a_large_softmax_backward_is_exact_with_less_workspace(dimension):
    plain = train(lambda: Scores(dimension), step, steps=2)
    budget = standing_bytes() + int((6 if dimension == 0 else 3.6) * SCORE_BYTES)
    wrapped = train(lambda: Scores(dimension), step, {"budget": budget, **RECOMPUTE}, steps=2)
    assert wrapped.results == plain.results
    assert max(wrapped.peak_bytes) <= budget


def test_reports_know_of_the_slices():
    plain_bytes = train(lambda: Scores(-1), step, steps=1).peak_bytes[0]
    model = Scores(-1)
    traced = ebbtide.trace(model, device="cpu")
    step(ebbtide.wrap(model, int(3.6 * SCORE_BYTES)), 0)
    for graph in (traced, ebbtide.graph(model)):
        summary = graph.report(budget=int(3.6 * SCORE_BYTES)).to_dict()
        assert not summary["fits_plainly"]
        assert summary["predicted_plain"]["peak_bytes"] == pytest.approx(plain_bytes, rel=0.01)
        peak_bytes = ebbtide.stats(model).peak_bytes
        assert summary["predicted"]["peak_bytes"] == pytest.approx(peak_bytes, rel=0.01)
