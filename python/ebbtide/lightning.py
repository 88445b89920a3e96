"""For Lightning: `Trainer(callbacks=[ebbtide.lightning.MemoryBudget("7GiB")])`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ebbtide import _native
from ebbtide._forward import runtimes_in
from ebbtide._options import Amount, PathText, Verify
from ebbtide._runtime import Runtime

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # Lightning comes under two names, and a trainer takes only callbacks of its own.
    _bases = tuple(
        importlib.import_module(name).Callback
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    )
    if not _bases:
        raise ImportError("ebbtide.lightning needs Lightning: pip install lightning")
    Callback = type("Callback", _bases, {})

__all__ = ["MemoryBudget"]

_LOGGED = ["peak_bytes", "recomputed_ops", "recomputed_bytes", "offloaded_bytes", "stall_seconds"]


class MemoryBudget(Callback):
    """Runs each training batch as one step under the budget, and logs its figures.

    The options are those of `Runtime`. With none, it takes those of the module that is wrapped
    already, if there is one.
    """

    def __init__(
        self,
        budget: Amount = None,
        *,
        host_budget: Amount = None,
        link_bandwidth: Amount = None,
        recompute: bool = True,
        plan: PathText | None = None,
        verify: Verify = "all",
        split_ops: bool = True,
        offload_state: bool = True,
    ) -> None:
        self.runtime = Runtime(
            budget,
            host_budget=host_budget,
            link_bandwidth=link_bandwidth,
            recompute=recompute,
            plan=plan,
            verify=verify,
            split_ops=split_ops,
            offload_state=offload_state,
        )
        given = (budget, host_budget, link_bandwidth, plan)
        self._has_options = (
            not (recompute and split_ops and offload_state)
            or verify != "all"
            or any(option is not None for option in given)
        )
        self._scope: _native.Scope | None = None

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        wrapped = [] if self._has_options else runtimes_in(pl_module)
        if len(wrapped) > 1:
            raise ValueError(
                f"ebbtide: {len(wrapped)} modules are wrapped, but a training batch has one "
                "budget. Give it to MemoryBudget."
            )
        if wrapped:
            self.runtime = wrapped[0]

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        self._close(has_failed=False)
        self._scope = self.runtime._open(pl_module, batch, is_explicit=True)

    def on_train_batch_end(
        self,
        trainer: "Trainer",
        pl_module: "LightningModule",
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._close(has_failed=False)
        stats = self.runtime.stats()
        pl_module.log_dict({f"ebbtide/{name}": float(getattr(stats, name)) for name in _LOGGED})

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # A module that skips the rest of an epoch does so after the batch has started.
        self._close(has_failed=False)

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self._close(has_failed=True)

    def _close(self, *, has_failed: bool) -> None:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.close(has_failed)
