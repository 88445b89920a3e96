"""The code samples of the README and the manual. As a program, prints the README's first."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page, *languages):
    """Pairs of a language and its code, in order."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


if __name__ == "__main__":
    print(samples(PAGES[0], "python")[0][1])
