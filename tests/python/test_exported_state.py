"""A DLPack view of a weight, a gradient or optimizer state stays a view of it."""

import functools
import inspect

import pytest
import torch

import ebbtide
from large_models import RUNGS, all_bits, backward, options_for, start, wide

pytestmark = pytest.mark.devices("cpu", "cuda")
EXPORTS = {
    "protocol": torch.from_dlpack,
    "capsule": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
}
STATE = {
    "weight": lambda weight, _: weight.data,
    "frozen weight": lambda weight, _: weight,
    "gradient": lambda weight, _: weight.grad,
    "moment": lambda weight, optimizer: optimizer.state[weight]["exp_avg"],
}


def step_keeping_gradients(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    backward(model)
    optimizer.step()


def state_of(kind, model, optimizer):
    return [STATE[kind](layer[0].weight, optimizer) for layer in model[::11]]


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
@pytest.mark.parametrize(
    ("kind", "steps_before"), [("weight", 0), ("frozen weight", 0), *((kind, 1) for kind in STATE)]
)
def test_writes_through_a_view_that_is_kept_are_never_lost(kind, steps_before, export):
    def run(options):
        model, optimizer = start(options, functools.partial(wide, frozen=kind == "frozen weight"))
        for _ in range(steps_before):
            step_keeping_gradients(model, optimizer)
        views = [export(tensor) for tensor in state_of(kind, model, optimizer)]
        for _ in range(3):
            step_keeping_gradients(model, optimizer)
            for view, tensor in zip(views, state_of(kind, model, optimizer), strict=True):
                assert view.data_ptr() == tensor.data_ptr()
                view.mul_(0.5)
        assert options is None or ebbtide.stats(model).moved_state_bytes > 0
        return all_bits(model, optimizer)

    assert run(options_for(RUNGS["weights"])) == run(None)


def test_a_view_that_is_older_than_the_runtime_stays_valid():
    options = options_for(RUNGS["gradients"])
    model, optimizer = start()
    weights = [layer[0].weight for layer in model[::11]]
    views = [torch.from_dlpack(weight.detach()) for weight in weights]
    ebbtide.wrap(model, **options)
    for _ in range(3):
        step_keeping_gradients(model, optimizer)
        assert [view.data_ptr() for view in views] == [weight.data_ptr() for weight in weights]
    assert ebbtide.stats(model).moved_state_bytes > 0


@pytest.mark.skipif(torch.__version__ < "2.16", reason="it does not tell when a pointer is taken")
def test_a_detached_weight_stays_put_for_an_exporter_that_was_imported_early():
    to_dlpack = inspect.unwrap(torch.to_dlpack)
    model, optimizer = start(options_for(RUNGS["weights"]))
    step_keeping_gradients(model, optimizer)
    weights = [layer[0].weight for layer in model[::11]]
    views = [torch.from_dlpack(to_dlpack(weight.detach())) for weight in weights]
    for _ in range(2):
        step_keeping_gradients(model, optimizer)
        assert [view.data_ptr() for view in views] == [weight.data_ptr() for weight in weights]
    assert ebbtide.stats(model).moved_state_bytes > 0


def test_state_moves_again_once_its_view_is_dropped():
    def moved_bytes_after(use):
        model, optimizer = start(options_for(RUNGS["weights"]))
        use(model)
        for _ in range(3):
            step_keeping_gradients(model, optimizer)
        return ebbtide.stats(model).moved_state_bytes

    def export_all(model):
        return [torch.from_dlpack(weight.data) for weight in model.parameters()]

    assert moved_bytes_after(export_all) == moved_bytes_after(lambda _: None) > 0
