import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


# Runs a script, and prints the bits of all weights and gradients after each update.
WITH_DIGESTS = """
import runpy, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from ebbtide._check.meters import digest

def show(optimizer, *_):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    tensors = weights + [weight.grad for weight in weights if weight.grad is not None]
    print("bits", digest(torch.cat([tensor.detach().flatten() for tensor in tensors])))

register_optimizer_step_post_hook(show)
torch.manual_seed(0)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_example(name, *arguments):
    """Returns the output, and a digest for each update."""
    output = run("-c", WITH_DIGESTS, f"examples/{name}.py", *arguments)
    digests = re.findall(r"bits (.*)", output)
    assert len(set(digests)) >= 3
    return output, digests


def test_the_demo_reports_a_lower_peak_and_identical_results():
    output = run("bench/demo.py", "--batch-size", "1")
    assert float(re.search(r"with Ebbtide .*?\(([\d.]+)x\)", output)[1]) <= 0.45
    assert re.search(r"kept .*\nrecomputed .*\noffloaded ", output)
    assert "Ebbtide against plain: identical" in output


@pytest.fixture
def small_bert(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "is", "of", "object"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=6,
        num_attention_heads=2,
        intermediate_size=128,
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.fixture
def small_llama(tmp_path):
    words = tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2, "is": 3, "of": 4, ".": 5}, "?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=".")
    wrapped.save_pretrained(tmp_path)
    config = transformers.LlamaConfig(
        vocab_size=6,
        hidden_size=32,
        num_hidden_layers=6,
        num_attention_heads=2,
        intermediate_size=128,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return str(tmp_path)


def test_the_language_model_example_is_exact_at_the_peak_of_the_flag(small_llama):
    # It fails by itself if a step goes over the flag's peak.
    output = run("bench/causal_lm.py", "--model", small_llama, "--rounds", "1")
    plain_mib, flag_mib, ours_mib = map(float, re.findall(r"([\d.]+) MiB", output))
    assert max(ours_mib, flag_mib) < plain_mib / 2
    assert "weights against the plain run: identical" in output
    (_, plain_bits), (output, bits) = (
        run_example("finetune_causal_lm", "--model", small_llama, "--steps=3", "--budget", budget)
        for budget in ("100%", "8MiB")
    )
    assert bits == plain_bits
    assert int(re.search(r"recomputed_ops=(\d+)", output)[1]) > 0


def test_the_bert_example_gives_the_same_bits_in_half_the_memory(small_bert):
    def train(budget):
        options = ("--model", small_bert, "--length", "256", "--budget", budget)
        output, bits = run_example("finetune_bert", *options)
        steps = re.findall(r"peak ([\d.]+) MiB, (\d+) ops recomputed", output)
        return bits, [float(peak) for peak, _ in steps], [int(count) for _, count in steps]

    plain_bits, plain_peaks_mib, plain_replays = train("100%")
    half_mib = plain_peaks_mib[-1] / 2
    bits, peaks_mib, replays = train(f"{half_mib}MiB")
    assert bits == plain_bits
    assert max(plain_replays) == 0 < min(replays)
    assert max(peaks_mib) <= half_mib + 0.05
