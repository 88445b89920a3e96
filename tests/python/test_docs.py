"""Runs the manual's Python samples and `ebbtide` commands. test_install.py has those in C++."""

import json
import logging
import re
import shlex
import signal
import sys
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn

import ebbtide
from doc_samples import PAGES, ROOT, samples
from ebbtide._command import main
from ebbtide._torch_internals import is_fsdp_in_use
from harness import WIDTH, batch, tower
from stand_ins import HUB_MODEL, save_small_llama

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:(?!ebbtide)")]

# Their Python samples are fragments, or files for a command.
WITHOUT_A_PROGRAM = {"reports.md"}


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = tower(depth=1)

    def training_step(self, batch):
        return self.net(batch[0]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def readers_program():
    """What the samples take the reader to have."""
    model, x, y = tower(), batch(), batch()
    model.add_module("router", nn.Identity())
    vars(model)["blocks"] = list(model)
    return {
        "torch": torch,
        "ebbtide": ebbtide,
        "model": model,
        "x": x,
        "y": y,
        "loader": torch.utils.data.DataLoader([(x[0], y[0])] * 2),
        "criterion": nn.MSELoss(),
        "optimizer": torch.optim.Adam(model.parameters()),
        "make_inputs": lambda size: (torch.empty(size, 512, WIDTH),),
        "train_discriminator": lambda real: model(real[0]).sum().backward(),
        "train_generator": lambda: model(x).sum().backward(),
        "task": Task(),
    }


@pytest.fixture
def workspace(tmp_path, monkeypatch, one_rank):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    logging.getLogger("ebbtide").setLevel(logging.NOTSET)
    ebbtide.mark(torch.ops.aten.convolution, None)
    torch.compiler.reset()


def is_whole_program(code):
    return "import ebbtide" in code.splitlines()


def ebbtide_commands(code):
    lines = (line for line in code.splitlines() if line.startswith("ebbtide "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def run_command(arguments, capfd):
    target = arguments[-1] if ">" in arguments else None
    capfd.readouterr()
    assert main(arguments[:-2] if target else arguments) == 0, arguments
    if target:
        Path(target).write_text(capfd.readouterr().out)


def has_something_to_run(page):
    return samples(page, "python") or any(ebbtide_commands(code) for _, code in samples(page, "sh"))


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("page", [*filter(has_something_to_run, PAGES)], ids=lambda page: page.name)
def test_a_pages_samples_run(page, capfd, monkeypatch):
    if any("fully_shard" in code for _, code in samples(page, "python")):
        monkeypatch.setattr("ebbtide._runtime.is_fsdp_in_use", is_fsdp_in_use)
    if HUB_MODEL in page.read_text():
        save_small_llama(HUB_MODEL)
    for language, code in samples(page, "python", "sh"):
        if language == "sh":
            for arguments in ebbtide_commands(code):
                run_command(arguments, capfd)
        elif name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
        else:
            names = {} if is_whole_program(code) else readers_program()
            exec(compile(code, page.name, "exec"), names)


def test_each_page_of_python_starts_with_a_whole_program():
    firsts = {page.name: found[0][1] for page in PAGES if (found := samples(page, "python"))}
    fragments = {name for name, code in firsts.items() if not is_whole_program(code)}
    assert fragments == WITHOUT_A_PROGRAM


def test_the_documented_error_has_the_parts_of_a_real_one(capsys):
    page = ROOT / "docs/does-not-fit.md"
    exec(samples(page, "python")[0][1], {})
    printed, documented = capsys.readouterr().out, samples(page, "text")[0][1]
    for words in ("Run on shapes alone", "The floor is set by", "What holds", "What would help"):
        assert words in printed
        assert words in documented


@pytest.mark.parametrize(
    "page", ["README.md", "docs/autocast.md", "docs/verification.md", "docs/large-models.md"]
)
def test_a_first_example_needs_its_budget(page):
    names = {}
    exec(samples(ROOT / page, "python")[0][1], names)
    stats = ebbtide.stats(names["model"])
    assert stats.recomputed_ops + stats.offloaded_bytes + stats.host_state_bytes > 0


def test_the_documented_graph_and_profile_are_read(tmp_path):
    for _, code in samples(ROOT / "docs/formats.md", "json"):
        (tmp_path / json.loads(code)["format"]).write_text(code)
    graph = ebbtide.Graph.load(tmp_path / "ebbtide-graph")
    summary = graph.report(tmp_path / "ebbtide-profile").to_dict()
    assert (summary["fits_plainly"], summary["budget_bytes"]) == (True, 7 << 30)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    # A lambda in a C++ sample looks like a link.
    text = re.sub(r"^```cpp\n.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
