import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECK = runpy.run_path(str(ROOT / "scripts/check_layers.py"))


@pytest.mark.parametrize(
    ("folder", "header"),
    [
        ("planner", "runtime/engine.h"),
        ("planner", "ebbtide/stats.h"),
        ("planner", "../runtime/engine.h"),
        ("planner", "bench/graphs.h"),
        ("runtime", "c10/core/Storage.h"),
        ("runtime", "cuda_runtime.h"),
        ("cuda", "ATen/core/Tensor.h"),
        ("torch_ext/device", "c10/cuda/CUDAStream.h"),
        ("torch_ext/api", "pybind11/pybind11.h"),
        ("torch_ext/api", "torch/csrc/autograd/python_variable.h"),
        ("runtime/values", "runtime/record/recorder.h"),
        ("runtime/plans", "runtime/engine.h"),
        ("runtime/attic", "runtime/support/hash.h"),
        ("torch_ext", "torch_ext/support/torch_internals.h"),
        ("torch_ext/capture", "torch_ext/trace/tracer.h"),
        ("torch_ext/step", "runtime/plans/plan_cache.h"),
    ],
)
def test_a_wrong_include_is_refused(folder, header):
    assert not CHECK["may_include"](ROOT, f"{folder}/a.cpp", header)


def test_a_fault_is_given_with_its_place(tmp_path):
    (tmp_path / "planner").mkdir()
    (tmp_path / "planner/a.cpp").write_text("#include <vector>\n#  include <torch/torch.h>\n")
    assert list(CHECK["faults"](tmp_path)) == [
        "planner/a.cpp:2: planner/ may not include torch/torch.h"
    ]


def test_a_cycle_inside_a_room_is_found(tmp_path):
    room = tmp_path / "runtime/plans"
    room.mkdir(parents=True)
    (room / "a.cpp").write_text('#include "runtime/plans/a.h"\n#include "runtime/plans/b.h"\n')
    assert list(CHECK["faults"](tmp_path)) == []
    (room / "b.h").write_text('#include "runtime/plans/a.h"\n')
    (fault,) = CHECK["faults"](tmp_path)
    assert "runtime/plans/a" in fault
    assert "runtime/plans/b" in fault
