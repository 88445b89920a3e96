"""A new torch may bring ops that torch_ext/ops/replay_table.cpp has not classed."""

import re
from pathlib import Path

import torch
import torchgen

from ebbtide._native import is_in_replay_table

DERIVATIVES = Path(torchgen.__file__).parent / "packaged" / "autograd" / "derivatives.yaml"


def differentiable_ops():
    """Those that have a formula of their own. All others are made of these."""
    for name, overload in re.findall(r"^- name: (\w+)\.?(\w*)\(", DERIVATIVES.read_text(), re.M):
        yield name, getattr(getattr(torch.ops.aten, name), overload or "default")


def makes_no_new_bytes(name, op):
    return op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"


def test_every_differentiable_op_has_a_class():
    names = {name for name, op in differentiable_ops() if not makes_no_new_bytes(name, op)}
    assert len(names) > 400
    assert {name for name in names if not is_in_replay_table(name)} == set()


def test_only_whole_names_match():
    assert is_in_replay_table("cumsum")
    assert is_in_replay_table("cumsum_")
    assert not any(map(is_in_replay_table, ["", "_", "cum", "umsum", "cumsum2", "new_cumsum"]))
