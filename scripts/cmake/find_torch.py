"""Prints the folder of this environment's torch, or nothing, without importing it."""

import importlib.util
import site
from pathlib import Path


def find_torch() -> Path | None:
    # pip's isolated builds hide the target environment from imports. Its torch comes first all the
    # same, because the extension works only with the torch that it was built against.
    for folder in [site.getusersitepackages(), *site.getsitepackages()]:
        if folder == site.getusersitepackages() and not site.ENABLE_USER_SITE:
            continue
        if (Path(folder) / "torch" / "lib").is_dir():
            return Path(folder) / "torch"
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


if __name__ == "__main__":
    print(find_torch() or "")
