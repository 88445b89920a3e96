"""`ebbtide devices`."""

import argparse
import os
from collections.abc import Callable

import torch

from ebbtide import _native
from ebbtide._offline.measure_device import measure_profile
from ebbtide._options import checked_path


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "devices",
        help="list the built-in device profiles, or measure this machine",
        description="List the built-in device profiles, or measure this machine.",
    )
    one = parser.add_mutually_exclusive_group().add_argument
    one("name", nargs="?", metavar="NAME", help="print this one's profile, to start your own from")
    one("--measure", action="store_true", help="print a profile of this GPU, or else of the CPU")
    parser.add_argument("--json", action="store_true", help="print all profiles as a JSON list")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the measured profile there")
    parser.set_defaults(run=_run)


def _run(given: argparse.Namespace) -> int:
    if not given.measure:
        if given.output:
            raise ValueError("--output goes with --measure")
        flags = [b"--json"] if given.json else []
        names = [b"--", os.fsencode(given.name)] if given.name else []
        return _native.run_command([b"devices", *flags, *names])
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    text = measure_profile(device)
    if given.output:
        _native.write_text_file(checked_path("--output", given.output), text)
    print(text, end="")
    return 0
