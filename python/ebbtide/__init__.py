"""Train an unchanged PyTorch model inside a memory budget, with the same results.

model = ebbtide.wrap(model, budget="7GiB")
"""

from ebbtide._compatibility import require_matching_torch

# Before the extension loads: against another torch it would fail obscurely, or crash.
require_matching_torch()

from ebbtide._errors import BudgetError  # noqa: E402
from ebbtide._runtime import Runtime, Stats  # noqa: E402
from ebbtide._wrap import mark, stats, unwrap, wrap  # noqa: E402

del require_matching_torch

__all__ = ["BudgetError", "Runtime", "Stats", "mark", "stats", "unwrap", "wrap"]
