import copy
import importlib
import json
from collections import UserDict

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import ebbtide
from harness import ACTIVATION_BYTES, RECOMPUTE, ROWS, WIDTH, batch, plain_step, tight, tower
from measure import PeakMeter, digest, training_state
from workloads import WORKLOADS

CPU = torch.device("cpu")
needs_avx2 = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="a trace allows for the workspaces of oneDNN's kernels for AVX2 and AVX-512",
)


class Function(nn.Module):
    """`function(x, *rest)` after a linear layer."""

    def __init__(self, function, width=WIDTH):
        super().__init__()
        self.layer, self.function = nn.Linear(width, width), function

    def forward(self, x, *rest, **named):
        return self.function(self.layer(x), *rest, **named)


@pytest.fixture
def as_json(tmp_path):
    def read(graph):
        graph.save(tmp_path / "step.json")
        return json.loads((tmp_path / "step.json").read_text())

    return read


def saved(graph):
    """What each saved tensor is made by, and its shape."""
    return {(t["op"], t["shape"]) for t in graph.report(budget="1TiB").to_dict()["tensors"]}


def plain_peak(graph):
    return graph.report(budget="1TiB").to_dict()["predicted_plain"]["peak_bytes"]


def test_a_step_of_terabytes_takes_no_memory():
    model, x = tower(), torch.empty(2**31, WIDTH, device="meta")
    with PeakMeter(CPU) as meter, meter.step():
        graph = ebbtide.trace(model, x, optimizer="adam")
    assert meter.peak_bytes[0] < 100_000
    assert graph.report("t4").to_dict()["predicted_plain"]["peak_bytes"] > 40 * x.nbytes


def test_a_model_on_the_cpu_and_one_on_meta_give_one_graph(as_json):
    on_cpu = ebbtide.trace(tower(), batch())
    assert as_json(ebbtide.trace(tower().to("meta"), batch().to("meta"))) == as_json(on_cpu)


@pytest.mark.parametrize("name", ["biggan-g", "randla"])
def test_the_model_its_optimizer_and_the_generator_are_left_as_found(name):
    workload = WORKLOADS[name]("tiny", 2)
    workload.train_step(workload.make_batch(0))
    module = workload.as_module()
    before = training_state(module, CPU), [dict(vars(m)) for m in module.modules()]
    optimizer_state = copy.deepcopy(workload.optimizers[-1].state_dict())
    ebbtide.trace(module, *workload.make_batch(1), optimizer=workload.optimizers)
    assert training_state(module, CPU) == before[0]
    for each, attributes in zip(module.modules(), before[1], strict=True):
        assert {k: id(v) for k, v in vars(each).items()} == {
            k: id(v) for k, v in attributes.items()
        }
        assert not each._forward_hooks
    torch.testing.assert_close(
        workload.optimizers[-1].state_dict()["state"], optimizer_state["state"], rtol=0, atol=0
    )


def contents(value):
    """Of an optimizer and all that it holds, in a form that compares by value."""
    if isinstance(value, torch.Tensor):
        return id(value), value.device, digest(value)
    if isinstance(value, torch.optim.Optimizer):
        return contents(vars(value))
    if isinstance(value, dict):
        return [(contents(key), contents(item)) for key, item in value.items()]
    return list(map(contents, value)) if isinstance(value, list) else value


def prepared_by_accelerate(parameters):
    accelerator = importlib.import_module("accelerate").Accelerator(cpu=True)
    return accelerator.prepare(torch.optim.Adam(parameters))


def set_up_by_fabric(parameters):
    fabric = importlib.import_module("lightning").Fabric(accelerator="cpu")
    return fabric.setup_optimizers(torch.optim.Adam(parameters))


def with_lookahead(parameters):
    return importlib.import_module("timm.optim").Lookahead(torch.optim.Adam(parameters))


def with_a_tensor_for_a_rate(parameters):
    return torch.optim.Adam(parameters, torch.tensor(0.1), foreach=False)


@pytest.mark.filterwarnings("ignore:(?!ebbtide)")
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(
    "make", [prepared_by_accelerate, set_up_by_fabric, with_lookahead, with_a_tensor_for_a_rate]
)
def test_an_optimizer_inside_another_is_counted_and_left_as_found(make, has_state, as_json):
    model = tower(depth=1)
    optimizer = make(model.parameters())
    plain_step(model)
    if has_state:
        optimizer.step()
    before = contents(optimizer)
    document = as_json(ebbtide.trace(model, batch(), optimizer=optimizer))
    assert contents(optimizer) == before
    assert document["optimizer_bytes"] == 2 * document["weight_bytes"]


@pytest.mark.filterwarnings("ignore:(?!ebbtide)")
def test_an_eight_bit_optimizer_keeps_its_tables(as_json):
    model = nn.Linear(128, 128, bias=False)
    optimizer = importlib.import_module("bitsandbytes.optim").AdamW8bit(model.parameters())
    before = contents(optimizer)
    document = as_json(ebbtide.trace(model, torch.empty(2, 128), optimizer=optimizer))
    assert contents(optimizer) == before
    assert 0.5 < document["optimizer_bytes"] / document["weight_bytes"] < 0.6


def test_an_optimizer_that_reads_values_is_counted_or_named(as_json):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(3)))
    x = torch.empty(2, 512)
    document = as_json(ebbtide.trace(model, x, optimizer=transformers.Adafactor))
    assert document["optimizer_bytes"] == pytest.approx(3 * 2 * 512 * 4, rel=0.01)
    with pytest.raises(ebbtide.TraceError, match="the step of LBFGS"):
        ebbtide.trace(model, x, optimizer=torch.optim.LBFGS)


def test_dropout_keeps_cudas_boolean_mask():
    model = Function(lambda x: functional.dropout(x, 0.1))
    assert ("aten::native_dropout", "bool[1024, 32]") in saved(ebbtide.trace(model, batch()))
    assert ("aten::div_", "float32[1024, 32]") in saved(ebbtide.trace(model, batch(), device="cpu"))


@pytest.mark.parametrize(
    ("autocast", "mask", "kernel"),
    [
        (None, None, "efficient"),
        (torch.float16, None, "flash"),
        ("bfloat16", torch.bool, "efficient"),
    ],
)
def test_attention_is_fused_as_on_cuda(autocast, mask, kernel):
    model = Function(lambda x, m: functional.scaled_dot_product_attention(x, x, x, m, 0.1))
    x, mask = torch.empty(2, 8, 512, WIDTH), mask and torch.ones(512, 512, dtype=mask)
    tensors = saved(ebbtide.trace(model, x, mask, autocast=autocast))
    assert f"aten::_scaled_dot_product_{kernel}_attention" in {op for op, _ in tensors}
    assert not [shape for _, shape in tensors if shape.endswith("8, 512, 512]")]


def attention_saves(width, queries=512, dropout=0.0, is_causal=False):
    def attend(x):
        heads = x[..., :width]
        return functional.scaled_dot_product_attention(
            heads[:, :, :queries], heads, heads, dropout_p=dropout, is_causal=is_causal
        )

    return saved(ebbtide.trace(Function(attend), torch.empty(2, 8, 512, WIDTH), autocast="float16"))


def test_flash_attention_pads_heads_to_a_multiple_of_eight():
    tensors = attention_saves(20)
    assert ("aten::constant_pad_nd", "float16[2, 8, 512, 24]") in tensors
    assert ("aten::_scaled_dot_product_flash_attention", "float16[2, 8, 512, 24]") in tensors


def test_flash_attention_takes_no_causal_mask_that_is_not_square():
    ops = {op for op, _ in attention_saves(WIDTH, queries=256, is_causal=True)}
    assert "aten::_scaled_dot_product_efficient_attention" in ops


@pytest.mark.parametrize(("width", "kernel"), [(WIDTH, "cudnn"), (20, "flash")])
def test_attention_follows_the_order_of_a_card_that_prefers_cudnn(width, kernel):
    order = [nn.attention.SDPBackend.CUDNN_ATTENTION, nn.attention.SDPBackend.FLASH_ATTENTION]
    with nn.attention.sdpa_kernel(order, set_priority=True):
        tensors = attention_saves(width, dropout=0.125)
    assert f"aten::_scaled_dot_product_{kernel}_attention" in {op for op, _ in tensors}


def test_attention_inside_torchs_own_layers_is_fused_too():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, batch_first=True)
    tensors = saved(ebbtide.trace(layer, torch.empty(2, 512, WIDTH)))
    assert "aten::_scaled_dot_product_efficient_attention" in {op for op, _ in tensors}


def test_autocast_follows_cudas_lists():
    def function(x):
        seen.extend([x.dtype, x.softmax(1).dtype, x.exp().dtype, x.relu().dtype, x.sum().dtype])
        with torch.autocast("cuda", enabled=False):
            seen.append((x.float() @ x.float().T).dtype)
        return x

    seen = []
    ebbtide.trace(Function(function), batch(), autocast=torch.float16)
    half, full = torch.float16, torch.float32
    assert seen == [half, full, full, half, full, full]
    assert not torch.is_autocast_enabled("cpu")


def test_a_models_own_cuda_calls_are_followed():
    def function(x):
        with torch.autocast("cuda"):
            product = (x + torch.ones(WIDTH).cuda()) @ torch.eye(WIDTH, device="cuda:0")
        return product.to("cuda").sin() + torch.randn(WIDTH)

    assert ("aten::mm", "float16[1024, 32]") in saved(ebbtide.trace(Function(function), batch()))


def test_keyword_inputs_and_a_loss_with_real_labels():
    model = Function(lambda x, scale, device: x * scale * device)
    labels = torch.zeros(ROWS, dtype=torch.long)
    graph = ebbtide.trace(
        model,
        batch(),
        scale=torch.ones(WIDTH),
        kwargs={"device": 2},
        loss_fn=lambda output: functional.cross_entropy(output, labels),
    )
    tensors = graph.report(budget="1GiB").to_dict()["tensors"]
    assert ("aten::_log_softmax", "(loss)") in {(t["op"], t["module"]) for t in tensors}


def test_a_mapping_of_inputs_is_not_changed():
    inputs = UserDict(scale=torch.ones(WIDTH))
    ebbtide.trace(Function(lambda x, given: x * given["scale"]), batch(), inputs)
    assert inputs["scale"].is_cpu


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (None, 0),
        ("sgd", 0),
        ("sgd-momentum", 1),
        ("AdamW", 2),
        ("adagrad", 1),
        (lambda parameters: torch.optim.Adam(parameters, amsgrad=True), 3),
    ],
)
def test_an_optimizers_state_is_counted(optimizer, copies, as_json):
    document = as_json(ebbtide.trace(tower(), batch(), optimizer=optimizer))
    assert document["weight_bytes"] == 16 * (WIDTH + 1) * WIDTH * 4
    assert document["optimizer_bytes"] == copies * document["weight_bytes"]


def test_the_update_can_set_the_floor():
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="meta") for _ in range(8)))
    weight_bytes = 8 * 2048 * 2048 * 4

    def floor(optimizer):
        graph = ebbtide.trace(model, torch.empty(1, 2048), optimizer=optimizer)
        return graph.report("t4").to_dict()["floor"]

    assert floor("adam")["op"] == "optimizer step"
    assert floor("adam")["workspace_bytes"] == weight_bytes
    one_by_one = torch.optim.Adam(model.parameters(), foreach=False)
    assert floor(one_by_one)["workspace_bytes"] < weight_bytes / 2
    assert floor("adafactor")["optimizer_bytes"] == 8 * 2 * 2048 * 4


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x * x.max().item(), "item"),
        (lambda x: x[x > 0], "__getitem__"),
        (lambda x: x if x.sum() > 0 else -x, "__bool__"),
        (lambda x: x[x[:, 0].nonzero()], "nonzero"),
        (lambda x: x * len(x.detach().unique()), "unique"),
        (lambda x: x * x.detach().cpu().numpy()[0, 0], "numpy"),
    ],
)
def test_a_data_dependent_op_is_named_with_the_way_out(function, name):
    model = Function(function)
    with pytest.raises(ebbtide.TraceError, match=rf"`{name}`.*ebbtide\.graph\(model\)\.save"):
        ebbtide.trace(model, batch())
    assert model.layer.weight.is_cpu
    # That way out works, and so does the next trace.
    plain_step(ebbtide.wrap(model, budget="1GiB"))
    assert ebbtide.graph(model).report("t4").fits
    assert ebbtide.trace(tower(), batch()).report("t4").fits


def test_the_module_that_reads_a_value_is_named():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Function(lambda x: x * x.max().item()))
    with pytest.raises(ebbtide.TraceError, match=r"`item` in 1 \(Function\)"):
        ebbtide.trace(model, batch())


@pytest.mark.filterwarnings("ignore:(?!ebbtide)")
def test_torchscript_is_refused_by_name_and_left_as_found():
    x = batch()
    model = nn.Sequential(nn.Identity(), torch.jit._trace.trace(nn.BatchNorm1d(WIDTH), x))
    before = training_state(model, CPU)
    with pytest.raises(ebbtide.TraceError, match="1 is a TorchScript module"):
        ebbtide.trace(model, x)
    assert training_state(model, CPU) == before


def test_constants_are_known_and_what_is_drawn_from_them_is_not():
    def function(x):
        ones = torch.ones(8, device=x.device)
        answers.append(ones.bool().sum().item())
        return x * functional.dropout(ones).bool().sum().item()

    answers = []
    with pytest.raises(ebbtide.TraceError, match="item"):
        ebbtide.trace(Function(function), batch())
    assert answers == [8]


@pytest.mark.parametrize("family", ["Bart", "Marian"])
def test_a_translation_model_from_transformers_makes_its_own_masks(family):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 64}
    config = getattr(transformers, f"{family}Config")(
        **sizes, pad_token_id=0, decoder_start_token_id=0
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    tokens = torch.ones(4, 16, dtype=torch.long)
    graph = ebbtide.trace(model, input_ids=tokens, labels=tokens)
    assert ("aten::_log_softmax", "float32[64, 64]") in saved(graph)


def test_a_question_about_integer_inputs_gets_their_real_answer():
    def function(x, mask):
        answers.append((bool((mask[:, None] == 1).all()), mask.sum().item()))
        mask.view(-1).zero_()
        return x * mask.max().item()

    answers = []
    with pytest.raises(ebbtide.TraceError, match="item"):
        ebbtide.trace(Function(function), batch(), torch.tensor([1, 1, 0]))
    assert answers == [(False, 2)]


def test_a_model_from_transformers_with_a_padding_mask():
    config = transformers.BertConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.BertForMaskedLM(config).train()
    tokens = torch.ones(4, 128, dtype=torch.long)
    mask = torch.ones_like(tokens).tril(100)
    graph = ebbtide.trace(model, input_ids=tokens, attention_mask=mask, labels=tokens)
    tensors = graph.report("t4").to_dict()["tensors"]
    modules = {t["module"] for t in tensors if "efficient_attention" in t["op"]}
    assert modules == {f"bert.encoder.layer.{index}.attention.self" for index in range(2)}


def test_the_traced_cpu_graph_is_the_real_steps(as_json):
    def outline(document):
        kept = [(v["bytes"], v["recomputable"], len(v["spans"])) for v in document["values"]]
        return [op["name"] for op in document["ops"]], kept

    model = tower(lambda _, x: functional.dropout(x.relu_(), 0.1))
    x = batch()
    traced = ebbtide.trace(model, x, loss_fn=lambda y: y.square().mean(), device="cpu")
    ebbtide.wrap(model, budget="1GiB")(x).square().mean().backward()
    assert outline(as_json(traced)) == outline(as_json(ebbtide.graph(model)))


@needs_avx2
@pytest.mark.parametrize(
    ("inputs", "outputs", "stride"), [(16, 8, 1), (3, 8, 1), (8, 1, 1), (24, 40, 1), (32, 64, 2)]
)
def test_a_convolutions_workspace_on_the_cpu_is_not_understated(inputs, outputs, stride, as_json):
    def workspaces(graph):
        ops = as_json(graph)["ops"]
        return [op["workspace_bytes"] for op in ops if "convolution" in op["name"]]

    model = nn.Sequential(nn.Tanh(), nn.Conv2d(inputs, outputs, 3, stride, 1))
    x = torch.randn(32, inputs, 32, 32, requires_grad=True)
    traced = workspaces(ebbtide.trace(model, x, loss_fn=torch.norm, device="cpu"))
    ebbtide.wrap(model, budget="1GiB")(x).norm().backward()
    for predicted, real in zip(traced, workspaces(ebbtide.graph(model)), strict=True):
        assert predicted >= 0.95 * real > 0


@needs_avx2
@pytest.mark.parametrize(("kernel", "stride"), [(16, 16), (7, 2), (3, 1)])
def test_a_report_accepts_the_budget_in_which_a_first_layer_trains(kernel, stride):
    model, x = nn.Conv2d(3, 32, kernel, stride), torch.randn(6, 3, 224, 224)
    graph = ebbtide.trace(model, x, loss_fn=torch.norm, device="cpu")
    ebbtide.wrap(model, budget="1GiB")(x).norm().backward()
    needed_bytes = ebbtide.graph(model).report().to_dict()["floor"]["bytes"]
    assert graph.report(budget=1.15 * needed_bytes).fits
    assert not graph.report(budget=0.9 * needed_bytes).fits


def test_a_wrapped_marked_model_is_traced_and_goes_on_training():
    model = ebbtide.wrap(tower(), **tight(RECOMPUTE, 24))
    ebbtide.mark(model[2], "keep")
    plain_step(model)
    report = ebbtide.trace(model, batch(), device="cpu").report(budget=24 * ACTIVATION_BYTES)
    tensors = report.to_dict()["tensors"]
    assert {t["decision"] for t in tensors if t["module"].startswith("2")} == {"keep"}
    assert "recompute" in {t["decision"] for t in tensors}
    plain_step(model)
    assert ebbtide.stats(model).recomputed_ops > 0


def test_checkpointing_by_hand_shows_in_the_plain_peak():
    workload = WORKLOADS["bert"]("tiny")
    module, inputs = workload.as_module(), workload.make_batch(0)
    whole = plain_peak(ebbtide.trace(module, *inputs, device="cpu"))
    workload.checkpoint_blocks()
    assert plain_peak(ebbtide.trace(module, *inputs, device="cpu")) < 0.7 * whole


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"optimizer": "adma"}, ValueError, "optimizer: 'adma' is none of adam"),
        ({"optimizer": 3}, TypeError, "optimizer"),
        ({"autocast": torch.float32}, ValueError, "autocast"),
        ({"device": "rtx-9"}, ValueError, "The nearest are rtx-"),
        ({"budget": "7G"}, ValueError, "budget"),
        ({"loss_fn": lambda y: y}, ValueError, r"one number.*\[1024, 32\]"),
        ({"loss_fn": lambda y: y.sum().detach()}, ValueError, "nothing to train"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ebbtide.trace(tower(depth=1), batch(), **options)
