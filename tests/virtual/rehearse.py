"""The benchmark of scripts/gpu-check, at tiny sizes on the virtual device."""

import sys
import warnings

import torch

import virtual_device
from capped_card.card import Card, Timeline
from capped_card.stage import main

# A "GB" of the card, such that the plain run fits only a few samples.
GIGABYTE_BYTES = {"randla": 6 << 20, "bert": 1 << 20, "biggan": 4 << 20, "marian": 1 << 20}


class VirtualCard(Card):
    device = "virtual"
    size = "tiny"
    source = "rehearsal"
    host_bytes = 64 << 20
    pins_memory = False

    def name(self):
        return "the virtual device"

    def cap(self, workload, gigabytes):
        torch.set_num_threads(1)
        virtual_device.install()
        capacity_bytes = gigabytes * GIGABYTE_BYTES[workload]
        # The allocator's segments shrink with the card, so that they waste the same share of it.
        virtual_device.configure(
            capacity_bytes=capacity_bytes, mebibyte_bytes=GIGABYTE_BYTES[workload] // 1024
        )
        return capacity_bytes

    def seconds(self):
        return virtual_device.seconds()

    def trace(self, step):
        virtual_device.configure(keeps_timeline=True)
        step()
        work = virtual_device.take_timeline()
        assert virtual_device.take_faults() == []
        return Timeline(
            kernels=[(start, end) for start, end, label in work if label != "link"],
            copies=[(start, end) for start, end, label in work if label == "link"],
        )


if __name__ == "__main__":
    warnings.filterwarnings("error", "ebbtide: a step went .* over the budget")
    sys.exit(main(VirtualCard()))
