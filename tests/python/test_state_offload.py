"""Weights, gradients and optimizer state leave the device, with no change to a script."""

import copy
import ctypes
import functools
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing._internal.two_tensor import TwoTensor

import ebbtide
import harness
import random_scripts
from harness import ON_ANY_DEVICE, ON_CPU_ONLY, is_capturing, needing_values, standing_bytes
from large_models import (
    LAYER_BYTES,
    RUNGS,
    WEIGHT_BYTES,
    WIDTH,
    adamw,
    all_bits,
    backward,
    compare,
    options_for,
    start,
    train,
    usual_step,
    wide,
)
from measure import digest

pytestmark = ON_ANY_DEVICE
ON_EVERY_RUNG = pytest.mark.parametrize("share", RUNGS.values(), ids=RUNGS)
SMALLEST = RUNGS["weights"]


class SignMomentum(optim.Optimizer):
    """Not torch's own: list ops, with a norm over all weights between them."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self, closure=lambda: None):
        with torch.enable_grad():
            closure()
        weights = self.param_groups[0]["params"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["mean"] = torch.zeros(weight.shape, device=weight.device)
        means = [self.state[weight]["mean"] for weight in weights]
        torch._foreach_lerp_(means, [weight.grad for weight in weights], 0.1)
        norm = torch.stack(torch._foreach_norm(means)).norm()
        torch._foreach_add_(weights, torch._foreach_sign(means), alpha=-norm.item())


OPTIMIZERS = {
    "for-loop": adamw(foreach=False),
    "foreach": adamw(foreach=True),
    "fused": adamw(fused=True),
    "amsgrad": adamw(foreach=True, amsgrad=True, maximize=True),
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.9, centered=True, foreach=True),
    "NAdam": functools.partial(optim.NAdam, foreach=True),
    "RAdam": functools.partial(optim.RAdam, foreach=True),
    "Adafactor": functools.partial(optim.Adafactor, foreach=True),
    "one of the user's": SignMomentum,
}


@pytest.mark.parametrize("rung", ["gradients", "weights"])
@pytest.mark.parametrize("name", needing_values(OPTIMIZERS, "RAdam", "Adafactor"))
def test_any_optimizer_gives_the_same_bits(name, rung):
    compare(RUNGS[rung], make_optimizer=OPTIMIZERS[name], steps=3)


@pytest.mark.parametrize("name", ["for-loop", "foreach", "fused"])
def test_moments_cross_the_link_once_each_way_and_nothing_else_does(name):
    last = compare(RUNGS["state"], make_optimizer=OPTIMIZERS[name]).stats[-1]
    assert WEIGHT_BYTES < last.host_state_bytes <= 2 * WEIGHT_BYTES
    assert last.moved_state_bytes <= 2 * 2 * WEIGHT_BYTES


def test_a_step_that_fits_moves_nothing():
    outcome = train(options_for(6))
    assert outcome.results == train().results
    assert not any(stats.moved_state_bytes for stats in outcome.stats)
    assert not is_capturing()


@pytest.mark.parametrize("off", [{"offload_state": False}, {"host_budget": 0}], ids=str)
def test_it_can_be_turned_off(off):
    with pytest.raises(ebbtide.BudgetError, match="offload_state=True"):
        train(options_for(RUNGS["state"], **off))


def test_a_frozen_weight_is_only_ever_fetched():
    def step(model, optimizer, _index):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()

    last = compare(SMALLEST, step, make=functools.partial(wide, frozen=True)).stats[-1]
    # Once for forward and once for backward, less what the window holds at each turn.
    assert last.moved_state_bytes < 2 * WEIGHT_BYTES


@ON_EVERY_RUNG
def test_activations_are_evicted_beside_state(share, mode):
    def step(model, optimizer, _index):
        optimizer.zero_grad()
        backward(model, rows=WIDTH)
        optimizer.step()

    options = {"recompute": mode.get("recompute", True), "link_bandwidth": "1GB/s"}
    last = compare(share, step, options, steps=5).stats[-1]
    assert last.recomputed_ops + last.offloaded_bytes > 0
    assert last.predicted_peak_bytes > 0


def test_tied_weights_stay_tied():
    def make():
        model = wide()
        model[-1][0].weight = model[0][0].weight
        return model

    def step(model, optimizer, index):
        assert model[-1][0].weight is model[0][0].weight
        return usual_step(model, optimizer, index)

    compare(SMALLEST, step, make=make)


@ON_EVERY_RUNG
def test_gradients_can_be_zeroed_logged_and_scaled(share):
    scalers = {}

    def step(model, optimizer, index):
        if index == 0:
            scalers["now"] = torch.amp.GradScaler(harness.DEVICE, growth_interval=2)
        scaler = scalers["now"]
        optimizer.zero_grad(set_to_none=False)
        loss = model(torch.randn(8, WIDTH)).square().mean()
        scaler.scale(loss * (float("inf") if index == 2 else 1)).backward()
        scaler.unscale_(optimizer)
        largest = torch.stack([weight.grad.abs().max() for weight in model.parameters()])
        scaler.step(optimizer)
        scaler.update()
        return [largest]

    compare(share, step, steps=5)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_keeps_the_budget(context):
    def step(model, optimizer, index):
        usual_step(model, optimizer, index)
        with context():
            return [model(torch.randn(32, WIDTH)).sum() for _ in range(3)]

    compare(SMALLEST, step)


def test_averaged_weights():
    averages = {}

    def step(model, optimizer, index):
        usual_step(model, optimizer, index)
        if index == 0:
            function = optim.swa_utils.get_ema_multi_avg_fn(0.9)
            averages["now"] = optim.swa_utils.AveragedModel(model, multi_avg_fn=function)
        averages["now"].update_parameters(model)
        with torch.no_grad():
            result = averages["now"](torch.randn(4, WIDTH))
        if index == 3:
            averages.clear()
        return [result]

    compare(SMALLEST if harness.DEVICE != "cpu" else RUNGS["state"], step)


def saved_and_loaded(anything):
    file = io.BytesIO()
    torch.save(anything, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@ON_EVERY_RUNG
def test_a_run_is_saved_and_resumed(share):
    def run(options, stop_at):
        model, optimizer = start(options)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for index in range(4):
            if index == stop_at:
                saved = saved_and_loaded([x.state_dict() for x in (model, optimizer, scheduler)])
                del model, optimizer, scheduler
                model, optimizer = start(options)
                scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
                for each, state in zip((model, optimizer, scheduler), saved, strict=True):
                    each.load_state_dict(state)
            torch.manual_seed(index)
            usual_step(model, optimizer, index)
            scheduler.step()
        assert options is None or ebbtide.stats(model).moved_state_bytes > 0
        return all_bits(model, optimizer)

    want, options = run(None, None), options_for(share)
    if harness.DEVICE != "cpu":
        torch.accelerator.reset_peak_memory_stats()
    assert run(options, 2) == want
    assert harness.DEVICE == "cpu" or torch.accelerator.max_memory_allocated() <= options["budget"]


def write_by_pointer(weight):
    if not weight.is_cpu:
        torch.accelerator.synchronize()
    ctypes.memset(weight.data_ptr(), 0, WIDTH * 4)


def write_on_another_thread(weight):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(weight.detach().mul_, 0.99).result()


WRITERS = {
    "an op on data": lambda weight: weight.data.mul_(0.99),
    "new data": lambda weight: setattr(weight, "data", weight.data * 0.99),
    "another thread": write_on_another_thread,
    "a pointer": write_by_pointer,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_between_steps_is_never_lost(name):
    if (name, harness.DEVICE) == ("a pointer", "cuda"):
        pytest.skip("the host cannot write a card's memory")

    def step(model, optimizer, index):
        usual_step(model, optimizer, index)
        # Afterwards the last layers are on the device, and as they are at home.
        with torch.no_grad():
            model(torch.ones(1, WIDTH))
        for layer in model:
            WRITERS[name](layer[0].weight)

    compare(SMALLEST, step)


def test_an_optimizer_that_writes_by_pointer():
    if harness.DEVICE == "cuda":
        pytest.skip("the host cannot write a card's memory")

    class Raw(optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad)
                if weight.dim() == 2:
                    write_by_pointer(weight)

    compare(SMALLEST, make_optimizer=Raw)


@ON_CPU_ONLY
def test_weights_in_memory_that_is_not_torchs_keep_their_alignment_and_their_place():
    buffers = []

    def make():
        model = wide()
        buffers.clear()
        for layer in model:
            buffers.append(bytearray(LAYER_BYTES + 4))
            view = torch.frombuffer(buffers[-1], dtype=torch.float32, offset=4)
            layer[0].weight.data = view.view(WIDTH, WIDTH).copy_(layer[0].weight.data)
        return model

    def step(model, optimizer, index):
        usual_step(model, optimizer, index)
        return [
            torch.frombuffer(buffer, dtype=torch.uint8).clone()[:64].clone() for buffer in buffers
        ]

    compare(SMALLEST, step, make=make)


@ON_CPU_ONLY
def test_an_array_goes_on_showing_its_weight():
    model, optimizer = start(options_for(SMALLEST))
    usual_step(model, optimizer, 0)
    arrays = [layer[0].weight.detach().numpy() for layer in model]
    for index in range(2):
        usual_step(model, optimizer, index)
    for array, layer in zip(arrays, model, strict=True):
        assert digest(torch.from_numpy(array)) == digest(layer[0].weight)


@pytest.mark.parametrize(
    "change",
    [
        ebbtide.unwrap,
        lambda model: ebbtide.wrap(model, **options_for(RUNGS["gradients"])),
        lambda model: model.cpu().to(harness.DEVICE),
        lambda model: model.double().float(),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())),
    ],
    ids=["unwrap", "wrap again", "to the host and back", "to another type", "a deep copy"],
)
def test_training_goes_on_after(change):
    def run(options):
        model, optimizer = start(options)
        for index in range(4):
            if index == 2:
                assert options is None or ebbtide.stats(model).host_state_bytes > 0
                change(model)
                if options is None:
                    ebbtide.unwrap(model)
            usual_step(model, optimizer, index)
        return all_bits(model, optimizer)

    assert run(options_for(SMALLEST)) == run(None)


@pytest.mark.devices("cuda", "virtual")
def test_unwrap_brings_all_back_and_a_dropped_model_leaves_nothing():
    before_bytes = standing_bytes()
    for unwraps in (True, False):
        model, optimizer = start(options_for(SMALLEST))
        usual_step(model, optimizer, 0)
        if unwraps:
            ebbtide.unwrap(model)
            assert standing_bytes() - before_bytes > 4 * WEIGHT_BYTES
        del model, optimizer
        assert standing_bytes() - before_bytes < LAYER_BYTES
        assert not is_capturing()


@pytest.mark.devices("cuda", "virtual")
def test_a_model_is_loaded_and_generates_inside_the_budget():
    def generate(options):
        model, _ = start(options)
        x = torch.ones(1, WIDTH)
        with torch.no_grad():
            for _ in range(4):
                x = model(x)
        return digest(x)

    want, options = generate(None), options_for(SMALLEST)
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    assert generate(options) == want
    assert torch.accelerator.max_memory_allocated() <= options["budget"]


@pytest.mark.parametrize("share", [RUNGS["state"], RUNGS["gradients"]])
def test_the_update_may_run_inside_a_runtimes_step(share):
    def step(model, optimizer, index):
        runtime = getattr(vars(model).get("forward"), "runtime", None)
        if runtime is None:
            return usual_step(model, optimizer, index)
        with runtime.step():
            return usual_step(model, optimizer, index)

    compare(share, step, make_optimizer=OPTIMIZERS["foreach"])


@ON_EVERY_RUNG
@pytest.mark.parametrize("name", ["for-loop", "foreach", "one of the user's"])
def test_the_step_may_run_in_the_optimizers_closure(name, share):
    def step(model, optimizer, _index):
        def closure():
            optimizer.zero_grad(set_to_none=False)
            backward(model)

        optimizer.step(closure)

    # The user's has one moment, where Adam has two.
    compare(min(share, 2.4), step, make_optimizer=OPTIMIZERS[name])


def test_a_hook_of_the_optimizers_runs_once_and_finds_its_ops_done():
    seen = []

    def clip_and_save(optimizer, *_):
        weights = optimizer.param_groups[0]["params"]
        nn.utils.clip_grad_norm_(weights, 1e-4, foreach=True)
        seen.append(digest(saved_and_loaded(weights[0].grad)))

    with register_optimizer_step_pre_hook(clip_and_save):
        compare(SMALLEST, make_optimizer=OPTIMIZERS["foreach"], steps=2)
    assert seen == seen[:2] * 2


@pytest.mark.parametrize("rung", ["gradients", "weights"])
def test_an_optimizer_may_step_inside_backward(rung):
    def make_optimizer(weights):
        idle = optim.SGD(weights)
        idle.own = {weight: optim.Adam([weight]) for weight in weights}

        def update(weight, owner=weakref.ref(idle)):  # noqa: B008
            owner().own[weight].step()
            weight.grad = None

        for weight in weights:
            weight.register_post_accumulate_grad_hook(update)
        return idle

    compare(RUNGS[rung], lambda model, *_: backward(model), make_optimizer=make_optimizer)


@pytest.mark.devices("cuda", "virtual")
@ON_EVERY_RUNG
@pytest.mark.parametrize("name", ["for-loop", "foreach"])
def test_the_update_and_evaluation_may_run_on_another_stream(name, share):
    side = torch.Stream()

    def step(model, optimizer, _index):
        optimizer.zero_grad()
        backward(model)
        home = torch.accelerator.current_stream()
        side.wait_stream(home)
        with side, torch.no_grad():
            optimizer.step()
            result = model(torch.ones(WIDTH, WIDTH)).sum()
        home.wait_stream(side)
        return [result]

    compare(share, step, make_optimizer=OPTIMIZERS[name])


def test_state_may_be_wrapped_in_a_tensor_subclass():
    class Wrapping(optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                if not hasattr(weight, "sum_of_gradients"):
                    weight.sum_of_gradients = TwoTensor(*(torch.zeros_like(weight) for _ in "ab"))
                weight.sum_of_gradients.add_(weight.grad)
                weight.sub_(weight.sum_of_gradients.a).add_(weight.sum_of_gradients.b, alpha=0.5)

    compare(RUNGS["gradients"], make_optimizer=Wrapping)


@pytest.mark.devices("cpu", "cuda")
def test_what_dlpack_has_stays_valid():
    model, optimizer = start(options_for(RUNGS["gradients"]))
    usual_step(model, optimizer, 0)
    weights = [layer[0].weight for layer in model[::4]]
    views = [torch.from_dlpack(weight.detach()) for weight in weights]
    with torch.no_grad():
        outputs = [model(torch.randn(WIDTH, WIDTH)) for _ in range(3)]
    exported = list(map(torch.from_dlpack, outputs))
    for index in range(2):
        usual_step(model, optimizer, index)
    assert list(map(digest, views + exported)) == list(map(digest, weights + outputs))


@ON_CPU_ONLY
def test_shared_memory_stays_shared():
    model, optimizer = start(options_for(RUNGS["gradients"]), make=lambda: wide().share_memory())
    usual_step(model, optimizer, 0)
    assert ebbtide.stats(model).moved_state_bytes > 0
    assert all(weight.is_shared() for weight in model.parameters())


def test_a_device_that_is_none_is_refused_by_name():
    with pytest.raises(ValueError, match="device: 'gpu' is no device"):
        ebbtide.wrap(nn.Linear(2, 2), device="gpu")


@pytest.mark.needs_values
@pytest.mark.parametrize("first_seed", [0, 10])
def test_random_scripts(first_seed):
    outcomes = [random_scripts.compare(seed) for seed in range(first_seed, first_seed + 10)]
    assert outcomes.count("moved") >= 5


@pytest.fixture
def _swapping_tensors():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("_swapping_tensors")
@pytest.mark.parametrize("share", [6, SMALLEST], ids=["ample", "weights"])
def test_weights_may_be_swapped_as_they_are_loaded_or_converted(share):
    def run(options):
        model, optimizer = start(options)
        saved = saved_and_loaded(model.state_dict())
        for change in (lambda: model.load_state_dict(saved), lambda: model.double().float()):
            usual_step(model, optimizer, 0)
            change()
        usual_step(model, optimizer, 1)
        return all_bits(model, optimizer)

    assert run(options_for(share)) == run(None)


@pytest.mark.devices("cuda", "virtual")
def test_what_else_is_on_the_card_leaves_less_room_for_state():
    others = torch.empty(8 * WEIGHT_BYTES, dtype=torch.uint8)
    model, optimizer = start(options_for(RUNGS["state"], host_budget=WEIGHT_BYTES))
    with pytest.raises(ebbtide.BudgetError, match="a host_budget of"):
        usual_step(model, optimizer, 0)
    assert not optimizer.state
    del model, optimizer
    assert min(compare(RUNGS["state"]).peak_bytes) > others.nbytes
