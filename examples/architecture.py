"""What gpt2.py and llama.py each make of a checkpoint's `config.json`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn


class Stored(NamedTuple):
    """Where a checkpoint has one of the model's weights."""

    name: str
    is_transposed: bool = False


class Architecture(NamedTuple):
    model: (
        nn.Module
    )  # It has `vocabulary`, `positions` and `param_dtype`, and layers named Block_N.
    stored: dict[str, Any]  # A `Stored` for each weight, in the tree of the model's parameters.


def require(config: Mapping[str, Any], supported: Mapping[str, Sequence[Any]]) -> None:
    """Refuses an option that the model here would ignore. Each one's first value is its default."""
    for option, values in supported.items():
        if (value := config.get(option, values[0])) not in values:
            raise ValueError(
                f"its config.json has {option} = {value!r}, but this example supports only "
                f"{' or '.join(map(repr, values))}"
            )
