from collections.abc import Callable, Sequence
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
        plan: bytes,
        verify: str,
        /,
    ) -> None: ...
    def stats(self) -> Stats: ...
    def last_step(self, weights: Sequence[tuple[str, Tensor]], /) -> Step: ...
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
        is_sharded: bool,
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

class Request:
    is_for_cpu: bool
    def __init__(
        self,
        device: bytes | None,
        budget: float | str | None,
        host_budget: float | str | None,
        link_bandwidth: float | str | None,
        recompute: bool | None,
        /,
    ) -> None: ...

class Step:
    op_count: int
    floor_bytes: int
    def __init__(self, path: bytes, /) -> None: ...
    def text(self) -> str: ...
    def set_limits(self, request: Request, /) -> None: ...

class Report:
    def __init__(self, step: Step, request: Request, /) -> None: ...
    def summary_text(self) -> str: ...
    def json_text(self) -> str: ...
    def html_text(self, progress: Callable[[str], None], /) -> str: ...
    def perfetto_text(self) -> str: ...
    def plan_text(self) -> str: ...

class Fit:
    plain: int
    planned: int
    floor: int
    budget_bytes: int
    host_budget_bytes: int
    is_extrapolated: bool

class Tracer:
    def __init__(
        self, is_for_cpu: bool, weights: Sequence[Tensor], inputs: Sequence[Tensor], /
    ) -> None: ...
    def set_module(self, name: str, /) -> None: ...
    def finish(self, weights: Sequence[tuple[str, Tensor]], /) -> Step: ...
    def close(self) -> None: ...

def add_update(step: Step, state_bytes: int, temporary_bytes: int, /) -> None: ...
def find_largest_batches(
    trace: Callable[[int], Step], request: Request, progress: Callable[[str], None], /
) -> Fit: ...
def write_text_file(path: bytes, text: str, /) -> None: ...
def checked_profile_text(text: str, /) -> str: ...
def format_bytes(size_bytes: int, /) -> str: ...
def printable(text: bytes, keeps_lines: bool, /) -> str: ...
def run_command(arguments: Sequence[bytes], /) -> int: ...
