"""One rank of test_distributed.py. It writes what it saw to FOLDER/RANK.json."""

import collections
import contextlib
import ctypes
import gc
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import ebbtide
from harness import MODES, ROWS, WIDTH, Block, batch, tower
from measure import digest

STEPS = 3


@contextlib.contextmanager
def metered(outcome):
    """From the allocator's own total, since the profiler's events miss what gloo's threads free.

    What those threads allocate is outside the budget, and comes and goes at any time.
    """
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        torch.empty(1, dtype=torch.uint8)
        yield
    events = profile.kineto_results.experimental_event_tree()
    for event in events:
        events += event.children
    events = sorted((e for e in events if e.name == "[memory]"), key=lambda e: e.start_time_ns)
    staged, totals = {}, []
    for event in events:
        fields = event.extra_fields
        if fields.alloc_size > 0 and event.start_tid != events[0].start_tid:
            staged[fields.ptr] = fields.alloc_size
        else:
            staged.pop(fields.ptr, None)
        if event.start_tid == events[0].start_tid:
            totals.append(fields.total_allocated - sum(staged.values()))
    outcome["peak_bytes"] = max(totals) - totals[1]


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def ddp_outside(wrap, counts):
    def counted(state, bucket):
        counts["buckets"] += 1
        return allreduce_hook(state, bucket)

    model = nn.parallel.DistributedDataParallel(wrap(tower()))
    model.register_comm_hook(None, counted)
    return model


def ddp_inside(wrap, _counts):
    return wrap(nn.parallel.DistributedDataParallel(tower(), gradient_as_bucket_view=True))


def collectives_in_forward(wrap, _counts):
    def shift(_, x):
        mean = x.detach().mean(0)
        distributed.all_reduce(mean)
        return x + mean + functional.all_reduce(mean, "sum", distributed.group.WORLD).wait()

    return nn.parallel.DistributedDataParallel(wrap(tower(shift)))


def sharded(model, **options):
    # The first block's weights are left to the root.
    for block in model[1:]:
        fully_shard(block, **options)
    return fully_shard(model, reshard_after_forward=True, **options)


def fsdp_outside(wrap, _counts):
    return sharded(wrap(tower()))


def fsdp_inside(wrap, _counts):
    return wrap(sharded(tower()))


def fsdp_in_an_explicit_step(_wrap, _counts):
    return fully_shard(tower(), reshard_after_forward=True)


def fsdp_with_one_shard_in_an_explicit_step(_wrap, _counts):
    """As on a single card, where FSDP copies its weights and gathers nothing."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    model = tower()
    model.register_forward_pre_hook(lambda *_: distributed.barrier())
    return sharded(model, mesh=mesh)


def fsdp_frozen_bfloat16(wrap, _counts):
    model = tower()
    for block in model[1:]:
        block.first.requires_grad_(False)
    return wrap(sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))


def fsdp_with_a_side_loss(wrap, _counts):
    """Backward comes to what a block has saved for it before FSDP has gathered that block."""

    class Sided(Block):
        def forward(self, x):
            hidden = self.first(x).sin()
            output = self.second(hidden.sin()).sin()
            self.side_loss = hidden.sin().square().mean()
            return output

    class Model(nn.Sequential):
        def forward(self, x):
            output = super().forward(x)
            return output + sum(vars(block).pop("side_loss") for block in self)

    return wrap(sharded(Model(*(Sided() for _ in range(8)))))


def fsdp_that_writes_its_weights(wrap, _counts):
    def clamp(block, x):
        block.second.bias.data.clamp_(-0.05, 0.05)
        return x

    return wrap(sharded(tower(clamp)))


def fsdp_of_products(wrap, _counts):
    """Nearly all that it saves comes straight from a weight."""
    blocks = (nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6))) for _ in range(8))
    return wrap(sharded(nn.Sequential(*blocks)))


SCENARIOS = [
    ddp_outside,
    ddp_inside,
    collectives_in_forward,
    fsdp_outside,
    fsdp_inside,
    fsdp_in_an_explicit_step,
    fsdp_with_one_shard_in_an_explicit_step,
    fsdp_frozen_bfloat16,
    fsdp_with_a_side_loss,
    fsdp_of_products,
    fsdp_that_writes_its_weights,
]


def train(scenario, options):
    torch.manual_seed(0)
    rank, counts = distributed.get_rank(), collections.Counter()
    group = distributed.group.WORLD
    input_type = torch.bfloat16 if scenario is fsdp_frozen_bfloat16 else torch.float32
    runtime = ebbtide.Runtime(**options) if options and "explicit" in scenario.__name__ else None
    outcome = {"results": [], "recomputed": [], "offloaded": []}
    with metered(outcome):
        model = scenario(lambda m: ebbtide.wrap(m, **options) if options else m, counts)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name, parameter in trained.items():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: counts.update([name]))
        optimizer = torch.optim.Adam(trained.values())
        torch.manual_seed(rank)
        first_collective = group._get_sequence_number_for_group()
        for step in range(STEPS):
            optimizer.zero_grad()
            # The ranks differ in shape, and so in when they plan and what they evict.
            rows = ROWS - 100 * rank * (1 + step // 2)
            with runtime.step() if runtime else contextlib.nullcontext():
                model(batch(rows).to(input_type)).square().mean().backward()
            optimizer.step()
            outcome["results"].append([digest(local(p.grad)) for p in trained.values()])
            if options:
                stats = runtime.stats() if runtime else ebbtide.stats(model)
                outcome["recomputed"].append(stats.recomputed_ops)
                outcome["offloaded"].append(stats.offloaded_bytes)
    counts["collectives"] = group._get_sequence_number_for_group() - first_collective
    return outcome | {"counts": counts, "options": options}


def default_budget_bytes():
    model = ebbtide.wrap(tower(depth=1))
    model(batch()).sum().backward()
    return ebbtide.graph(model).report().to_dict()["budget_bytes"]


def main():
    warnings.filterwarnings("error", "ebbtide")
    distributed.init_process_group("gloo")
    seen = {"default budget": default_budget_bytes()}
    for scenario in SCENARIOS:
        plain = train(scenario, None)
        seen[scenario.__name__] = {"plain": plain}
        for name, mode in MODES.items():
            options = {"budget": int(0.65 * plain["peak_bytes"]), **mode}
            seen[scenario.__name__][name] = train(scenario, options)
    del os.environ["LOCAL_WORLD_SIZE"]
    seen["default budget alone"] = default_budget_bytes()
    (Path(sys.argv[1]) / f"{distributed.get_rank()}.json").write_text(json.dumps(seen))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
