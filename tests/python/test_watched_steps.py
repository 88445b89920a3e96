"""With room to spare, steps stop being recorded. That must cost nothing but the bookkeeping."""

import pytest
import torch

import ebbtide
from ebbtide._native import is_step_watched
from harness import (
    ACTIVATION_BYTES,
    ON_ANY_DEVICE,
    ROWS,
    batch,
    evicted,
    plain_step,
    standing_bytes,
    tower,
    train,
)

pytestmark = ON_ANY_DEVICE
CALM_STEPS = 4
BUDGET_ACTIVATIONS = 100


def options(mode):
    return {"budget": standing_bytes() + BUDGET_ACTIVATIONS * ACTIVATION_BYTES, **mode}


def deeper_after_calm(model, index):
    """The same input each time, so nothing gives the change away."""
    x = batch()
    for _ in range(1 if index < CALM_STEPS else 16):
        x = model(x)
    loss = x.square().mean()
    loss.backward()
    return [loss]


def larger_after_calm(model, index):
    loss = model(batch(ROWS // 16 if index < CALM_STEPS else 4 * ROWS)).square().mean()
    loss.backward()
    return [loss]


def noting_if_watched(make, watched):
    """At each call of the model, once its first block has run."""

    def make_noting():
        model = make()
        model[0].register_forward_hook(lambda *_: watched.append(is_step_watched()))
        return model

    return make_noting


def with_dropout(_, x):
    return torch.nn.functional.dropout(x, 0.1).relu_()


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    ("make", "step"),
    [(lambda: tower(depth=2), deeper_after_calm), (lambda: tower(with_dropout), larger_after_calm)],
    ids=["deeper", "larger"],
)
def test_a_step_that_outgrows_calm_ones_is_exact_and_inside_the_budget(mode, make, step, explicit):
    how = {"steps": CALM_STEPS + 3, "explicit": explicit}
    plain = train(make, step, **how)
    given = options(mode)
    watched = []
    wrapped = train(noting_if_watched(make, watched), step, given, **how)
    assert watched[CALM_STEPS - 1]
    assert not watched[-1]
    assert wrapped.results == plain.results
    assert max(wrapped.peak_bytes) <= given["budget"] < plain.peak_bytes[-1]
    assert [evicted(stats, mode) > 0 for stats in wrapped.stats] == [False] * CALM_STEPS + [
        True
    ] * 3
    assert wrapped.stats[-1].predicted_peak_bytes > 0


@pytest.mark.parametrize("explicit", [False, True])
def test_stats_stay_true_with_an_ample_budget(explicit):
    watched = []
    wrapped = train(
        noting_if_watched(tower, watched),
        plain_step,
        {"budget": "1GiB"},
        steps=6,
        explicit=explicit,
        optimizer=torch.optim.Adam,
    )
    assert not watched[1]
    assert watched[-1]
    recorded, last = wrapped.stats[1], wrapped.stats[-1]
    assert last.kept_bytes == recorded.kept_bytes > 0
    assert last.peak_bytes == pytest.approx(wrapped.peak_bytes[-1], rel=0.01)
    assert last.predicted_peak_bytes >= last.peak_bytes


def test_changing_a_saved_tensor_is_still_an_error():
    model = ebbtide.wrap(tower(), budget="1GiB")
    for _ in range(CALM_STEPS):
        plain_step(model)
    saved = model(batch()).exp()
    assert is_step_watched()
    saved.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
