"""Finds the model that the user names as `module:function`."""

import dataclasses
import importlib
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ebbtide._offline.max_batch import MakeInputs

HELP = """\
TARGET is package.module:function or path/to/file.py:function. The function takes no arguments and
returns (model, make_inputs), where make_inputs(batch_size) returns a tuple of inputs or a dict of
keyword inputs. It may instead return a dict with those two, and with any of loss_fn, optimizer and
autocast. The model may be on the meta device:

    def build():
        with torch.device("meta"):
            return Net(), lambda batch_size: (torch.empty(batch_size, 3, 224, 224),)
"""


class TargetError(Exception):
    """The target cannot be found or used."""


@dataclasses.dataclass
class Target:
    model: nn.Module
    make_inputs: MakeInputs
    loss_fn: Any = None
    optimizer: Any = "adam"
    autocast: Any = None


def _call(name: str) -> object:
    where, _, function = name.rpartition(":")
    if not where or not function:
        raise TargetError(f"{name!r} is not of the form module:function or file.py:function")
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
        if callable(names.get(function)):
            return names[function]()
    except (Exception, SystemExit) as error:
        raise TargetError(f"{name}: {type(error).__name__}: {error}") from error
    raise TargetError(f"{where} has no function {function!r}")


def load_target(name: str) -> Target:
    made = _call(name)
    try:
        if isinstance(made, Mapping | tuple):
            target = Target(**made) if isinstance(made, Mapping) else Target(*made)
            if isinstance(target.model, nn.Module) and callable(target.make_inputs):
                return target
    except TypeError:
        pass
    raise TargetError(
        f"{name} must return (model, make_inputs), or a dict with those keys and any of loss_fn, "
        f"optimizer and autocast; it returned {type(made).__name__}"
    )
