import copy
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import ebbtide
from ebbtide import _compatibility
from harness import (
    ACTIVATION_BYTES,
    RECOMPUTE,
    assert_trains_exactly,
    batch,
    check,
    plain_step,
    tight,
    tower,
)


def test_wrap_returns_the_same_object_and_unwrap_leaves_no_trace():
    model, calls = tower(), []
    model.register_forward_hook(lambda *_: calls.append("hook"))
    before = (type(model), list(model.state_dict()), repr(model), inspect.signature(model.forward))
    attributes = set(vars(model))

    assert ebbtide.wrap(model, **tight(RECOMPUTE)) is model
    plain_step(model)
    after = (type(model), list(model.state_dict()), repr(model), inspect.signature(model.forward))
    assert after == before
    assert calls == ["hook"]

    assert ebbtide.unwrap(model) is model
    assert set(vars(model)) == attributes
    with pytest.raises(ValueError, match="not wrapped"):
        ebbtide.stats(model)


def test_unwrap_reaches_into_a_module_around_the_wrapped_one_and_wrap_does_not():
    inner = ebbtide.wrap(tower(), **tight(RECOMPUTE))
    outer = ebbtide.wrap(nn.Sequential(inner), budget="1GiB")
    ebbtide.unwrap(outer)
    assert_trains_exactly(inner, RECOMPUTE)
    ebbtide.unwrap(outer)
    assert "forward" not in vars(inner)


def test_a_direct_call_of_forward_is_a_step_too(mode):
    check(tower, mode, lambda model, _: model.forward(batch()).sum().backward())


def test_the_loss_outside_the_module_is_inside_the_budget(mode):
    def step(model, _):
        loss = model(batch())
        for _ in range(40):
            loss = loss.sin()
        loss.sum().backward()

    check(lambda: tower(depth=1), mode, step, share=0.4)


def test_stats_add_up_and_a_steady_step_is_planned_once(mode):
    stats = check(tower, mode, steps=6).stats
    assert [each.plans_made for each in stats] == [0, 1, 1, 1, 1, 1]
    assert stats[0].predicted_peak_bytes == 0
    last = stats[-1]
    assert last.peak_bytes == pytest.approx(last.predicted_peak_bytes, rel=0.01)
    # Five saved tensors a block, and the one that the loss saves.
    assert last.kept_bytes + last.recomputed_bytes + last.offloaded_bytes >= 41 * ACTIVATION_BYTES
    assert last.kept_bytes < 30 * ACTIVATION_BYTES


def test_a_slow_link_shows_as_stalls():
    model = ebbtide.wrap(
        tower(), **tight({"host_budget": "1GiB"}), recompute=False, link_bandwidth="100 MB/s"
    )
    plain_step(model)
    stats = ebbtide.stats(model)
    assert stats.stall_seconds > 0.1 * stats.offloaded_bytes / 100e6 > 0


def test_wrapping_again_replaces_the_options_and_keeps_a_replaced_forward():
    model = tower()
    own_forward = model.forward = lambda x: nn.Sequential.forward(model, x)
    ebbtide.wrap(ebbtide.wrap(model, budget=1000), **tight(RECOMPUTE))
    assert_trains_exactly(model, RECOMPUTE)
    assert ebbtide.unwrap(model).forward is own_forward


def test_deleting_a_wrapped_model_frees_it_at_once():
    model = ebbtide.wrap(tower(), **tight(RECOMPUTE))
    plain_step(model)
    ebbtide.stats(model)
    weight = torch.multiprocessing.reductions.StorageWeakRef(
        model[0].first.weight.untyped_storage()
    )
    module = weakref.ref(model)
    del model
    assert module() is None
    assert weight.expired()


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_a_copy_has_its_own_weights_and_the_same_budget(duplicate, mode):
    model = ebbtide.wrap(tower(), **tight(mode))
    plain_step(model)
    model.zero_grad()
    twin = duplicate(model)
    assert ebbtide.stats(twin).peak_bytes == 0
    assert_trains_exactly(twin, mode)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("budget", [None, "90%", " 50 % ", "7.5 GB", "8gb", 2**31, 3e9])
def test_budgets_as_people_write_them(budget):
    model = ebbtide.wrap(tower(), budget)
    plain_step(model)
    assert ebbtide.stats(model).kept_bytes == 41 * ACTIVATION_BYTES


@pytest.mark.parametrize(
    ("option", "value", "error", "reason"),
    [
        ("budget", "7G", ValueError, "unit must be"),
        ("budget", "lots", ValueError, "not a size"),
        ("budget", "150%", ValueError, "percentage"),
        ("budget", "%", ValueError, "percentage"),
        ("budget", 0, ValueError, "more than zero"),
        ("budget", -1, ValueError, "out of range"),
        ("budget", 10**400, ValueError, "out of range"),
        ("budget", float("nan"), ValueError, "out of range"),
        ("budget", 0.9, ValueError, "90%"),
        ("budget", True, TypeError, "expected bytes"),
        ("host_budget", "1,5GB", ValueError, "comma"),
        ("host_budget", [1], TypeError, "expected bytes"),
        ("link_bandwidth", 0, ValueError, "more than zero"),
        ("link_bandwidth", "50%", ValueError, "not a size"),
        ("recompute", "no", TypeError, "True or False"),
    ],
)
def test_a_malformed_option_is_refused_by_name(option, value, error, reason):
    model = tower()
    with pytest.raises(error, match=f"ebbtide: {option}: .*{reason}"):
        ebbtide.wrap(model, **{option: value})
    assert "forward" not in vars(model)


def test_only_modules_can_be_wrapped():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, not function"):
        ebbtide.wrap(lambda x: x)


def test_another_torch_is_refused_at_import(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.0+cpu")
    with pytest.raises(ImportError, match=r"built for torch .*, but torch 2\.3\.0\+cpu"):
        _compatibility.require_matching_torch()


class Named(nn.Linear):
    name = "original"

    def forward(self, x):
        return super().forward(x).sum(), self.name


@pytest.mark.parametrize("change", [ebbtide.wrap, lambda module: ebbtide.mark(module, "keep")])
def test_a_shallow_copy_runs_itself(change):
    model = change(Named(2, 2))
    twin = copy.copy(model)
    twin.name = "copy"
    assert [each(torch.ones(2))[1] for each in (twin, model)] == ["copy", "original"]


def test_data_parallel_is_refused_by_name_but_may_replicate_a_marked_module():
    replica = ebbtide.wrap(Named(2, 2))._replicate_for_data_parallel()
    with pytest.raises(RuntimeError, match=r"nn\.DataParallel .* CUDA_VISIBLE_DEVICES"):
        replica(torch.ones(2))
    marked = ebbtide.mark(Named(2, 2), "keep")
    replica = marked._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.ones(2, 2), None
    assert replica(torch.ones(2))[0] == 4
