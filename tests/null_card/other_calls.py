"""Writes C++ for the calls of NVIDIA's libraries that the null card need not look into.

usage: other_calls.py TORCH_FOLDER OUTPUT. The definitions are weak, so a stand-in replaces its own.
"""

import re
import subprocess
import sys
from pathlib import Path

NAME = r"(?:cuda|cublas|cudnn|cu|nvml)[A-Z]\w*|__cuda(?:Register|Unregister)\w+"
# The real libraries answer these with no card.
LEFT_ALONE = re.compile(
    r"cuFile.*|(cuda|cudnn)Get(Last)?Error(String|Name)|cudnnGetProperty"
    r"|(cudaRuntime|cublasLt|cudnn)Get(Cudart)?Version"
)
# Each launches a kernel on the stream of its first argument, a handle.
CUDNN_KERNELS = re.compile(r"cudnn(BatchNormalization|RNN)(Forward|Backward).*")

OPENING = """#include "tests/null_card/kernels.h"

using ebbtide::null_card::launch;
"""
SUCCEEDS = 'extern "C" [[gnu::weak]] int {0}() {{ return 0; }}  // NOLINT: NVIDIA named it.\n'
LAUNCHES = 'extern "C" int {0}(cudaStream_t* handle) {{ return launch(*handle), 0; }}\n'


def names_in(torch):
    libraries = [torch / f"lib/lib{name}.so" for name in ("torch_cuda", "torch_python", "c10_cuda")]
    linked = ["nm", "-D", "--undefined-only", *libraries, torch / "lib/libcaffe2_nvrtc.so"]
    text = subprocess.check_output(linked, text=True)
    # These look the driver's calls up by name.
    triton = torch.parent.glob("triton/backends/nvidia/driver.*")
    for path in (libraries[-1], torch / "cuda/__init__.py", *triton):
        text += " ".join(re.findall(r"\b(?:cu|nvml)[A-Z]\w+", path.read_text("latin-1"))) + " "
    return sorted(set(re.findall(rf"\b(?:{NAME})", text)))


if __name__ == "__main__":
    definitions = (
        (LAUNCHES if CUDNN_KERNELS.fullmatch(name) else SUCCEEDS).format(name)
        for name in names_in(Path(sys.argv[1]))
        if not LEFT_ALONE.fullmatch(name)
    )
    Path(sys.argv[2]).write_text(OPENING + "".join(definitions))
