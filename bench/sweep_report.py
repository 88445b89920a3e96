"""The sweep's results, as tables and a plot."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

EACH_BLOCK = "checkpoint: each block"
RECOMPUTE = "Ebbtide, recomputation"
OFFLOAD = "Ebbtide, with offload"
STYLES = {
    RECOMPUTE: ("#0b5cad", "o-"),
    OFFLOAD: ("#1a9e77", "o-"),
    "plain": ("#000000", "*"),
    "checkpoint": ("#d95f02", "s"),
    "selective checkpoint": ("#b8860b", "D"),
    "save_on_cpu": ("#777777", "v"),
    "torch.compile": ("#7b3294", "^"),
}


@dataclass
class Point:
    """Shares are of the plain peak; extras and the ratio are of the plain step's time."""

    name: str
    threads: int
    peak_share: float
    time_ratio: float = 0
    is_offload_round: bool = False
    link_bytes_per_second: float | None = None
    # Only Ebbtide's points have the rest.
    budget_share: float = 0
    predicted_peak_share: float = 0
    predicted_extra: float = 0
    least_extra: float = 0
    stall_seconds: float = 0
    offloaded_bytes: int = 0

    @property
    def method(self) -> str:
        return self.name.split(": ")[0]


Results = dict[str, list[Point]]


def at_peak_of(peer: Point, points: list[Point]) -> Point | None:
    """Ebbtide's point of the same round whose budget is the peer's peak, if it fitted."""
    matches = (
        point
        for point in points
        if point.is_offload_round == peer.is_offload_round
        and abs(point.budget_share - peer.peak_share) < 1e-9
    )
    return next(matches, None)


def print_tables(results: Results) -> None:
    print("\n| model | peer | threads | peak | extra time | Ebbtide at that peak | lower bound |")
    print("| --- " * 7 + "|")
    for model, points in results.items():
        for peer in (point for point in points if not point.budget_share):
            ours = at_peak_of(peer, points)
            cells = f"{ours.time_ratio - 1:+.1%} | {ours.least_extra:.1%}" if ours else "- | -"
            print(
                f"| {model} | {peer.name} | {peer.threads} | {peer.peak_share:.2f} "
                f"| {peer.time_ratio - 1:+.1%} | {cells} |"
            )
    print(
        "\n| model | means | budget | peak, predicted / measured | time, the same | copies hidden |"
    )
    print("| --- " * 6 + "|")
    for model, points in results.items():
        for ours in sorted(points, key=lambda point: (point.method, point.budget_share)):
            if not ours.budget_share:
                continue
            hidden = "-"
            if ours.offloaded_bytes and ours.link_bytes_per_second:
                copy_seconds = 2 * ours.offloaded_bytes / ours.link_bytes_per_second
                hidden = f"{1 - ours.stall_seconds / copy_seconds:.1%}"
            print(
                f"| {model} | {ours.method} | {ours.budget_share:.2f} "
                f"| {ours.predicted_peak_share / ours.peak_share:.3f} "
                f"| {(1 + ours.predicted_extra) / ours.time_ratio:.3f} | {hidden} |"
            )


def plot(results: Results, where: str, path: Path) -> None:
    figure = Figure(figsize=(max(7, 2.6 * len(results)), 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    lines = {}
    for panel, (model, points) in zip(panels, results.items(), strict=True):
        for method, (colour, style) in STYLES.items():
            shown = sorted(
                (point.peak_share, point.time_ratio)
                for point in points
                if point.method == method and point.is_offload_round == (method == OFFLOAD)
            )
            if shown:
                (lines[method],) = panel.plot(*zip(*shown, strict=True), style, color=colour, ms=5)
        panel.axhline(1, color="#cccccc", zorder=0)
        panel.set(title=model, xlabel="peak memory / plain", xlim=(0.1, 1.1))
    panels[0].set_ylabel("step time / plain")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Measured on {where}; lower and further left is better", fontsize=10)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
