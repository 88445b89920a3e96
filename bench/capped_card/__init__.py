"""The benchmark of scripts/gpu-check: full-size workloads on a card that is capped."""
