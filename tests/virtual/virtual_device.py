"""Makes the virtual accelerator this process's torch device "virtual". It cannot be undone."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import torch

# The device's library needs libebbtide.so, and must get the package's copy.
import ebbtide._native  # noqa: F401

DEVICE_COUNT = 2
_BUILD = Path(os.environ.get("EBBTIDE_BUILD_DIR", Path(__file__).parents[2] / "build" / "main"))
LIBRARY = _BUILD / "tests" / "virtual" / "libvirtual_device.so"

_library = None
_State = ctypes.c_uint64 * 2
_RefusalObserver = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_int64)
# The library holds only a pointer to it.
_refusal_observer = None


def install():
    global _library
    if _library is not None:
        return
    os.environ["NVTX_INJECTION64_PATH"] = str(LIBRARY)
    _library = ctypes.CDLL(LIBRARY)
    _library.virtual_set.argtypes = [ctypes.c_char_p, ctypes.c_double, ctypes.c_char_p]
    _library.virtual_set.restype = ctypes.c_bool
    _library.virtual_count.restype = ctypes.c_double
    _library.virtual_take_faults.restype = ctypes.c_char_p
    _library.virtual_take_timeline.restype = ctypes.c_char_p
    _library.virtual_install()
    torch.utils.rename_privateuse1_backend("virtual")
    torch._register_device_module("virtual", sys.modules[__name__])
    torch._C._virtual_attach_out_of_memory_observer = _attach_out_of_memory_observer


def configure(**behaviour):
    """Sets fields of Behaviour in machine.h, `is_capturing`, or the seconds of an "aten::" op."""
    for name, value in behaviour.items():
        number, text = (0, value) if isinstance(value, str) else (value, "")
        if not _library.virtual_set(name.encode(), number, text.encode()):
            raise KeyError(name)


def reset():
    """Back to the default behaviour, with an empty cache and all counts at zero."""
    torch.accelerator.empty_cache()
    _library.virtual_reset()


def shrink(capacity_bytes, **behaviour):
    """A card of this size, with an empty cache and no peak."""
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    configure(capacity_bytes=capacity_bytes, **behaviour)


def count(name):
    return _library.virtual_count(name.encode())


def seconds():
    """Waits for the device, and returns the time on its clock."""
    torch.accelerator.synchronize()
    return count("seconds")


def take_faults():
    return _library.virtual_take_faults().decode().splitlines()


def take_timeline():
    """(start seconds, end seconds, label) of the work so far; an async copy's label is "link"."""
    lines = _library.virtual_take_timeline().decode().splitlines()
    fields = (line.split(maxsplit=2) for line in lines)
    return [(float(start), float(end), label) for start, end, label in fields]


# The rest is what torch asks of a device's module.

_initialized = True
current_device = torch.accelerator.current_device_index


def device(which):
    return torch.accelerator.device_index(None if which is None else _index(which))


def _lazy_init():
    """Without it, torch 2.11 takes the device for unused and never waits for it."""


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return DEVICE_COUNT


def _attach_out_of_memory_observer(observer):
    """Like CUDA's: what the observer raises takes the place of the allocator's own error."""
    global _refusal_observer

    def raises(wanted_bytes, limit_bytes):
        try:
            observer(0, wanted_bytes, limit_bytes, 0)
        except RuntimeError:
            return True
        return False

    _refusal_observer = _RefusalObserver(raises)
    _library.virtual_observe_refusals(_refusal_observer)


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def manual_seed_all(seed):
    for index in range(DEVICE_COUNT):
        _library.virtual_set_generator(index, _State(seed, 0))


def get_rng_state(device="virtual"):
    state = _State()
    _library.virtual_get_generator(_index(device), state)
    return torch.tensor(list(bytes(state)), dtype=torch.uint8, device="cpu")


def set_rng_state(state, device="virtual"):
    _library.virtual_set_generator(_index(device), _State.from_buffer_copy(bytes(state.tolist())))
