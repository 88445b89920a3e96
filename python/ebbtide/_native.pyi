from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

class Stats:
    peak_bytes: int
    predicted_peak_bytes: int
    predicted_extra_seconds: float
    least_extra_seconds: float
    kept_bytes: int
    recomputed_ops: int
    recomputed_bytes: int
    offloaded_bytes: int
    stall_seconds: float
    plans_made: int

class OptimizerState:
    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], /) -> None: ...
    def is_stale(self) -> bool: ...

class RuntimeCore:
    def __init__(
        self,
        budget: float | str | None,
        host_budget: float | str | None,
        link_bandwidth: float | str | None,
        recompute: bool,
        /,
    ) -> None: ...
    def stats(self) -> Stats: ...
    def close(self) -> None: ...
    def begin_update(self, parameters: Sequence[Tensor], /) -> bool: ...
    def end_update(self, state: OptimizerState, /) -> None: ...

class Scope:
    def __init__(
        self,
        core: RuntimeCore,
        weights: Sequence[Tensor],
        inputs: Sequence[Tensor],
        optimizer_states: Sequence[OptimizerState],
        is_explicit: bool,
        /,
    ) -> None: ...
    def close(self, has_failed: bool, /) -> None: ...

class Mark:
    none: ClassVar[Mark]
    never_recompute: ClassVar[Mark]
    offload: ClassVar[Mark]
    keep: ClassVar[Mark]

class MarkScope:
    def __init__(self, mark: Mark, /) -> None: ...
    def close(self) -> None: ...

def mark(op_name: str, mark: Mark, /) -> None: ...
