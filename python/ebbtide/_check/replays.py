"""Recomputes common ops on the device, and compares the bits with those of their first run."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ebbtide import _native
from ebbtide._check.meters import digest
from ebbtide._check.verdict import Check, Verdict
from ebbtide._runtime import Runtime

_Op = Callable[[Tensor], Tensor]
_CHANNELS = 32


def _kernel(x: Tensor, inputs: int = _CHANNELS) -> Tensor:
    return x.flatten()[: _CHANNELS * inputs * 9].view(_CHANNELS, inputs, 3, 3)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1).flatten(1)


def _attention(x: Tensor, **options: float) -> Tensor:
    return functional.scaled_dot_product_attention(x, x, x, None, **options)  # type: ignore[arg-type]


def _picks(x: Tensor) -> Tensor:
    """One index for each row, with many given twice."""
    return torch.arange(len(_rows(x)), device=x.device) % _CHANNELS


# Each takes a batch of square images, which also serve as heads and, flattened, as rows.
_OPS: dict[str, _Op] = {
    "matrix product": lambda x: _rows(x) @ _rows(x).T,
    "batched product": lambda x: x @ x,
    "linear layer": lambda x: functional.linear(x, x[0, 0], x[0, 1, 0]),
    "convolution": lambda x: functional.conv2d(x, _kernel(x), padding=1),
    "depthwise convolution": lambda x: functional.conv2d(x, _kernel(x, 1), groups=_CHANNELS),
    "transposed convolution": lambda x: functional.conv_transpose2d(x, _kernel(x), stride=2),
    "attention": functools.partial(_attention, is_causal=True),
    "attention with dropout": functools.partial(_attention, dropout_p=0.1),
    "softmax": lambda x: _rows(x).softmax(1),
    "cross entropy": lambda x: functional.cross_entropy(_rows(x), _picks(x), reduction="none"),
    "layer norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "RMS norm": lambda x: functional.rms_norm(x, list(x.shape[-1:])),
    "group norm": lambda x: functional.group_norm(x, 8),
    "batch norm": lambda x: functional.batch_norm(
        x, None, None, x.new_ones(_CHANNELS), x.new_zeros(_CHANNELS), training=True
    ),
    "activations": lambda x: functional.gelu(x) + functional.silu(x) + x.tanh() + x.exp(),
    "dropout": lambda x: functional.dropout(x, 0.1),
    "noise": lambda x: x + torch.randn_like(x),
    "embedding": lambda x: functional.embedding(_picks(x), _rows(x)),
    "pooling": lambda x: functional.max_pool2d(x, 2) + functional.avg_pool2d(x, 2),
    "resampling": lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
    "reductions": lambda x: x.sum((0, 2, 3)) + x.var((0, 2, 3)) + x.mean(),
    "running sum": lambda x: x.flatten().cumsum(0),
    "sort": lambda x: _rows(x).sort().values,
    "top k": lambda x: _rows(x).topk(8).values,
    "scattered sum": lambda x: _rows(x).index_add(0, _picks(x), _rows(x)),
    "Fourier transform": lambda x: torch.fft.rfft2(x.float()).abs(),
}


def _types(device: torch.device) -> list[torch.dtype]:
    if device.type != "cuda":
        # Most CPUs only emulate 16 bits.
        return [torch.float32]
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return [torch.float32, torch.float16, *([torch.bfloat16] if has_bfloat16 else [])]


def _try_op(op: _Op, device: torch.device) -> Verdict:
    shape = (8, _CHANNELS, 128, 128) if device.type == "cuda" else (2, _CHANNELS, 24, 24)
    recomputed = []
    for dtype in _types(device):
        type_name = str(dtype).removeprefix("torch.")
        x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        runtime = Runtime("100%", host_budget=0, verify="all")
        with runtime.step():
            result = op(x)
            probe = torch.ones_like(result, requires_grad=True)
            loss, first_bits = (probe * result).sum(), digest(result.clone())
            del result
            _native.evict_all()
            # This gradient is the result, as backward is given it.
            (again,) = torch.autograd.grad(loss, probe)
        if digest(again) != first_bits:
            return Verdict("fail", f"other bits in {type_name}")
        if runtime.stats().recomputed_ops > 0:
            recomputed.append(type_name)
    if not recomputed:
        return Verdict("skip", "Ebbtide does not recompute it on this device")
    return Verdict("pass", f"the same bits in {', '.join(recomputed)}")


def checks(device: torch.device) -> Iterator[tuple[str, Check]]:
    for name, op in _OPS.items():
        yield f"recompute: {name}", functools.partial(_try_op, op, device)
