"""Whole runs at their real size, under torch's own CUDA allocator and its default workspaces."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import ebbtide
import harness
import null_card
from doc_samples import ROOT, samples
from full_size import LLAMA_1B, language_model
from measure import Trainer
from processes import run_function, run_python
from stand_ins import HUB_MODEL, save_full_size_llama
from test_virtual_memory import huge_temporaries
from workloads import WORKLOADS

pytestmark = [pytest.mark.devices("cuda"), pytest.mark.null_card, pytest.mark.slow]

GIB = 2**30
LARGE_HOST = {"NULL_CARD_HOST_MIB": 32768}


def logged(folder, key):
    """The steps at which the newest checkpoint's run has logged that figure."""
    newest = max(folder.glob("output/checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    history = json.loads((newest / "trainer_state.json").read_text())["log_history"]
    return [entry["step"] for entry in history if key in entry]


def test_the_guide_trains_evaluates_saves_and_resumes_on_8_gb(tmp_path):
    with torch.device("cpu"):
        save_full_size_llama(tmp_path / HUB_MODEL)
    script = samples(ROOT / "docs/language-model.md", "python")[0][1]
    script += "import null_card; print(null_card.counts()['bytes_in'])"

    def bytes_in():
        printed = run_python("-c", script, cwd=tmp_path, HF_HUB_OFFLINE=1, **LARGE_HOST)
        return float(printed.splitlines()[-1])

    whole_bytes = bytes_in()
    assert logged(tmp_path, "eval_loss") == [4, 8]
    for late in ("output/checkpoint-8", "adapter"):
        shutil.rmtree(tmp_path / late)
    # Each step brings most of the weights in twice.
    assert 4 * 16 * GIB < bytes_in() < 0.75 * whole_bytes
    assert logged(tmp_path, "eval_loss") == [4, 8]
    assert (tmp_path / "adapter/adapter_model.safetensors").stat().st_size > 100e6


def layers(count, width):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))
    return model.to_empty(device="cpu")


def stream_weights_and_leave_all_alive():
    global model, optimizer
    model = layers(160, 4096)
    for layer in model:
        layer.weight.requires_grad_(False)
    ebbtide.wrap(model, host_budget="16GiB", device="cuda")
    optimizer = torch.optim.AdamW([layer.bias for layer in model])
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2048, 4096, device="cuda")).tanh().square().mean().backward()
        optimizer.step()
    assert ebbtide.stats(model).host_state_bytes > GIB


def test_a_run_that_has_streamed_weights_exits_cleanly():
    """It is a race with autograd's thread."""
    for _ in range(4):
        run_function(stream_weights_and_leave_all_alive, **LARGE_HOST)


def train_by_hand(folder, has_runtime=False):
    model, checkpoint = layers(56, 1024), Path(folder, "optimizer.pt")
    runtime = ebbtide.Runtime()
    model = (model if has_runtime else ebbtide.wrap(model)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    if checkpoint.exists():
        optimizer.load_state_dict(torch.load(checkpoint, map_location="cpu"))
    for _ in range(2):
        with runtime.step() if has_runtime else torch.enable_grad():
            model(torch.ones(4, 1024, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (runtime.stats() if has_runtime else ebbtide.stats(model)).host_state_bytes > 0
    torch.save(optimizer.state_dict(), checkpoint)
    print(int(optimizer.state[model[0].weight]["step"]))


def train_with_a_runtime(folder):
    train_by_hand(folder, has_runtime=True)


def train_with_trainer(folder):
    import transformers

    class Model(nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    last = transformers.trainer_utils.get_last_checkpoint(folder)
    model = ebbtide.wrap(Model(*layers(56, 1024)))
    arguments = transformers.TrainingArguments(folder, max_steps=4 if last else 2, save_steps=2)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": torch.ones(1024)}] * 64)
    print(trainer.train(resume_from_checkpoint=last).global_step)
    assert ebbtide.stats(model).host_state_bytes > 0


def train_with_lightning(folder):
    import lightning

    from ebbtide.lightning import MemoryBudget

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = layers(56, 1024)

        def training_step(self, batch):
            return self.net(*batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    last, budget = Path(folder, "last.ckpt"), MemoryBudget()
    steps = 4 if last.exists() else 2
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=steps, callbacks=[budget], **quiet)
    batches = torch.utils.data.DataLoader([(torch.ones(1024),)] * 8, batch_size=4)
    trainer.fit(Task(), batches, ckpt_path=last if last.exists() else None)
    trainer.save_checkpoint(last)
    assert budget.runtime.stats().moved_state_bytes > 0
    print(trainer.global_step)


@pytest.mark.parametrize(
    "train", [train_by_hand, train_with_a_runtime, train_with_trainer, train_with_lightning]
)
def test_a_run_whose_moments_wait_on_the_host_resumes(train, tmp_path):
    """The weights fit the card, so wrap needs no device. AdamW's state does not fit."""
    card = {"NULL_CARD_MIB": 900, "NULL_CARD_CONTEXT_MIB": 300, **LARGE_HOST}
    printed = [run_function(train, str(tmp_path), **card) for _ in range(2)]
    assert [text.split()[-1] for text in printed] == ["2", "4"]


def settle_under_a_named_budget():
    job = language_model(LLAMA_1B | {"num_hidden_layers": 4}, 4)
    job.place("cuda")
    ebbtide.wrap(job.model, "4GiB", host_budget="8GiB")
    optimizer = torch.optim.AdamW([w for w in job.model.parameters() if w.requires_grad])
    for index in range(8):
        with null_card.counting() as counts:
            with torch.autocast("cuda", torch.bfloat16):
                loss = job.loss(index)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    stats = ebbtide.stats(job.model)
    assert torch.cuda.max_memory_allocated() <= 4 * GIB
    assert stats.split_ops > 0
    assert stats.predicted_peak_bytes > 0
    assert stats.plans_made <= 3
    assert counts["frees"] == counts["refusals"] == counts["mallocs"] == 0
    assert counts["waits"] <= 8


def test_with_room_on_the_card_a_settled_step_neither_frees_nor_waits_much():
    run_function(settle_under_a_named_budget, NULL_CARD_MIB=24_000, **LARGE_HOST)


@pytest.mark.parametrize(("name", "batch_size"), [("randla", 32), ("biggan-g", 512)])
def test_convolutions_keep_their_engine_on_a_card_that_runs_out(name, batch_size):
    def train(options):
        trainer = Trainer(lambda: WORKLOADS[name]("small", batch_size, "cuda"), options)
        for seed in range(3):
            trainer.step(trainer.workload.make_batch(seed))

    torch.use_deterministic_algorithms(False)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(None)
    peak_bytes = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    spare_bytes = torch.cuda.mem_get_info()[0] - int(0.8 * peak_bytes)
    with null_card.occupied(spare_bytes), null_card.counting() as counts:
        train({"budget": 2 * peak_bytes, "host_budget": "8GiB"})
    assert counts["refusals"] > 0
    assert counts["convolutions"] > 0
    assert counts["fallback_convolutions"] == 0


def train_among_huge_temporaries():
    harness.DEVICE = "cuda"
    torch.set_default_device("cuda")
    model = ebbtide.wrap(harness.tower(huge_temporaries, depth=16), torch.cuda.mem_get_info()[0])
    for _ in range(16):
        before = torch.cuda.memory_stats()["num_ooms"]
        model(torch.empty(2**20, 32)).sum().backward()
    assert ebbtide.stats(model).peak_bytes > 5 * GIB
    assert torch.cuda.memory_stats()["num_ooms"] == before
    harness.let_autograd_finish()


@pytest.mark.parametrize("is_expandable", [False, True])
def test_a_budget_with_no_margin_learns_what_fits(is_expandable):
    settings = f"expandable_segments:{is_expandable}"
    run_function(train_among_huge_temporaries, PYTORCH_ALLOC_CONF=settings, **LARGE_HOST)
