"""Popular training recipes, each with its library's defaults and one added line, `run.wrap`.

A recipe returns its losses, and whatever else it computed. Models come from the hub under
--pretrained, and are otherwise small and random.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import accelerate
import datasets
import diffusers
import lightning
import peft
import sentence_transformers
import torch
import transformers
import trl
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from torch.nn import functional

import ebbtide
import hub_models
from measure import PeakMeter, storage_bytes, training_state, weights_of
from stand_ins import WORDS, small_tokenizer

CPU = torch.device("cpu")
STEPS = 3


@dataclass
class Run:
    """How to run a recipe, and what was measured. It is plain if `options` is None."""

    folder: Path
    pretrained: bool
    checkpointing: bool
    options: dict | None = None
    wrapped: torch.nn.Module | None = None
    peak_bytes: int = 0
    state: dict | None = None

    def wrap(self, model):
        if self.options:
            model = self.wrapped = ebbtide.wrap(model, **self.options)
        return model

    @contextlib.contextmanager
    def measure(self, model):
        with PeakMeter(CPU, storage_bytes(weights_of(model))) as meter, meter.step():
            yield
        self.peak_bytes, self.state = meter.peak_bytes[0], training_state(model, CPU)


def texts(rows, length):
    picks = torch.randint(len(WORDS), (rows, length)).tolist()
    return [" ".join(WORDS[pick] for pick in row) for row in picks]


def language_model(pretrained):
    if pretrained:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_kernels=False)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    # TRL's loss takes 64 KiB a token, however small the vocabulary. The layers must outweigh that.
    sizes = {"hidden_size": 16, "intermediate_size": 2048, "num_hidden_layers": 12}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=64)
    return transformers.LlamaForCausalLM(config), small_tokenizer()


def sentence_model(pretrained, folder):
    if pretrained:
        return sentence_transformers.SentenceTransformer(
            "sentence-transformers/all-MiniLM-L6-v2", device="cpu"
        )
    config = transformers.BertConfig(**hub_models.NARROW, intermediate_size=128, vocab_size=64)
    transformers.BertModel(config).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return sentence_transformers.SentenceTransformer(
        str(folder), device="cpu", local_files_only=True
    )


def arguments(kind, run, **more):
    return kind(
        str(run.folder),
        use_cpu=True,
        max_steps=STEPS,
        logging_steps=1,
        disable_tqdm=True,
        activation_checkpointing=run.checkpointing,
        **more,
    )


def train(trainer, run):
    with run.measure(trainer.model):
        trainer.train()
    return [entry.get("loss", entry.get("eval_loss")) for entry in trainer.state.log_history[:-1]]


def sft_with_lora(run):
    model, tokenizer = language_model(run.pretrained)
    model = run.wrap(model)
    trainer = trl.SFTTrainer(
        model,
        args=arguments(trl.SFTConfig, run),
        train_dataset=datasets.Dataset.from_dict(
            {"text": texts(8 * STEPS, 127 if run.pretrained else 63)}
        ),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    return train(trainer, run)


def dpo_with_lora(run):
    model, tokenizer = language_model(run.pretrained)
    model = run.wrap(model)
    columns = {"prompt": texts(8 * STEPS, 12)}
    for side in ("chosen", "rejected"):
        columns[side] = [f" {text}" for text in texts(8 * STEPS, 51 if run.pretrained else 19)]
    trainer = trl.DPOTrainer(
        model,
        args=arguments(trl.DPOConfig, run),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    return train(trainer, run)


def unet_with_lora(run):
    """Random under --pretrained too: the hub's cache has no such U-Net."""
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    ).requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    unet.add_adapter(peft.LoraConfig(r=4, init_lora_weights="gaussian", target_modules=targets))
    if run.checkpointing:
        unet.enable_gradient_checkpointing()
    unet = run.wrap(unet)
    accelerator, schedule = accelerate.Accelerator(cpu=True), diffusers.DDPMScheduler()
    trained = [weight for weight in unet.parameters() if weight.requires_grad]
    unet, optimizer = accelerator.prepare(unet.train(), torch.optim.AdamW(trained, lr=1e-4))
    losses = []
    with run.measure(unet):
        for _ in range(STEPS):
            with accelerator.accumulate(unet):
                latents, prompts = torch.randn(8, 4, 16, 16), torch.randn(8, 12, 16)
                noise, times = torch.randn_like(latents), torch.randint(len(schedule), (8,))
                guess = unet(schedule.add_noise(latents, noise, times), times, prompts).sample
                loss = functional.mse_loss(guess, noise)
                accelerator.backward(loss)
                accelerator.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
    return losses


def sentences_with_a_cached_loss(run):
    model = run.wrap(sentence_model(run.pretrained, run.folder / "model"))
    # A batch is two of the loss's mini-batches.
    rows, length = 64, 126 if run.pretrained else 24
    columns = {"anchor": texts(rows * STEPS, 8), "positive": texts(rows * STEPS, length)}
    kind = sentence_transformers.SentenceTransformerTrainingArguments
    trainer = sentence_transformers.SentenceTransformerTrainer(
        model,
        args=arguments(kind, run, per_device_train_batch_size=rows),
        train_dataset=datasets.Dataset.from_dict(columns),
        loss=CachedMultipleNegativesRankingLoss(model),
    )
    return train(trainer, run)


def whisper_with_evaluation(run):
    model = run.wrap(hub_models.whisper(run.pretrained)[0])
    shape = model.config.num_mel_bins, 2 * model.config.max_source_positions
    rows = [
        {"input_features": torch.randn(shape).numpy(), "labels": labels}
        for labels in hub_models.tokens(8 * STEPS, 16).tolist()
    ]
    transcripts = []

    def keep_transcripts(evaluation):
        transcripts.append(evaluation.predictions.tolist())
        return {}

    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "generation_max_length": 8}
    trainer = transformers.Seq2SeqTrainer(
        model,
        arguments(
            transformers.Seq2SeqTrainingArguments, run, predict_with_generate=True, **evaluation
        ),
        train_dataset=rows,
        eval_dataset=rows[:8],
        compute_metrics=keep_transcripts,
    )
    return train(trainer, run), transcripts


class Classifier(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.losses = net, []

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        images, labels = batch
        # As is common, this goes round the module's own forward.
        loss = functional.cross_entropy(self.net(images), labels)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def resnet(run):
    net = hub_models.resnet50(run.pretrained)[0]
    net.set_grad_checkpointing(run.checkpointing)
    return net


def fit(task, run):
    side = 224 if run.pretrained else 96
    rows = [(torch.randn(3, side, side), index % 10) for index in range(16 * STEPS)]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=run.folder, enable_progress_bar=False
    )
    with run.measure(task):
        trainer.fit(task, torch.utils.data.DataLoader(rows, batch_size=16))
    return task.losses


def timm_under_lightning(run):
    return fit(Classifier(run.wrap(resnet(run))), run)


def timm_in_a_wrapped_lightning_module(run):
    return fit(run.wrap(Classifier(resnet(run))), run)


RECIPES = [
    sft_with_lora,
    dpo_with_lora,
    unet_with_lora,
    sentences_with_a_cached_loss,
    whisper_with_evaluation,
    timm_under_lightning,
    timm_in_a_wrapped_lightning_module,
]
CHECKPOINTED_BY_DEFAULT = [sft_with_lora, dpo_with_lora]
