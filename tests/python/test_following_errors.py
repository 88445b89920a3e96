"""A BudgetError's budget and advice, tested by following them."""

import pickle
import random
import re
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch import nn

import ebbtide
from harness import MODES, RECOMPUTE, ROWS, WIDTH, Block, batch, tower

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
SIZE = r"([\d.]+) (B|[KMG]iB)"


def llama(vocabulary=100):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=vocabulary)
    return transformers.LlamaForCausalLM(config)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2))


def text_loss(model, rows=8):
    tokens = torch.randint(100, (rows, 64))
    return model(input_ids=tokens, labels=tokens).loss


def convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1)]
    for _ in range(6):
        layers += [nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def image_loss(model):
    return nn.functional.cross_entropy(model(torch.randn(16, 3, 32, 32)), torch.arange(16))


def square_loss(model, rows=ROWS):
    return model(batch(rows)).square().mean()


def wide():
    return nn.Sequential(nn.Linear(WIDTH, 512), *(nn.Linear(512, 512) for _ in range(6)))


PROGRAMS = {
    "tower": (tower, square_loss),
    "two passes": (tower, lambda model: square_loss(model) + square_loss(model)),
    "convolutions": (convolutions, image_loss),
    "language model": (llama, text_loss),
    "large vocabulary": (lambda: with_lora(llama(4000)), text_loss),
    "attention with dropout": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 4),
        lambda model: model(torch.randn(16, 64, 64)).square().mean(),
    ),
    "large weights": (wide, lambda model: square_loss(model, 64)),
}


def train(make, loss, budget, *, kind=torch.optim.Adam, **options):
    """Returns the error, if there is one, while its model is alive."""
    torch.manual_seed(0)
    model = ebbtide.wrap(make(), budget, **options)
    optimizer = kind(weight for weight in model.parameters() if weight.requires_grad)
    try:
        for _ in range(2):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
    except ebbtide.BudgetError as error:
        return pickle.loads(pickle.dumps(error))
    return None


def bytes_in(text):
    number, unit = re.search(SIZE, text).groups()
    return float(number) * UNITS[unit]


def lines_under(heading, error):
    block = re.search(rf"{heading}.*:((?:\n  .*)+)", str(error))
    return block[1].strip().split("\n  ") if block else []


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_budget_that_it_gives_trains_and_with_recomputation_is_near_the_least(name, mode):
    mode = mode | {"offload_state": False}
    error = train(*PROGRAMS[name], "400KiB", **mode)
    assert not error.is_lower_bound
    printed = re.search(f"fits a budget of ({SIZE})", str(error))[1]
    assert bytes_in(printed) == pytest.approx(error.minimum_bytes, rel=0.01)
    assert train(*PROGRAMS[name], printed, **mode) is None
    # The least that trains varies by some percent with the timings of the first step.
    # With offload the runtime goes lower still, by splitting more ops than a trace does.
    if mode["host_budget"] == 0:
        assert train(*PROGRAMS[name], int(error.minimum_bytes / 1.2), **mode) is not None


def test_gradients_that_are_accumulated_count_once_a_step_has_opened_with_them():
    def accumulated(model):
        square_loss(model, 512).backward()
        return square_loss(model, 512)

    budget = "400KiB"
    for _ in range(2):
        budget = getattr(
            train(wide, accumulated, budget, kind=torch.optim.SGD), "minimum_bytes", budget
        )
    assert train(wide, accumulated, budget, kind=torch.optim.SGD) is None


def test_a_step_that_cannot_run_on_shapes_alone_gets_a_lower_bound_and_says_so():
    def make():
        return tower(lambda _, x: x * x.max().item())

    error = train(make, square_loss, "400KiB")
    assert error.is_lower_bound
    assert "only a lower bound" in str(error)
    assert train(make, square_loss, error.minimum_bytes - 1) is not None


def test_the_model_is_not_run_again_unless_the_error_is_read():
    calls = []
    model = ebbtide.wrap(tower(lambda _, x: calls.append(x.device.type) or x), "500KiB")
    with pytest.raises(ebbtide.BudgetError) as caught:
        square_loss(model).backward()
    assert "CPU out of memory." in caught.value.args[0]
    assert "meta" not in calls
    assert caught.value.minimum_bytes > 500 * 1024
    assert "meta" in calls


def test_reading_the_error_leaves_the_model_as_it_was():
    def use_a_table(block, x):
        if block.tables.last is None:
            block.tables.last = torch.full_like(x, random.random())
        return x + block.tables.last

    model = tower(use_a_table, lambda block: setattr(block, "tables", SimpleNamespace(last=None)))
    seen = []
    model[-1].register_forward_hook(lambda *_: seen.append(1))
    with pytest.raises(ebbtide.BudgetError) as caught:
        square_loss(ebbtide.wrap(model, "400KiB"))
    state = random.getstate()
    assert not caught.value.is_lower_bound
    assert (seen, random.getstate(), model[-1].tables.last) == ([], state, None)
    square_loss(ebbtide.wrap(model, "1GiB")).backward()
    assert seen == [1]


@torch.library.custom_op("ebbtide_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_autograd(lambda _, gradient: gradient * 2)
doubled.register_fake(torch.empty_like)


def with_custom_ops():
    return nn.Sequential(*(nn.Sequential(Block(lambda _, x: doubled(x))) for _ in range(24)))


def test_it_lists_what_holds_the_memory_by_module_with_the_reason():
    lines = lines_under("What holds", train(with_custom_ops, square_loss, "2MiB", **RECOMPUTE))
    assert "*.*.first: saved for backward; ebbtide_tests::doubled is a custom op" in lines[0]
    assert "no host_budget" in lines[0]
    sizes = [bytes_in(line) for line in lines if "all the rest" not in line]
    assert sizes == sorted(sizes, reverse=True)
    assert sum(map(bytes_in, lines)) == pytest.approx(2 * 2**20, rel=0.07)


class KeepsStates(nn.Sequential):
    def forward(self, x):
        states = [x]
        for block in self:
            states.append(block(states[-1]))
        return sum(states[1:], x)


def marked():
    model = tower(depth=12)
    for block in model:
        ebbtide.mark(block, "keep")
    return model


def rounded(_block, x):
    with torch.no_grad():
        scale = x.round()
    return x * scale


def host_budget_in(line):
    return {"host_budget": re.search(SIZE, line)[0]}


ADVICE = {
    "a host_budget": (with_custom_ops, RECOMPUTE | {"offload_state": False}, host_budget_in),
    "recompute=True": (tower, {"recompute": False}, lambda _: {"recompute": True}),
    "split_ops=True": (
        lambda: KeepsStates(*tower(depth=16)),
        MODES["offload"] | {"split_ops": False, "offload_state": False},
        lambda _: {"split_ops": True},
    ),
    'verify="all"': (
        lambda: tower(rounded, depth=16),
        {"verify": "off"},
        lambda _: {"verify": "all"},
    ),
}


@pytest.mark.parametrize("words", ADVICE)
def test_an_option_that_it_names_makes_the_step_fit(words):
    make, options, follow = ADVICE[words]
    error = train(make, square_loss, "2MiB", kind=torch.optim.SGD, **options)
    line = next(line for line in lines_under("What would help", error) if line.startswith(words))
    assert bytes_in(line.partition("frees")[2]) > 2**19
    assert train(make, square_loss, "2MiB", kind=torch.optim.SGD, **options | follow(line)) is None


def test_the_host_budget_that_it_names_for_large_weights_makes_the_step_fit():
    program = PROGRAMS["large weights"]
    (line, *_) = lines_under("What would help", train(*program, "8MiB"))
    assert train(*program, "8MiB", **host_budget_in(line)) is None


def test_marks_that_block_eviction_are_named():
    error = train(marked, square_loss, "2MiB")
    assert 'marked "keep"' in lines_under("What holds", error)[0]
    assert "marks" in lines_under("What would help", error)[0]


def test_advice_that_would_not_help_is_left_out():
    program = PROGRAMS["large vocabulary"]
    error = train(*program, "6MiB", host_budget="1GiB")
    (advice,) = lines_under("What would help", error)
    assert advice.startswith("a smaller batch")
    assert train(program[0], lambda model: text_loss(model, 4), "6MiB", host_budget="1GiB") is None


def test_an_error_can_be_read_under_autocast_and_checkpointing():
    """Weights are then cast in backward too."""

    def make():
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def loss(model):
        with torch.autocast("cpu", torch.bfloat16):
            return text_loss(model)

    assert not train(make, loss, "600KiB").is_lower_bound
