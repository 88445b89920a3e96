"""Graphs of real steps, and saved plans."""

import json

import pytest
import torch

import ebbtide
from harness import (
    ON_ANY_DEVICE,
    RECOMPUTE,
    batch,
    check,
    evicted,
    plain_step,
    tight,
    tower,
    train,
)


def trained(model, steps=2, **options):
    ebbtide.wrap(model, **options)
    update = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        update.zero_grad()
        plain_step(model)
        update.step()
    return model


@ON_ANY_DEVICE
def test_a_live_report_has_measured_beside_predicted_and_survives_its_file(mode, tmp_path):
    model = trained(tower(), **tight(mode))
    stats, graph = ebbtide.stats(model), ebbtide.graph(model)
    summary = graph.report().to_dict()
    for key in ("recomputed_ops", "offloaded_bytes"):
        assert summary["measured"][key] == summary["predicted"][key] == getattr(stats, key)
    assert evicted(stats, mode) > 0
    assert summary["measured"]["peak_bytes"] == stats.peak_bytes
    assert summary["predicted"]["peak_bytes"] == pytest.approx(stats.peak_bytes, rel=0.03)
    assert {"3.first", "3"} <= {tensor["module"] for tensor in summary["tensors"]}
    assert "measured" in str(graph.report())

    graph.save(tmp_path / "step.json")
    assert ebbtide.Graph.load(tmp_path / "step.json").report().to_dict() == summary
    for_a_card = graph.report("t4").to_dict()
    assert for_a_card["measured"] is None
    assert for_a_card["budget_bytes"] > 13 * 2**30


def test_a_runtime_names_the_models_that_it_is_given():
    runtime, first, second = ebbtide.Runtime("1GiB"), tower(depth=1), tower(depth=1)[0]
    with pytest.raises(RuntimeError, match="no step has run through backward"):
        runtime.graph()
    with runtime.step():
        second(first(batch())).sum().backward()
    tensors = runtime.graph(first, second).report().to_dict()["tensors"]
    assert {"Sequential.0.first", "Block.second"} <= {tensor["module"] for tensor in tensors}


@ON_ANY_DEVICE
def test_a_saved_plan_is_followed_in_place_of_a_new_one(mode, tmp_path):
    options = tight(mode)
    report = ebbtide.graph(trained(tower(), **options)).report()
    report.save_plan(tmp_path / "plan.json")
    wrapped = train(tower, plain_step, {**options, "plan": tmp_path / "plan.json"})
    assert wrapped.results == train(tower, plain_step).results
    assert max(wrapped.peak_bytes) <= options["budget"]
    last = wrapped.stats[-1]
    assert last.plans_made == 0
    assert evicted(last, mode) > 0
    assert last.recomputed_ops == report.to_dict()["predicted"]["recomputed_ops"]


def test_a_plan_made_offline_is_followed(tmp_path):
    options = tight(RECOMPUTE)
    graph = ebbtide.trace(
        tower(), batch(), loss_fn=lambda y: y.square().mean(), optimizer="sgd", device="cpu"
    )
    graph.report(**options).save_plan(tmp_path / "plan.json")
    last = ebbtide.stats(trained(tower(), **options, plan=tmp_path / "plan.json"))
    assert last.plans_made == 0 < last.recomputed_ops


def drop_replays(document):
    actions = document["plan"]["actions"]
    actions[:] = [action for action in actions if action[1] != "replay"]


@pytest.mark.parametrize(
    ("make", "change", "reason"),
    [
        (lambda: tower(lambda _, x: x.cos()), None, "aten::sin in the plan, but aten::cos"),
        (lambda: tower(depth=9), None, "in the plan, but"),
        (tower, lambda d: d["value_bytes"].__setitem__(4, 4), "tensor 4 takes 4 B in the plan"),
        (tower, drop_replays, "cannot be carried out"),
    ],
)
def test_a_plan_that_does_not_match_is_noticed_and_not_followed(make, change, reason, tmp_path):
    path = tmp_path / "plan.json"
    ebbtide.graph(trained(tower(), **tight(RECOMPUTE))).report().save_plan(path)
    if change:
        document = json.loads(path.read_text())
        change(document)
        path.write_text(json.dumps(document))
    with pytest.warns(UserWarning, match=f"saved plan does not match.*{reason}"):
        wrapped = check(make, {**RECOMPUTE, "plan": path})
    assert wrapped.stats[-1].plans_made == 1


def test_a_bad_plan_file_is_refused_at_wrap(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"plan\.json"):
        ebbtide.wrap(tower(), plan=tmp_path / "plan.json")
    ebbtide.trace(tower(), batch()).save(tmp_path / "plan.json")
    with pytest.raises(ValueError, match="not a plan file"):
        ebbtide.wrap(tower(), plan=tmp_path / "plan.json")
