from collections.abc import Iterator, Mapping

import torch

# Deeper than any batch or optimizer state; it also ends the walk of a container that holds itself.
_DEEPEST_NESTING = 6


def tensors_in(value: object, depth: int = 0) -> Iterator[torch.Tensor]:
    """Yields the tensors in nested lists, tuples and mappings."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < _DEEPEST_NESTING and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth + 1)


def named_weights(module: torch.nn.Module, prefix: str = "") -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(prefix), *module.named_buffers(prefix)]
