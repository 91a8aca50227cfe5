"""The precision modes that the examples and benchmarks compare."""

from typing import Any

import jax.numpy as jnp

# The parameters' dtype, and the keywords for our optimizer.
PRECISIONS: dict[str, tuple[Any, dict[str, Any]]] = {
    "float32": (jnp.float32, {}),
    "plain-bfloat16": (jnp.bfloat16, {}),
    "master": (jnp.bfloat16, {"master_weights": True}),
    "stochastic": (jnp.bfloat16, {"rounding": "stochastic"}),
    "float16-state": (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "float16"}),
    "int8-state": (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "int8"}),
    "int4-state": (jnp.bfloat16, {"rounding": "stochastic", "state_dtype": "int4"}),
}
