"""Full-size models for the null card. Their weights are never written, and so take no RAM."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_LLAMA = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LLAMA_1B: dict[str, Any] = _LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
LLAMA_8B: dict[str, Any] = _LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
}


@dataclasses.dataclass
class Job:
    """A model on the meta device, the loss of its nth micro-batch, and its checkpointing flag."""

    model: nn.Module
    loss: Callable[[int], Tensor]
    turn_on_checkpointing: Callable[[], object]

    def place(self, device: str) -> None:
        self.model.to_empty(device=device)
        getattr(self.model, "tie_weights", lambda: None)()


def _with_adapters(model: Any, targets: str | list[str]) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets))


def _text_job(model: Any, loss: Callable[[int], Tensor]) -> Job:
    return Job(
        model.train(), loss, lambda: model.gradient_checkpointing_enable({"use_reentrant": False})
    )


def _tokens(batch: int, length: int) -> Tensor:
    return torch.zeros(batch, length, dtype=torch.long, device="cuda")


def language_model(
    shape: dict[str, Any], batch: int, *, has_adapters: bool = True, is_ragged: bool = False
) -> Job:
    """Adapters over bfloat16 weights, or all weights in float32, on up to 1,024 tokens."""
    import transformers

    config = transformers.AutoConfig.for_model(**shape, use_cache=False)
    dtype = torch.bfloat16 if has_adapters else torch.float32
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model = _with_adapters(model, "all-linear") if has_adapters else model

    def loss(index: int) -> Tensor:
        tokens = _tokens(batch, random.Random(index).randint(512, 1024) if is_ragged else 1024)
        result: Tensor = model(input_ids=tokens, labels=tokens).loss
        return result

    return _text_job(model, loss)


def bert(batch: int) -> Job:
    import transformers

    with torch.device("meta"):
        model = transformers.BertForSequenceClassification(transformers.BertConfig())

    def loss(_index: int) -> Tensor:
        tokens = _tokens(batch, 512)
        result: Tensor = model(input_ids=tokens, labels=tokens[:, 0]).loss
        return result

    return _text_job(model, loss)


def flux() -> Job:
    """FLUX.1's transformer, of 12 billion weights, with adapters, on a picture of 1,024 pixels."""
    import diffusers

    kind: Any = diffusers.FluxTransformer2DModel
    with torch.device("meta"):
        base = kind().to(torch.bfloat16)
        model = _with_adapters(base, ["to_q", "to_k", "to_v", "to_out.0"]).train()
    shapes = {
        "hidden_states": (1, 4096, 64),
        "encoder_hidden_states": (1, 512, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "img_ids": (4096, 3),
        "txt_ids": (512, 3),
    }

    def loss(_index: int) -> Tensor:
        inputs = {
            name: torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
            for name, shape in shapes.items()
        }
        result: Tensor = model(**inputs).sample.float().square().mean()
        return result

    return Job(model, loss, base.enable_gradient_checkpointing)
