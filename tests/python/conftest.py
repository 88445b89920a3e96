import gc

import pytest

pytest.register_assert_rewrite("harness")

from harness import MODES  # noqa: E402


@pytest.fixture(params=list(MODES))
def mode(request):
    """Ebbtide's options with recomputation forced, and with offload forced."""
    return MODES[request.param]


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Each new runtime searches the heap for optimizers once, and these tests make thousands."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
