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
    output = run("examples/finetune_causal_lm.py", "--model", small_llama, "--budget", "8MiB")
    assert int(re.search(r"recomputed_ops=(\d+)", output)[1]) > 0


def test_the_bert_example_gives_the_same_losses_in_half_the_memory(small_bert):
    def steps(budget):
        output = run(
            "examples/finetune_bert.py",
            "--model",
            small_bert,
            "--length",
            "256",
            "--budget",
            budget,
        )
        return re.findall(r"loss ([\d.]+), peak ([\d.]+) MiB", output)

    plain = steps("100%")
    half_mib = float(plain[-1][1]) / 2
    tight = steps(f"{half_mib}MiB")
    assert len(plain) == 3
    assert [loss for loss, _ in tight] == [loss for loss, _ in plain]
    assert max(float(peak) for _, peak in tight) <= half_mib + 0.05
