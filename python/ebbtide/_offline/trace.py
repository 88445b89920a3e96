import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ebbtide import _native
from ebbtide._errors import TraceError
from ebbtide._graph import Graph, model_name
from ebbtide._offline.checkpointing import enable_checkpointing
from ebbtide._offline.meta_mode import MetaMode, autocast_for_any_device
from ebbtide._offline.quantised import refuse_eight_bit_layers
from ebbtide._offline.twins import Twins
from ebbtide._offline.update import OptimizerLike, measure_update
from ebbtide._options import Amount, PathText, make_request, require_module
from ebbtide._tensors import named_weights, tensors_in
from ebbtide._torch_internals import without_saved_tensor_hooks

LossFunction = Callable[[Any], Tensor]
Autocast = torch.dtype | str | bool | None


def _autocast_type(autocast: Autocast) -> torch.dtype | None:
    if autocast is None or autocast is False:
        return None
    for dtype in (torch.float16, torch.bfloat16):
        if autocast is True or str(autocast).removeprefix("torch.") == str(dtype)[len("torch.") :]:
            return dtype
    raise ValueError(f"ebbtide: autocast: expected float16 or bfloat16, not {autocast!r}")


def _own_loss(output: Any) -> Tensor:
    """The output's `loss` if it has one, and otherwise the sum of all that needs gradients."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    sums = [t.sum() if t.dim() else t for t in tensors_in(output) if t.requires_grad]
    return functools.reduce(torch.add, sums) if sums else torch.zeros(())


def _shape_text(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _require_trainable(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"ebbtide.trace: loss_fn must return one number as a tensor, not {found}")
    if not loss.requires_grad:
        raise ValueError("ebbtide.trace: the loss needs no gradient, so there is nothing to train")
    return loss


def _name_modules(model: nn.Module, tracer: _native.Tracer, mode: MetaMode) -> None:
    """The hooks go with the model's stand-in attributes."""
    running = [("(loss)", "the loss")]

    def enter(name: str, module: nn.Module, *_: object) -> None:
        running.append((name, f"{name} ({type(module).__name__})" if name else ""))
        announce()

    def leave(*_: object) -> None:
        running.pop()
        announce()

    def announce() -> None:
        name, mode.module = running[-1]
        tracer.set_module(name)

    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(functools.partial(enter, name), prepend=True)
            module.register_forward_hook(leave, always_call=True)


def _refuse_torchscript(model: nn.Module) -> None:
    """Its tensors live in C++, where no twin can take their place."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and named_weights(module):
            raise TraceError(
                f"ebbtide.trace: {name or 'the model'} is a TorchScript module. Trace the module "
                "that it was made from, or save the graph of a real step: "
                "ebbtide.graph(model).save(path)."
            )


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Gradients are on, nothing is compiled or hooked, and the default generator is put back."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        without_saved_tensor_hooks(),
    ):
        yield


class StepTracer:
    """Traces one model's training step, for any inputs. Use it `undisturbed`."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None,
        optimizer: OptimizerLike,
        autocast: Autocast,
        *,
        is_for_cpu: bool,
        is_before_ampere: bool = False,
    ) -> None:
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"ebbtide: loss_fn: expected a function of the output, not {loss_fn!r}")
        _refuse_torchscript(model)
        refuse_eight_bit_layers(model)
        self._model = model
        self._loss_fn = loss_fn or _own_loss
        self._autocast_type = _autocast_type(autocast)
        self._is_for_cpu = is_for_cpu
        self._is_before_ampere = is_before_ampere
        self._update = measure_update(model, optimizer, is_for_cpu=is_for_cpu)

    def trace(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _native.Step:
        step, splits = self._trace_once(args, kwargs, {})
        if splits:
            step.in_pieces, _ = self._trace_once(args, kwargs, splits)
        step.model = model_name(self._model)
        step.batch = next(map(_shape_text, tensors_in((args, kwargs))), "")
        return self._with_update(step)

    def trace_checkpointed(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _native.Step:
        """With the model's gradient checkpointing on. Raises ValueError if it can have none."""
        return self._with_update(self._trace_once(args, kwargs, {}, is_checkpointed=True)[0])

    def _with_update(self, step: _native.Step) -> _native.Step:
        if self._update is not None:
            _native.add_update(step, *self._update)
        return step

    def _trace_once(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        splits: dict[int, int],
        *,
        is_checkpointed: bool = False,
    ) -> tuple[_native.Step, dict[int, int]]:
        """Runs the ops in `splits` in pieces. Also returns those that are worth running so."""
        model, twins = self._model, Twins()
        args = tuple(map(twins.of_all, args))
        kwargs = {name: twins.of_all(value) for name, value in kwargs.items()}
        with twins.in_place_of(model), autocast_for_any_device():
            if is_checkpointed and not enable_checkpointing(model):
                raise ValueError("ebbtide.trace: the model has no blocks to checkpoint")
            weights = named_weights(model)
            inputs = list(tensors_in((args, kwargs)))
            tracer = _native.Tracer(
                self._is_for_cpu, [weight for _, weight in weights], inputs, splits
            )
            with contextlib.closing(tracer), MetaMode(twins) as mode:
                if self._is_before_ampere:
                    tracer.use_kernels_before_ampere()
                _name_modules(model, tracer, mode)
                dtype = self._autocast_type
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = _require_trainable(self._loss_fn(model(*args, **kwargs)))
                mode.module = "backward"
                loss.backward()
                return tracer.finish(weights), tracer.splits()


def tracer_for(
    request: _native.Request,
    model: nn.Module,
    loss_fn: LossFunction | None,
    optimizer: OptimizerLike,
    autocast: Autocast,
) -> StepTracer:
    """With the kernels of the request's device."""
    kernels = {"is_for_cpu": request.is_for_cpu, "is_before_ampere": request.is_before_ampere}
    return StepTracer(model, loss_fn, optimizer, autocast, **kernels)


def trace(
    model: nn.Module,
    /,
    *inputs: Any,
    loss_fn: LossFunction | None = None,
    optimizer: OptimizerLike = None,
    autocast: Autocast = None,
    device: PathText | None = None,
    budget: Amount = None,
    host_budget: Amount = None,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> Graph:
    """Records one training step as CUDA would run it, from shapes alone.

    It needs no GPU and no activation memory, and leaves the model as it was.

    Args:
        model: On the CPU or the meta device, in the mode that it will train in.
        inputs: Given to the model, as are further keywords.
        loss_fn: From the model's output to the loss. Default: the output's `loss`, or its sum.
        optimizer: A name such as "adam", an optimizer or a list of them, or a function from
            parameters to one. Its state and its update are counted.
        autocast: torch.float16 or torch.bfloat16.
        device: The default for `Graph.report`. The graph has its kernels; by default, those of
            a recent card.
        budget, host_budget: Saved with the graph, as defaults for its reports.
        kwargs: Keyword inputs whose names are taken by the options here.

    Raises:
        TraceError: The step depends on the contents of a tensor. The message names the op.
    """
    require_module("trace", model)
    request = make_request(device, budget, host_budget)
    with undisturbed():
        tracer = tracer_for(request, model, loss_fn, optimizer, autocast)
        step = tracer.trace(inputs, {**(kwargs or {}), **keyword_inputs})
    step.set_limits(request)
    return Graph(step, device)
