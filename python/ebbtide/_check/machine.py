"""What a bug report needs to know of the machine. Nothing here names a person, host or path."""

import os
import platform
from importlib import metadata

import torch

from ebbtide._offline.measure_device import device_name

_ALLOCATOR_SETTINGS = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
)


def describe(device: torch.device) -> dict[str, object]:
    facts: dict[str, object] = {
        "ebbtide": metadata.version("ebbtide"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "is_wsl": "microsoft" in platform.release().lower(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "device": device_name(device),
        "allocator": {name: os.environ[name] for name in _ALLOCATOR_SETTINGS if name in os.environ},
    }
    if device.type != "cpu":
        facts["free_bytes"], facts["total_bytes"] = torch.accelerator.get_memory_info(device)
    if device.type == "cuda":
        facts["cuda"] = torch.version.cuda
        facts["cudnn"] = torch.backends.cudnn.version()
        facts["compute_capability"] = torch.cuda.get_device_capability(device)
    return facts
