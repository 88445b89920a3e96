"""The rules that copies to and from the host must keep."""

import functools
from collections.abc import Iterator

import torch

from ebbtide import _native
from ebbtide._check.verdict import Check, Verdict


def _try_transfers(device: torch.device) -> Verdict:
    trial = _native.try_transfers(device)
    if not trial.rules:
        return Verdict("fail", "this build cannot offload from the device")
    if broken := [name for name, holds in trial.rules if not holds]:
        return Verdict("fail", f"wrong bytes: {'; '.join(broken)}")
    rules = "; ".join(name for name, _ in trial.rules)
    rate = _native.format_bytes(int(trial.bytes_per_second))
    return Verdict("pass", f"{rules}; {rate}/s", {"link_bytes_per_second": trial.bytes_per_second})


def checks(device: torch.device) -> Iterator[tuple[str, Check]]:
    yield "copies to the host and back", functools.partial(_try_transfers, device)
