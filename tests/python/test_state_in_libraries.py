"""State moves under other people's training loops, with their defaults."""

import gc
import importlib
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import ebbtide
import harness
import virtual_device
from causal_lm import StepPeaks
from doc_samples import ROOT, samples
from large_models import RUNGS, all_bits, options_for, start, usual_step
from measure import PeakMeter, digest, storage_bytes, weights_of
from stand_ins import HUB_MODEL, save_small_llama

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:(?!ebbtide)")]
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On the CPU, a tensor that is no weight is counted only once the first step has read it.
READS_LATE = pytest.mark.filterwarnings("ignore:ebbtide. a step went up to")


def language_model(pretrained=False):
    torch.manual_seed(0)
    with torch.device("cpu"):
        if pretrained:
            return transformers.AutoModelForCausalLM.from_pretrained(
                PRETRAINED, dtype=torch.float32, use_kernels=False
            )
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 8}
        config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
        return transformers.LlamaForCausalLM(config)


def assert_moves_state_inside_the_budget(model, options):
    if options:
        assert ebbtide.stats(model).moved_state_bytes > 0
        assert ebbtide.stats(model).peak_bytes <= options["budget"]


def make_trainer(model, folder):
    random = torch.Generator().manual_seed(0)
    rows = torch.randint(256, (16, 16), generator=random, device="cpu")
    texts = [{"input_ids": row, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=1,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    return transformers.Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:2])


@pytest.mark.timeout(1800)
@harness.ON_ANY_DEVICE
@pytest.mark.parametrize("share", [1.6, 0.8])
def test_trainer_saves_and_resumes_below_the_weights_and_gradients(
    share, tmp_path, request, monkeypatch
):
    pretrained, device = request.config.option.pretrained, torch.device(harness.DEVICE, 0)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", harness.DEVICE)
    budget = harness.standing_bytes() + int(
        share * storage_bytes(weights_of(language_model(pretrained)))
    )

    def run(folder, options=None, resume=None):
        gc.collect()
        # A data loader must be made on the host.
        with torch.device("cpu"), PeakMeter(device) as meter:
            model = language_model(pretrained)
            if options:
                ebbtide.wrap(model, device=harness.DEVICE, **options)
            trainer = make_trainer(model, tmp_path / folder)
            trainer.add_callback(StepPeaks(meter))
            trainer.train(resume_from_checkpoint=resume)
        assert model.device.type == device.type
        if options:
            assert ebbtide.stats(model).host_state_bytes > 0
            # On the CPU, all that is loaded is there as the first step opens.
            assert max(meter.peak_bytes[device.type == "cpu" :]) <= budget + 4096
        text = model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=3, do_sample=False)
        return [digest(tensor) for tensor in (*model.parameters(), text)]

    if harness.DEVICE == "virtual":
        virtual_device.configure(capacity_bytes=8 << 30)
    want = run("plain")
    options = {"budget": budget, "host_budget": "4GiB"}
    if harness.DEVICE == "virtual":
        virtual_device.shrink(budget, mebibyte_bytes=2**20 if pretrained else 8192)
        with pytest.raises(torch.OutOfMemoryError):
            run("too large")
        del options["budget"]
    assert run("whole", options) == want
    assert run("resumed", options, str(tmp_path / "whole/checkpoint-2")) == want


@READS_LATE
def test_adapters_over_four_bit_weights_that_wait_on_the_host(tmp_path):
    language_model().save_pretrained(tmp_path)

    def run(options):
        torch.manual_seed(0)
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=four_bits, device_map="cpu"
        )
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=32, target_modules="all-linear")
        ).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        if options:
            ebbtide.wrap(model, **options)
        for _ in range(3):
            tokens = torch.randint(256, (1, 8))
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
        assert_moves_state_inside_the_budget(model, options)
        return all_bits(model, optimizer)

    assert run({"budget": 3 << 19, "host_budget": "1GiB"}) == run(None)


@READS_LATE
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("views", [False, True], ids=["own gradients", "views of buckets"])
@pytest.mark.parametrize("bucket_mib", [25, 0.01], ids=["one bucket", "a bucket each"])
def test_under_ddp_the_reducers_buckets_stay(views, bucket_mib):
    def run(options):
        model, optimizer = start(options)
        parallel = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=views, bucket_cap_mb=bucket_mib
        )
        for index in range(4):
            usual_step(parallel, optimizer, index)
        assert_moves_state_inside_the_budget(model, options)
        return all_bits(model, optimizer)

    assert run(options_for(RUNGS["gradients"])) == run(None)


@pytest.mark.devices("virtual")
def test_the_guide_trains_and_resumes_bit_equal_on_a_card_that_is_too_small(tmp_path, monkeypatch):
    script = samples(ROOT / "docs/language-model.md", "python")[0][1]
    script = re.sub(r"(?m)^device = .*", 'device = "virtual"', script).replace("=1024", "=16")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "virtual")
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # safetensors cannot load onto the virtual device.
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")
    # If PEFT imported it, the traceback that it logs would keep the first model alive.
    importlib.import_module("bitsandbytes")

    def run():
        names = {}
        transformers.set_seed(0)
        with torch.device("cpu"):
            exec(script, names)
        stats, adapter = ebbtide.stats(names["model"]), Path("adapter/adapter_model.safetensors")
        names.clear()
        gc.collect()
        return adapter.read_bytes(), stats.host_state_bytes > 0

    with torch.device("cpu"):
        save_small_llama(HUB_MODEL, layers=6, width=256)
    with monkeypatch.context() as plainly:
        plainly.setenv("EBBTIDE_DISABLE", "1")
        torch.accelerator.reset_peak_memory_stats()
        want, _ = run()
    shutil.rmtree("output")
    virtual_device.shrink(torch.accelerator.max_memory_allocated() // 5, mebibyte_bytes=4096)
    assert run() == (want, True)
    shutil.rmtree("output/checkpoint-8")
    assert run() == (want, True)
