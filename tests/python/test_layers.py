import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECK = runpy.run_path(str(ROOT / "scripts/check_layers.py"))


@pytest.mark.parametrize(
    ("layer", "header"),
    [
        ("planner", "runtime/engine.h"),
        ("planner", "ebbtide/stats.h"),
        ("planner", "../runtime/engine.h"),
        ("planner", "bench/graphs.h"),
        ("runtime", "c10/core/Storage.h"),
        ("runtime", "cuda_runtime.h"),
        ("cuda", "ATen/core/Tensor.h"),
        ("torch_ext", "c10/cuda/CUDAStream.h"),
        ("torch_ext", "pybind11/pybind11.h"),
        ("torch_ext", "torch/csrc/autograd/python_variable.h"),
    ],
)
def test_a_wrong_include_is_refused(layer, header):
    assert not CHECK["may_include"](ROOT, layer, header)


def test_a_fault_is_given_with_its_place(tmp_path):
    (tmp_path / "planner").mkdir()
    (tmp_path / "planner/a.cpp").write_text("#include <vector>\n#  include <torch/torch.h>\n")
    assert list(CHECK["faults"](tmp_path)) == [
        "planner/a.cpp:2: planner/ may not include torch/torch.h"
    ]
