"""What gpt2.py and llama.py each make of a checkpoint's `config.json`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn


class Stored(NamedTuple):
    """Where a checkpoint has one of the model's weights."""

    name: str
    is_transposed: bool = False


class Architecture(NamedTuple):
    # It has `vocabulary`, `positions`, `param_dtype` and `remat`, and layers named Block_N.
    model: nn.Module
    stored: dict[str, Any]  # A `Stored` for each weight, in the tree of the model's parameters.


def require(config: Mapping[str, Any], supported: Mapping[str, Sequence[Any]]) -> None:
    """Refuses an option that the model here would ignore. Each one's first value is its default."""
    for option, values in supported.items():
        if (value := config.get(option, values[0])) not in values:
            raise ValueError(
                f"its config.json has {option} = {value!r}, but this example supports only "
                f"{' or '.join(map(repr, values))}"
            )


def number(config: Mapping[str, Any], option: str, default: float | None = None) -> Any:
    """An option's positive value, which must be whole unless its default is a float."""
    if (value := config.get(option)) is None:
        if default is None:
            raise ValueError(f"its config.json has no {option!r}")
        return default
    is_size = not isinstance(default, float)
    if type(value) not in ((int,) if is_size else (int, float)) or not 0 < value < math.inf:
        kind = "integer" if is_size else "number"
        raise ValueError(f"its config.json has {option} = {value!r}, and not a positive {kind}")
    return value
