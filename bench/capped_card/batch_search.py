from collections.abc import Callable
from dataclasses import dataclass

# The search ends once the two bounds are this close.
RESOLUTION = 0.02


@dataclass
class Bracket:
    """0 if nothing is known to fit; None if nothing is known to fail."""

    fitting: int = 0
    failing: int | None = None


def search_batch(
    fits: Callable[[int], bool], first: int, may_try: Callable[[int], bool]
) -> Bracket:
    """Doubles, then bisects. Once some batch fits, it stops where `may_try` refuses the next."""
    bracket, batch = Bracket(), first
    while not bracket.fitting or may_try(batch):
        if fits(batch):
            bracket.fitting = batch
        else:
            bracket.failing = batch
        if bracket.failing is None:
            batch *= 2
        elif bracket.failing - bracket.fitting <= max(1, RESOLUTION * bracket.fitting):
            break
        else:
            batch = (bracket.fitting + bracket.failing) // 2
    return bracket
