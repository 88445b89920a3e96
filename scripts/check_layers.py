"""Checks that each folder includes only what docs/architecture.md allows it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ["planner", "runtime", "cuda", "torch_ext", "python"]
# The headers of each library, and the only folders that may include them.
LIBRARIES = {
    r"(torch/(python|extension|csrc/.*(python|pybind|Exceptions))|pybind11/|Python\.h)": {"python"},
    r"(torch|ATen|c10)/(cuda/|csrc/cuda/)": set(),
    r"(torch|ATen|c10)/": {"torch_ext", "python"},
    r"(cuda[\w.]*$|nvtx3/)": {"cuda"},
}
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)')


def may_include(root: Path, layer: str, header: str) -> bool:
    if ".." in Path(header).parts:
        return False
    for owner in LAYERS:
        if header.startswith(f"{owner}/") or (root / owner / "include" / header).exists():
            return LAYERS.index(owner) <= LAYERS.index(layer)
    for pattern, users in LIBRARIES.items():
        if re.match(pattern, header):
            return layer in users
    return not (root / header).is_file()


def faults(root: Path) -> Iterator[str]:
    for layer in LAYERS:
        for path in sorted(p for p in (root / layer).rglob("*") if p.suffix in (".h", ".cpp")):
            for number, line in enumerate(path.read_text().splitlines(), 1):
                found = INCLUDE.match(line)
                if found and not may_include(root, layer, found[1]):
                    yield f"{path.relative_to(root)}:{number}: {layer}/ may not include {found[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[1])) or None)
