"""What one check found."""

import re
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

_LONGEST_MESSAGE_CHARACTERS = 400
# A path may hold the name of its user.
_PATH = re.compile(r"""(?<![\w/])(?:~|[A-Za-z]:)?[/\\][^"'\n:]*[/\\][^"'\s:]*""")


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["pass", "fail", "skip"]
    detail: str
    figures: dict[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


Check = Callable[[], Verdict]


def _shareable(message: object) -> str:
    line = _PATH.sub("<path>", str(message).partition("\n")[0]).removeprefix("ebbtide: ")
    return textwrap.shorten(line, _LONGEST_MESSAGE_CHARACTERS)


def judge(check: Check) -> Verdict:
    """An exception is a failure. Ebbtide's warnings go into the verdict, and others are dropped."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            verdict = check()
        except Exception as error:
            verdict = Verdict("fail", f"{type(error).__name__}: {_shareable(error)}")
    texts = (str(each.message).partition(" (Triggered internally")[0] for each in caught)
    ours = dict.fromkeys(_shareable(text) for text in texts if text.startswith("ebbtide"))
    return replace(verdict, warnings=tuple(ours))
