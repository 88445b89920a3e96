"""Keeps code that was written for a real device on the meta device."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ebbtide._errors import TraceError
from ebbtide._offline.twins import Twins

_META = torch.device("meta")
_READERS = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
    "item",
    "tolist",
    "equal",
}
_SIGNS_OF_DATA = ("meta", "data-dependent", "data dependent", "output_size", "fake tensor")


def _on_meta(device: object, *, even_from_cpu: bool) -> object:
    if not isinstance(device, str | torch.device):
        return device
    return device if str(device) == "cpu" and not even_from_cpu else _META


def _explain(name: str, module: str) -> TraceError:
    where = f" in {module}" if module else ""
    return TraceError(
        f"ebbtide.trace: `{name}`{where} needs the contents of a tensor, or has no kernel for "
        "shapes alone. Save the graph of a real step instead, on any device and at a batch that "
        "fits: wrap the model, train two steps, and call ebbtide.graph(model).save(path)."
    )


class MetaMode(TorchFunctionMode):
    """A real tensor that meets a meta tensor, or needs gradients, gives way to its twin.

    What is made on the CPU and stays there is real, as it would be beside a card.
    """

    def __init__(self, twins: Twins) -> None:
        super().__init__()
        self._twins = twins
        # The one that is running, for messages.
        self.module = ""

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        if name in ("__get__", "size", "dim"):
            return func(*args, **kwargs)
        func, args, kwargs = self._redirect(name, func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except TraceError:
            raise
        except (RuntimeError, TypeError) as error:
            if name in _READERS and (recipe := self._twins.known.recipe_for(func, (args, kwargs))):
                return recipe.make()
            if isinstance(error, NotImplementedError) or any(
                sign in str(error).lower() for sign in _SIGNS_OF_DATA
            ):
                raise _explain(name, self.module) from error
            raise
        self._twins.known.note(func, (args, kwargs), result)
        return result

    def _redirect(
        self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_traced = any(tensor.is_meta or tensor.requires_grad for tensor in tensors)
        if name == "cuda" or (name == "cpu" and is_traced):
            name, func, args, kwargs = "to", Tensor.to, (args[0], _META), {}
        if name == "to":
            args = [_on_meta(argument, even_from_cpu=is_traced) for argument in args]
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_meta(kwargs["device"], even_from_cpu=is_traced)}
        if is_traced and not all(tensor.is_meta for tensor in tensors):
            args, kwargs = tree_map_only(Tensor, self._twin_if_real, (args, kwargs))
        return func, args, kwargs

    def _twin_if_real(self, tensor: Tensor) -> Tensor:
        is_number = tensor.is_cpu and tensor.dim() == 0 and not tensor.requires_grad
        return tensor if tensor.is_meta or is_number else self._twins.of(tensor)


@contextlib.contextmanager
def autocast_for_any_device() -> Iterator[None]:
    """On this thread, every `torch.autocast` switches the CPU's state, which the tracer reads."""
    real, thread = torch.autocast.__init__, threading.get_ident()

    def redirected(
        self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if threading.get_ident() == thread and device_type != "cpu":
            device_type, dtype = "cpu", dtype or torch.float16
        real(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = redirected  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.autocast.__init__ = real  # type: ignore[method-assign]
