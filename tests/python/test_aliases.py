"""Many tensors over one storage, and one address under many storages."""

import pytest
import torch

import ebbtide
from harness import (
    ACTIVATION_BYTES,
    OFFLOAD,
    ON_ANY_DEVICE,
    ROWS,
    WIDTH,
    assert_trains_exactly,
    batch,
    check,
    tight,
    tower,
)

pytestmark = ON_ANY_DEVICE


def in_place_on_a_slice(_, x):
    x = x * 1
    x[:, ::2].mul_(2)
    x[10:20].relu_()
    return x


def in_place_on_a_transpose(_, x):
    x = x * 1
    x.T[3].zero_()
    x.T.add_(x.detach().T.clone())
    return x


def in_place_with_itself(_, x):
    x = x * 1
    x[: ROWS // 2].add_(x[ROWS // 2 :])
    return x


def old_value_read_before_a_write(_, x):
    x = x * 1
    before = (x + 1).sin()
    x.mul_(3)
    return before * x


def reshaped_in_place(_, x):
    x = x * 1
    before = (x + 1).sin()
    return before * x.t_().unsqueeze_(0).squeeze_(0).T


def assembled_in_empty_memory(_, x):
    whole = torch.empty_like(x)
    whole[:, :5] = x[:, :5].sin()
    whole[:, 5:] = x[:, 5:].cos()
    return whole


def chunks_of_one_storage(_, x):
    first, second = (x * 2).chunk(2, dim=1)
    return torch.cat([first * second, second.sin()], dim=1)


def expanded(_, x):
    return x * (x.sum(0, keepdim=True) / ROWS).expand(ROWS, WIDTH).sin()


def overlapping(_, x):
    return x * (x * 2).as_strided((ROWS, WIDTH), (1, 1), 7).sin()


def padded(_, x):
    return torch.empty_strided((ROWS, WIDTH), (WIDTH + 3, 1)).copy_(x).sin()


def channels_last(block, x):
    image = x.view(4, 16, 16, WIDTH).permute(0, 3, 1, 2)
    image = torch.conv2d(image.cos(), block.first.weight[:, :, None, None])
    return image.permute(0, 2, 3, 1).reshape(ROWS, WIDTH)


def conjugate_and_negative_views(_, x):
    numbers = torch.view_as_complex((x * 1).view(ROWS, -1, 2))
    return torch.view_as_real(numbers * numbers.conj().sin()).flatten(
        1
    ) * numbers.conj().imag.repeat(1, 2)


def another_type_over_the_storage(_, x):
    return x * ((x.detach() * 1).view(torch.int32) & 7)


def data_replaced_after_saving(_, x):
    x = x * 1
    result = x.sin()
    x.data = x.data.sign()
    return result + x


def saved_output_keeps_its_data(_, x):
    x = x.exp()
    x.data = x.data.sign()
    return x


def data_of_a_view_replaced_after_its_base_changed(_, x):
    x = x * 1
    view = x.view(-1, 4, 8)
    x.mul_(2)
    result = view.sin()
    view.data = view.data.round()
    return result.view_as(x)


def data_replaced_by_that_of_another_saved_tensor(_, x):
    first, second = x * 2, x * 3
    result = first.sin() + second.cos()
    first.data = second.data
    return result


def storage_swapped(_, x):
    scale = x.detach() + 1
    before = (x + scale).sin()
    scale.set_(x.detach() + 2)
    return before * scale


def storage_object_taken(_, x):
    x = x * 2
    assert x.untyped_storage().nbytes() == ACTIVATION_BYTES
    return x


def address_used_again(_, x):
    for shift in range(3):
        x = x + (x.detach() + shift).cos()
    return x


@pytest.mark.parametrize(
    "function",
    [
        in_place_on_a_slice,
        in_place_on_a_transpose,
        in_place_with_itself,
        old_value_read_before_a_write,
        reshaped_in_place,
        assembled_in_empty_memory,
        chunks_of_one_storage,
        expanded,
        overlapping,
        padded,
        channels_last,
        conjugate_and_negative_views,
        another_type_over_the_storage,
        data_replaced_after_saving,
        saved_output_keeps_its_data,
        data_of_a_view_replaced_after_its_base_changed,
        data_replaced_by_that_of_another_saved_tensor,
        storage_swapped,
        storage_object_taken,
        address_used_again,
    ],
)
def test_aliases(function, mode):
    check(lambda: tower(function), mode)


def test_views_move_once_and_come_back_with_their_own_strides(mode):
    seen = []

    class SaveViews(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, x.T, x[5:, 1::2], x[:1].expand(3, WIDTH))
            ctx.layouts = [(v.shape, v.stride(), v.storage_offset()) for v in ctx.to_save]
            return x[0].clone()

        @staticmethod
        def backward(ctx, gradient):
            views = ctx.saved_tensors
            assert [(v.shape, v.stride(), v.storage_offset()) for v in views] == ctx.layouts
            seen.append(len({view.untyped_storage().data_ptr() for view in views}))
            return views[0] * gradient

    stats = check(lambda: tower(lambda _, x: x + SaveViews.apply(x)), mode, share=0.45).stats
    assert set(seen) == {1}
    if mode is OFFLOAD:
        assert stats[-1].offloaded_bytes < 49 * ACTIVATION_BYTES


@pytest.mark.parametrize("victim", ["activation", "view of it", "input", "weight"])
@pytest.mark.parametrize("when", ["in forward", "after forward"])
def test_changing_a_saved_tensor_raises_the_usual_error(victim, when, mode):
    """Changed in forward, the tensor is long off the device when backward asks for it."""
    pending = []

    def function(block, x):
        x = x.exp()
        if block is model[0]:
            targets = {
                "activation": x,
                "view of it": x[3],
                "input": inputs,
                "weight": block.second.weight,
            }
            pending.append(targets[victim].detach())
        elif pending and when == "in forward":
            pending.pop().add_(1)
        return x

    model, inputs = ebbtide.wrap(tower(function), **tight(mode)), batch()
    loss = model(inputs).sum()
    if pending:
        pending.pop().add_(1)
    with pytest.raises(
        RuntimeError,
        match=r"modified by an inplace operation: \[torch.FloatTensor \[\d+, 32\]\] is at "
        r"version \d; expected version \d instead",
    ):
        loss.backward()
    for block in model:
        block.function = None
    assert_trains_exactly(model, mode)
