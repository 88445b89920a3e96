"""Fine-tunes BERT under a memory budget, to tell which manual topic a passage comes from.

The text is the Python language reference that comes with the interpreter. `--budget 100%` evicts
nothing, and so shows the plain run's peak and losses.
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ebbtide

TOPICS = ["types", "specialnames", "compound", "debugger"]


def passages(words_each: int) -> list[tuple[str, int]]:
    """Pairs of a passage and its topic's number, shuffled."""
    found = []
    for label, topic in enumerate(TOPICS):
        words = topics[topic].split()
        for start in range(0, len(words) - words_each, words_each):
            found.append((" ".join(words[start : start + words_each]), label))
    random.Random(0).shuffle(found)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="name or folder")
    parser.add_argument("--budget", default="2.5GiB")
    parser.add_argument("--batch-size", type=int, default=6)
    parser.add_argument("--length", type=int, default=512, help="tokens a passage")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        arguments.model, num_labels=len(TOPICS), attn_implementation="eager"
    )
    model.to(device).train()

    model = ebbtide.wrap(model, budget=arguments.budget)

    # foreach=False spares the GPU a temporary copy of all the weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, foreach=False)
    data = passages(arguments.length)
    for step in range(arguments.steps):
        start = step * arguments.batch_size
        texts, labels = zip(
            *(data[index % len(data)] for index in range(start, start + arguments.batch_size)),
            strict=True,
        )
        batch = tokenizer(
            list(texts),
            max_length=arguments.length,
            padding="max_length",
            truncation=True,
            return_tensors="pt",
        ).to(device)
        optimizer.zero_grad()
        loss = model(**batch, labels=torch.tensor(labels, device=device)).loss
        loss.backward()
        optimizer.step()

        stats = ebbtide.stats(model)
        print(
            f"step {step + 1}: loss {loss.item():.9f}, peak {stats.peak_bytes / 2**20:,.1f} MiB, "
            f"{stats.recomputed_ops} ops recomputed, "
            f"{stats.offloaded_bytes / 2**20:,.1f} MiB offloaded"
        )


if __name__ == "__main__":
    main()
