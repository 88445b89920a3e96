"""Folders that the libraries open in place of the hub's gated models."""

import json
import math
from pathlib import Path

import tokenizers
import torch
import transformers

from full_size import LLAMA_8B

HUB_MODEL = "meta-llama/Llama-3.1-8B"
# Each is one token, for the hub's tokenizers too.
WORDS = ["the", "a", "of", "to", "in", "is", "it", "on", "we", "sea", "land", "day", "low", "high"]


def small_tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<end>", "<unk>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", unk_token="<unk>"
    )


def save_small_llama(folder, layers=2, width=64):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=64)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)


def save_zeros(path, shapes):
    """A safetensors file of bfloat16 whose data is a hole, and so takes no disk and no RAM."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def save_full_size_llama(folder):
    """It has Llama-3.1-8B's shape, and weights of zero."""
    config = transformers.AutoConfig.for_model(**LLAMA_8B)
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    config.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    # A host refuses to map one file that is larger than its RAM.
    files = {name: f"{at // 32}.safetensors" for at, name in enumerate(weights)}
    for file in set(files.values()):
        shapes = {name: weights[name].shape for name in files if files[name] == file}
        save_zeros(Path(folder, file), shapes)
    index = {"metadata": {}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
