import pytest
import torch
from torch import nn

import ebbtide
from harness import WIDTH, batch, tower
from largest_batches import check_on_cpu, predict
from measure import training_state

pytestmark = pytest.mark.slow


def test_randla_net_trains_at_five_on_the_card_that_its_users_had():
    fit = predict("RandLA-Net")
    assert fit.plain == 5
    assert 24 <= fit.planned <= fit.floor


@pytest.mark.parametrize("name", ["randla", "bert"])
def test_the_predicted_batches_really_train_on_the_cpu(name):
    figures = check_on_cpu(name, "tiny")
    assert figures["planned batch"] > figures["plain batch"] > 0
    assert figures["planned peak / budget"] <= 1
    assert figures["plain peak / budget"] <= 1
    assert figures["planned peak / predicted"] == pytest.approx(1, abs=0.05)
    assert figures["plain peak / predicted"] == pytest.approx(1, abs=0.05)


def test_the_answer_agrees_with_the_report_and_nothing_is_changed():
    model, lines = tower(lambda _, x: nn.functional.dropout(x, 0.1)), []
    before = training_state(model, torch.device("cpu"))
    fit = ebbtide.max_batch(model, lambda size: (batch(size),), "t4", progress=lines.append)
    assert training_state(model, torch.device("cpu")) == before
    assert lines[0] == "tracing a batch of 2"

    def summary(size):
        x = torch.empty(size, WIDTH, device="meta")
        return ebbtide.trace(model, x, optimizer="adam").report("t4").to_dict()

    assert summary(fit.plain)["fits_plainly"]
    assert summary(fit.plain + 1)["fits_plainly"] is False
    assert summary(fit.planned)["fits"]
    assert not summary(fit.floor + 1)["fits"]


def test_inputs_are_made_for_real_where_the_model_looks_at_them():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x if mask.all() else x * mask).sin()

    def make_inputs(size):
        return {"x": batch(size), "mask": torch.ones(size, 1, dtype=torch.bool)}

    assert ebbtide.max_batch(Masked(WIDTH, WIDTH), make_inputs, "cpu", budget="1MiB").plain > 1000


def test_an_exception_in_progress_stops_the_search():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ebbtide.max_batch(tower(), lambda size: (batch(size),), "t4", progress=interrupt)


def test_it_needs_a_device_or_a_budget():
    with pytest.raises(ValueError, match="give a budget"):
        ebbtide.max_batch(tower(depth=1), lambda size: (batch(size),))
