"""Models from the hub: with their weights under --pretrained, and otherwise small and random."""

import timm
import torch
import transformers

NARROW = {"hidden_size": 32, "num_hidden_layers": 6, "num_attention_heads": 2}
VOCABULARY = 64


def load(kind, name, pretrained, **small):
    if pretrained:
        return kind.from_pretrained(name).train()
    return kind(kind.config_class(**small)).train()


def tokens(rows=8, length=128):
    return torch.randint(5, VOCABULARY, (rows, length))


def bert(pretrained):
    kind, name = transformers.BertForMaskedLM, "google-bert/bert-base-uncased"
    model = load(kind, name, pretrained, **NARROW, intermediate_size=128, vocab_size=VOCABULARY)
    mask = torch.ones(8, 128, dtype=torch.long).tril(120)
    return model, lambda: {"input_ids": tokens(), "attention_mask": mask, "labels": tokens()}


def gpt2(pretrained):
    kind, name = transformers.GPT2LMHeadModel, "openai-community/gpt2"
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    model = load(kind, name, pretrained, **NARROW, **ends, vocab_size=VOCABULARY)
    return model, lambda: {"input_ids": tokens(), "labels": tokens()}


def t5(pretrained):
    small = {"d_model": 32, "d_kv": 16, "d_ff": 128, "num_layers": 3, "num_heads": 2}
    kind, name = transformers.T5ForConditionalGeneration, "google-t5/t5-small"
    model = load(kind, name, pretrained, **small, vocab_size=VOCABULARY, decoder_start_token_id=0)
    return model, lambda: {"input_ids": tokens(), "labels": tokens(length=32)}


def vit(pretrained):
    kind, name = transformers.ViTForImageClassification, "google/vit-base-patch16-224"
    model = load(kind, name, pretrained, **NARROW, intermediate_size=128)
    return model, lambda: {
        "pixel_values": torch.randn(6, 3, 224, 224),
        "labels": torch.arange(6) % 2,
    }


def whisper(pretrained):
    small = {"d_model": 32, "max_source_positions": 256, "num_mel_bins": 8}
    for side in ("encoder", "decoder"):
        small |= {f"{side}_layers": 4, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
    for token in ("pad", "bos", "eos", "decoder_start"):
        small[f"{token}_token_id"] = 0
    kind, name = transformers.WhisperForConditionalGeneration, "openai/whisper-tiny"
    model = load(kind, name, pretrained, **small, vocab_size=VOCABULARY, begin_suppress_tokens=None)
    shape = 4, model.config.num_mel_bins, 2 * model.config.max_source_positions
    return model, lambda: {"input_features": torch.randn(shape), "labels": tokens(4, 16)}


def resnet50(pretrained):
    small = {"channels": (8, 16, 32, 64), "stem_type": "deep", "stem_width": 8, "num_classes": 10}
    model = timm.create_model("resnet50.a1_in1k", pretrained, **({} if pretrained else small))
    side = 224 if pretrained else 96
    return model.train(), lambda: {"x": torch.randn(8, 3, side, side)}


HUB_MODELS = [bert, gpt2, t5, vit, whisper, resnet50]
