"""Fine-tunes a pretrained causal language model through Trainer, under a memory budget.

The text is the Python language reference that comes with the interpreter, in passages of varying
length. bench/causal_lm.py runs this beside the plain run and beside gradient checkpointing.
"""

import argparse
import random
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import ebbtide

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Passage = dict[str, list[int]]


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--model", default=MODEL, help="name or folder")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--accumulation", type=int, default=2, help="micro-batches a step")
    parser.add_argument("--length", type=int, default=256, help="tokens of the longest passage")
    parser.add_argument("--steps", type=int, default=2)
    return parser.parse_args()


def passages(tokenizer: Any, longest: int) -> list[Passage]:
    """Each has from half of `longest` tokens to all of them."""
    lengths, found = random.Random(0), []
    for text in topics.values():
        tokens = tokenizer(text, verbose=False)["input_ids"]
        while len(tokens) >= (length := lengths.randint(longest // 2, longest)):
            found.append({"input_ids": tokens[:length]})
            tokens = tokens[length:]
    return found


def make_trainer(arguments: argparse.Namespace, folder: str, **more: Any) -> transformers.Trainer:
    """`more` are further TrainingArguments."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.config.use_cache = False
    training = transformers.TrainingArguments(
        folder,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        gradient_accumulation_steps=arguments.accumulation,
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=torch.cuda.is_available(),
        **more,
    )
    return transformers.Trainer(
        model,
        training,
        train_dataset=passages(tokenizer, arguments.length),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="2.5GiB")
    arguments = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(arguments, folder)
        assert trainer.model is not None

        model = ebbtide.wrap(trainer.model, budget=arguments.budget)

        trainer.train()
    print(ebbtide.stats(model))


if __name__ == "__main__":
    main()
