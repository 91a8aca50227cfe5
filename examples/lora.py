"""LoRA (Hu et al., 2021): each dense layer of a frozen model's blocks gains a product of low rank."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

Adapters = dict[str, dict[str, Any]]  # By a layer's path: the factors "a" and "b".


def first_adapters(weights: Any, rank: int, seed: int) -> Adapters:
    """Each "b" is zero, so the model starts out unchanged."""
    rng, adapters = np.random.default_rng(seed), {}
    for path, weight in flatten_dict(weights, sep="/").items():
        if path.startswith("Block_") and path.endswith("/kernel"):
            inputs, outputs = weight.shape
            adapters[path.removesuffix("/kernel")] = {
                "a": rng.normal(0, inputs**-0.5, (inputs, rank)).astype(np.float32),
                "b": np.zeros((rank, outputs), np.float32),
            }
    return adapters


def logits(model: nn.Module, weights: Any, adapters: Adapters, tokens: jax.Array) -> jax.Array:
    """The factors multiply each layer's input, so nothing of a whole weight's size is ever made."""

    def adapted(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result, factors = call(*args, **kwargs), adapters.get("/".join(context.module.path))
        if factors is None or context.method_name != "__call__":
            return result
        return result + args[0] @ factors["a"] @ factors["b"]

    with nn.intercept_methods(adapted):
        return model.apply({"params": weights}, tokens)


def merged(weights: Any, adapters: Adapters) -> Any:
    """Weights that give the same results with no adapters."""
    flat = flatten_dict(weights, sep="/")
    for path, factors in adapters.items():
        a, b = (np.asarray(factors[name], np.float32) for name in "ab")
        flat[f"{path}/kernel"] = flat[f"{path}/kernel"] + a @ b
    return unflatten_dict(flat, sep="/")
