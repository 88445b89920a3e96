import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ebbtide import _native
from ebbtide._runtime import Runtime
from ebbtide._tensors import tensors_in

_forwards: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Forward]]" = (
    weakref.WeakKeyDictionary()
)


class Forward:
    """Stands in for one module's `forward`, as an attribute of that instance.

    Unlike hooks, it also sees direct calls of `forward`, and always gets to clean up. It refers to
    the module weakly, so that `del model` frees the weights at once.
    """

    def __init__(
        self,
        module: nn.Module,
        replaced: Callable[..., Any] | None,
        runtime: Runtime | None = None,
        mark: str | None = None,
    ) -> None:
        self._module = weakref.ref(module)
        self._replaced = replaced
        self.runtime = runtime
        self.mark = mark
        self.__name__ = "forward"
        _forwards[module] = weakref.ref(self)

    @staticmethod
    def find(module: nn.Module) -> "Forward | None":
        """Also finds it under whatever other libraries have put over it since."""
        found = _forwards.get(module)
        return found() if found else None

    @staticmethod
    def install(module: nn.Module) -> "Forward":
        forward = Forward.find(module)
        if forward is None:
            forward = vars(module)["forward"] = Forward(module, vars(module).get("forward"))
        return forward

    def remove_if_idle(self) -> None:
        attributes = vars(self.module)
        if self.runtime or self.mark or attributes.get("forward") is not self:
            return
        del _forwards[self.module], attributes["forward"]
        if self._replaced is not None:
            attributes["forward"] = self._replaced

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("ebbtide: keep a reference to the module, not only to its forward")
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this, and training frameworks read the signature."""
        if self._replaced is not None:
            return self._replaced
        module = self.module
        bound: Callable[..., Any] = type(module).forward.__get__(module)
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.runtime is None or not torch.is_grad_enabled():
            return self._call_marked(args, kwargs)
        weights = [*self.module.parameters(), *self.module.buffers()]
        with self.runtime._scope(weights, list(tensors_in((args, kwargs))), is_explicit=False):
            return self._call_marked(args, kwargs)

    def _call_marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.mark is None:
            return self.__wrapped__(*args, **kwargs)
        scope = _native.MarkScope(getattr(_native.Mark, self.mark))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            scope.close()

    def __reduce__(self) -> tuple[type["Forward"], tuple[Any, ...]]:
        return Forward, (self.module, self._replaced, self.runtime, self.mark)
