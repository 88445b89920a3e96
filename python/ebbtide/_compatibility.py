import re
from importlib import resources

import torch


def require_matching_torch() -> None:
    """Raises ImportError unless this torch is the release that the extension was built against."""
    built_for = resources.files("ebbtide").joinpath("torch_version.txt").read_text().strip()
    if re.findall(r"\d+", torch.__version__)[:3] != built_for.split("."):
        raise ImportError(
            f"ebbtide was built for torch {built_for}, but torch {torch.__version__} is installed. "
            "Build it again: pip install --force-reinstall --no-deps --no-cache-dir <its source>"
        )
