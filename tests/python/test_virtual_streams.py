"""Ordering and timing on the virtual accelerator. Any race fails the test that it happens in."""

import pytest
import torch

import ebbtide
import harness
import virtual_device
from harness import (
    ACTIVATION_BYTES,
    OFFLOAD,
    RECOMPUTE,
    ROWS,
    batch,
    check,
    gradients,
    plain_step,
    tight,
    tower,
)

pytestmark = pytest.mark.devices("virtual")


def planned_model(options, function=None, rows=ROWS):
    model = ebbtide.wrap(tower(function), **options)
    for _ in range(4):
        take_step(model, rows)
    return model


def take_step(model, rows=ROWS):
    model.zero_grad()
    model(batch(rows)).square().mean().backward()


@pytest.mark.parametrize("copy_engines", [1, 2])
@pytest.mark.parametrize("host_runs_ahead", [False, True])
@pytest.mark.parametrize("runs_copies_late", [False, True])
def test_copies_may_run_whenever_cuda_allows(runs_copies_late, host_runs_ahead, copy_engines):
    virtual_device.configure(
        runs_copies_late=runs_copies_late,
        host_runs_ahead=host_runs_ahead,
        copy_engines=copy_engines,
    )
    check(tower, OFFLOAD, share=0.4)


def test_with_no_replays_to_check_the_host_runs_many_steps_ahead_of_the_device(mode):
    def gradients_after_steps(options):
        torch.manual_seed(0)
        model = ebbtide.wrap(tower(), **options) if options else tower()
        for index in range(12):
            if index == 4:
                waits = virtual_device.count("synchronizations")
            plain_step(model)
        assert virtual_device.count("synchronizations") == waits
        assert not options or ebbtide.stats(model).peak_bytes <= options["budget"]
        return gradients(model)

    unchecked = {"verify": "off"} if mode is RECOMPUTE else {}
    assert gradients_after_steps(tight(mode) | unchecked) == gradients_after_steps(None)


@pytest.mark.parametrize("kind", ["out<default", "default<out", "in<default", "default<in"])
def test_leaving_out_a_kind_of_wait_is_a_race(kind):
    model = planned_model(tight(OFFLOAD))
    assert virtual_device.take_faults() == []
    virtual_device.configure(omitted_waits=kind)
    take_step(model)
    virtual_device.seconds()
    assert any(fault.startswith("race") for fault in virtual_device.take_faults())


def test_a_device_other_than_the_first(mode):
    with virtual_device.device(1):
        check(tower, mode)
        assert torch.accelerator.max_memory_allocated(1) > ACTIVATION_BYTES


def test_a_model_that_is_not_on_the_current_device(mode):
    def gradients_on_second_device(options):
        torch.manual_seed(0)
        with torch.device("virtual:1"):
            model, x = tower(lambda _, x: torch.dropout(x, 0.1, True)), batch()
        if options:
            ebbtide.wrap(model, **options)
        for _ in range(3):
            model(x).sum().backward()
        assert not options or ebbtide.stats(model).peak_bytes <= options["budget"]
        assert torch.accelerator.current_device_index() == 0
        return gradients(model)

    torch.accelerator.reset_peak_memory_stats(0)
    standing_bytes = torch.accelerator.memory_allocated(0)
    assert gradients_on_second_device(tight(mode)) == gradients_on_second_device(None)
    assert torch.accelerator.max_memory_allocated(0) == standing_bytes


def test_a_planned_step_never_pins_and_waits_only_once_to_check_its_replays(mode):
    """The budget is large enough for the step's table of checksums."""
    model = planned_model(tight(mode, 4 * 16), rows=4 * ROWS)
    waits, pins = map(virtual_device.count, ["synchronizations", "pinned allocations"])
    for _ in range(40):
        take_step(model, 4 * ROWS)
    assert virtual_device.count("synchronizations") == waits + (40 if mode is RECOMPUTE else 0)
    assert virtual_device.count("pinned allocations") == pins
    stats = ebbtide.stats(model)
    assert stats.predicted_peak_bytes > 0
    assert stats.recomputed_ops + stats.offloaded_bytes > 0


@pytest.mark.parametrize(("dear", "cheap"), [("tanh", "exp"), ("exp", "tanh")])
def test_op_times_come_from_the_device(dear, cheap):
    """The two ops take the host about as long, and save as much."""
    virtual_device.configure(**{f"aten::{dear}": 1e-2})
    model = planned_model(tight(RECOMPUTE, 24), lambda _, x: x.tanh() + x.exp())
    before = {name: virtual_device.count(f"op aten::{name}") for name in (dear, cheap)}
    take_step(model)
    replays = {name: virtual_device.count(f"op aten::{name}") - before[name] - 8 for name in before}
    assert replays[dear] == 0
    assert replays[cheap] > 0


def test_copies_hide_behind_compute():
    def step_seconds(options):
        model = planned_model(options)
        start = virtual_device.seconds()
        take_step(model)
        return virtual_device.seconds() - start, ebbtide.stats(model)

    virtual_device.configure(**{"aten::addmm": 1e-4, "aten::mm": 1e-4})
    ample_seconds, _ = step_seconds({"budget": "1GiB"})
    seconds, stats = step_seconds(tight(OFFLOAD))
    assert stats.offloaded_bytes / 12e9 > 0.05 * ample_seconds
    assert seconds < 1.005 * ample_seconds


def test_stalls_are_timed_on_the_device():
    virtual_device.configure(link_bytes_per_second=1e8)
    model = planned_model(tight(OFFLOAD))
    start = virtual_device.seconds()
    take_step(model)
    seconds = virtual_device.seconds() - start
    assert 0.9 * seconds < ebbtide.stats(model).stall_seconds < seconds


def test_replays_and_copies_are_nvtx_ranges(mode):
    model = planned_model(tight(mode))
    names = ["offload", "prefetch"] if mode is OFFLOAD else ["recompute"]
    before = [virtual_device.count(f"range ebbtide::{name}") for name in names]
    take_step(model)
    stats = ebbtide.stats(model)
    for name, count in zip(names, before, strict=True):
        ranges = virtual_device.count(f"range ebbtide::{name}") - count
        assert ranges == (stats.recomputed_ops or stats.offloaded_bytes // ACTIVATION_BYTES) > 0
    assert virtual_device.count("open ranges") == 0


def test_capture_into_a_graph_is_refused(mode):
    model = planned_model(tight(mode))
    x = batch()
    with torch.Stream("virtual"):
        virtual_device.configure(is_capturing=True)
        with pytest.raises(RuntimeError, match="cannot be captured into a CUDA graph"):
            model(x)
        virtual_device.configure(is_capturing=False)
    take_step(model)
    assert ebbtide.stats(model).predicted_peak_bytes > 0


@pytest.mark.parametrize("earlier_steps", [0, 4])
@pytest.mark.parametrize("has_run_backward", [False, True])
def test_a_step_may_end_inside_an_unrelated_capture(has_run_backward, earlier_steps, mode):
    model = ebbtide.wrap(tower(), **tight(mode))
    for _ in range(earlier_steps):
        take_step(model)
    model.zero_grad()
    loss = model(batch()).sum()
    if has_run_backward:
        loss.backward(retain_graph=True)
    with torch.Stream("virtual"):
        virtual_device.configure(is_capturing=True)
        try:
            del loss
            assert not harness.is_capturing()
            ebbtide.stats(model)
        finally:
            virtual_device.configure(is_capturing=False)
    assert virtual_device.take_faults() == []
    harness.assert_trains_exactly(model, mode)


def test_copies_may_be_given_up_while_the_steps_own_stream_captures():
    with torch.Stream("virtual"):
        model = planned_model(tight(OFFLOAD))
        model.zero_grad()
        # Forward ends with copies under way.
        loss = model(batch()).sum()
        virtual_device.configure(is_capturing=True)
        try:
            del loss
            assert not harness.is_capturing()
        finally:
            virtual_device.configure(is_capturing=False)
    assert virtual_device.take_faults() == []
