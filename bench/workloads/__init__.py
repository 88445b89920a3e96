"""The reference workloads that tests, examples and benchmarks share."""

from workloads.base import Size, Workload
from workloads.bert import Bert, BertSdpa
from workloads.biggan import BigGan, BigGanGeneratorStep
from workloads.llama import Llama
from workloads.marian import LongestMarian, Marian
from workloads.per_sample import PerSampleLoop
from workloads.randla import RandLa

WORKLOADS: dict[str, type[Workload]] = {
    "randla": RandLa,
    "bert": Bert,
    "bert-sdpa": BertSdpa,
    "biggan": BigGan,
    "biggan-g": BigGanGeneratorStep,
    "llama": Llama,
    "marian": Marian,
    "marian-longest": LongestMarian,
    "per-sample": PerSampleLoop,
}

__all__ = ["WORKLOADS", "Size", "Workload"]
