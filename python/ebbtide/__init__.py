"""Train an unchanged PyTorch model inside a memory budget, with the same results.

model = ebbtide.wrap(model, budget="7GiB")
"""

from ebbtide._compatibility import require_matching_torch

# Before the extension loads: against another torch it would fail obscurely, or crash.
require_matching_torch()

from ebbtide._errors import BudgetError, TraceError  # noqa: E402
from ebbtide._graph import Graph, Report  # noqa: E402
from ebbtide._offline.fit import Fit  # noqa: E402
from ebbtide._offline.max_batch import max_batch, max_length  # noqa: E402
from ebbtide._offline.trace import trace  # noqa: E402
from ebbtide._runtime import Runtime  # noqa: E402
from ebbtide._stats import Stats  # noqa: E402
from ebbtide._torch_patches import watch_exports  # noqa: E402
from ebbtide._wrap import graph, mark, stats, unwrap, wrap  # noqa: E402

# A view may be made of a model that is not wrapped yet.
watch_exports()

del require_matching_torch, watch_exports

__all__ = [
    "BudgetError",
    "Fit",
    "Graph",
    "Report",
    "Runtime",
    "Stats",
    "TraceError",
    "graph",
    "mark",
    "max_batch",
    "max_length",
    "stats",
    "trace",
    "unwrap",
    "wrap",
]
