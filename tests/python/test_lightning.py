import csv
import importlib

import lightning
import pytest
import torch

import ebbtide
from ebbtide.lightning import MemoryBudget
from harness import RECOMPUTE, batch, tight, tower
from measure import PeakMeter, training_state

CPU = torch.device("cpu")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:(?!ebbtide)")]


def fit(folder, callbacks, package=lightning.pytorch, wrapped=lambda _: [], fails=False, **options):
    """Returns the final state, the peak, and the logged rows."""

    class Task(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = tower()
            for module in wrapped(self):
                ebbtide.wrap(module, **tight(RECOMPUTE))

        def training_step(self, _batch):
            loss = self.net(batch()).square().mean()
            if fails:
                raise ZeroDivisionError
            return loss

        def validation_step(self, _batch):
            self.log("validation", self.net(batch()).mean(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logger = package.loggers.CSVLogger(folder)
    trainer = package.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=callbacks,
        logger=logger,
        log_every_n_steps=1,
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    torch.manual_seed(0)
    with PeakMeter(CPU) as meter, meter.step():
        task = Task()
        trainer.fit(task, [0, 1], [0])
    with open(logger.experiment.metrics_file_path) as file:
        rows = [row for row in csv.DictReader(file) if row.get("ebbtide/peak_bytes")]
    return training_state(task, CPU), meter.peak_bytes[0], rows


@pytest.mark.parametrize(
    ("package", "options"),
    [
        ("lightning.pytorch", {"gradient_clip_val": 0.1}),
        ("pytorch_lightning", {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
    ],
)
def test_the_callback_keeps_the_budget_and_logs_figures(package, options, mode, tmp_path):
    package = importlib.import_module(package)
    plain_state, plain_bytes, _ = fit(tmp_path, [], package, **options)
    budget = int(0.6 * plain_bytes)
    state, peak_bytes, rows = fit(tmp_path, [MemoryBudget(budget, **mode)], package, **options)
    assert state == plain_state
    assert peak_bytes <= budget
    assert len(rows) >= 2
    evictions = "ebbtide/offloaded_bytes" if mode["host_budget"] else "ebbtide/recomputed_bytes"
    for row in rows:
        assert float(row["ebbtide/peak_bytes"]) == pytest.approx(peak_bytes, rel=0.15)
        assert float(row[evictions]) > 0


@pytest.mark.parametrize("wrapped", [lambda task: [task.net], lambda task: [task]])
def test_with_no_options_it_takes_those_of_a_wrapped_module(wrapped, tmp_path):
    state, peak_bytes, rows = fit(tmp_path, [MemoryBudget()], wrapped=wrapped)
    assert state == fit(tmp_path, [])[0]
    assert peak_bytes <= tight(RECOMPUTE)["budget"]
    assert [float(row["ebbtide/recomputed_ops"]) > 0 for row in rows] == [True] * 4


def test_it_does_not_choose_between_wrapped_modules(tmp_path):
    with pytest.raises(ValueError, match="8 modules are wrapped"):
        fit(tmp_path, [MemoryBudget()], wrapped=lambda task: task.net)


def test_an_exception_ends_the_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, [callback := MemoryBudget(**tight(RECOMPUTE))], fails=True)
    assert callback.runtime.stats().peak_bytes > 0
    # Over the budget, if the step were still open.
    torch.empty(2**24)
