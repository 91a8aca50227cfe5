"""A language model of Llama's kind, such as SmolLM2, and where its checkpoints have each weight."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from architecture import Architecture, Stored, number, require

NORMS = ("input_layernorm", "post_attention_layernorm")
PROJECTIONS = {"self_attn": ("q", "k", "v", "o"), "mlp": ("gate", "up", "down")}


def rotated(x: jax.Array, base: float) -> jax.Array:
    """Rotary positions. `x` is (batch, position, head, feature), and feature i pairs with i + half."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Block(nn.Module):
    heads: int
    key_heads: int  # Each serves `heads / key_heads` of the queries' heads.
    head_width: int
    hidden: int
    rotary_base: float
    epsilon: float
    param_dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        dtypes = {"dtype": jnp.float32, "param_dtype": self.param_dtype}
        dense = functools.partial(nn.Dense, use_bias=False, **dtypes)
        normed = nn.RMSNorm(self.epsilon, name=NORMS[0], **dtypes)(x)
        q, k, v = (
            dense(heads * self.head_width, name=name)(normed).reshape(batch, length, heads, -1)
            for name, heads in (("q", self.heads), ("k", self.key_heads), ("v", self.key_heads))
        )
        q, k = rotated(q, self.rotary_base), rotated(k, self.rotary_base)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(width, name="o")(attended.reshape(batch, length, -1))
        normed = nn.RMSNorm(self.epsilon, name=NORMS[1], **dtypes)(x)
        gate, up = (dense(self.hidden, name=name)(normed) for name in ("gate", "up"))
        return x + dense(width, name="down")(nn.silu(gate) * up)


class Llama(nn.Module):
    """It computes in float32."""

    vocabulary: int
    width: int
    layers: int
    positions: int
    block_sizes: tuple[int, int, int, int]  # The first four fields of a `Block`.
    rotary_base: float
    epsilon: float
    is_tied: bool  # Whether the embedding is also the output layer.
    param_dtype: Any = jnp.float32
    remat: bool = False  # Whether the backward pass computes each block again.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dtypes = {"dtype": jnp.float32, "param_dtype": self.param_dtype}
        embed = nn.Embed(self.vocabulary, self.width, name="embed", **dtypes)
        x = embed(tokens)
        block = nn.remat(Block) if self.remat else Block
        settings = *self.block_sizes, self.rotary_base, self.epsilon, self.param_dtype
        for i in range(self.layers):
            x = block(*settings, name=f"Block_{i}")(x)
        x = nn.RMSNorm(self.epsilon, name="norm", **dtypes)(x)
        if self.is_tied:
            return embed.attend(x)
        return nn.Dense(self.vocabulary, use_bias=False, name="head", **dtypes)(x)


def architecture(config: Mapping[str, Any]) -> Architecture:
    config = {**config, **(config.get("rope_parameters") or {})}  # Newer files nest those.
    supported = {
        "hidden_act": ["silu"],
        "attention_bias": [False],
        "mlp_bias": [False],
        "rope_scaling": [None],
        "rope_type": ["default"],
        "rope_interleaved": [False],
        "tie_word_embeddings": [False, True],
    }
    require(config, supported)
    width, heads = number(config, "hidden_size"), number(config, "num_attention_heads")
    key_heads = number(config, "num_key_value_heads", heads)
    model = Llama(
        vocabulary=number(config, "vocab_size"),
        width=width,
        layers=number(config, "num_hidden_layers"),
        positions=number(config, "max_position_embeddings"),
        block_sizes=(
            heads,
            key_heads,
            number(config, "head_dim", width // heads),
            number(config, "intermediate_size"),
        ),
        rotary_base=float(number(config, "rope_theta", 1e4)),
        epsilon=number(config, "rms_norm_eps", 1e-6),
        is_tied=config.get("tie_word_embeddings", False),
    )

    def block(prefix: str) -> dict[str, Any]:
        norms = {name: {"scale": Stored(f"{prefix}.{name}.weight")} for name in NORMS}
        return norms | {
            name: {"kernel": Stored(f"{prefix}.{part}.{name}_proj.weight", is_transposed=True)}
            for part, names in PROJECTIONS.items()
            for name in names
        }

    stored = {f"Block_{i}": block(f"layers.{i}") for i in range(model.layers)}
    stored["embed"] = {"embedding": Stored("embed_tokens.weight")}
    stored["norm"] = {"scale": Stored("norm.weight")}
    if not model.is_tied:
        stored["head"] = {"kernel": Stored("lm_head.weight", is_transposed=True)}
    return Architecture(model, stored)
