"""A GPT-2-shaped language model, shared by the example and the benchmarks."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState


class Block(nn.Module):
    heads: int
    param_dtype: Any
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        dtypes = {"dtype": jnp.float32, "param_dtype": self.param_dtype}
        qkv = nn.Dense(3 * width, **dtypes)(nn.LayerNorm(self.epsilon, **dtypes)(x))
        q, k, v = jnp.split(qkv.reshape(batch, length, 3 * self.heads, -1), 3, axis=2)
        attended = nn.dot_product_attention(q, k, v, mask=jnp.tri(length, dtype=bool))
        x += nn.Dense(width, **dtypes)(attended.reshape(x.shape))
        hidden = nn.gelu(nn.Dense(4 * width, **dtypes)(nn.LayerNorm(self.epsilon, **dtypes)(x)))
        return x + nn.Dense(width, **dtypes)(hidden)


class Transformer(nn.Module):
    """The defaults give 30M parameters in 76 leaves. It computes in float32."""

    vocabulary: int = 50257
    width: int = 384
    layers: int = 6
    heads: int = 6
    positions: int = 1024
    param_dtype: Any = jnp.float32
    epsilon: float = 1e-6  # Of the layer norms.
    remat: bool = False  # Whether the backward pass computes each block again.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dtypes = {"dtype": jnp.float32, "param_dtype": self.param_dtype}
        init = nn.initializers.normal(0.02)
        embed = nn.Embed(self.vocabulary, self.width, embedding_init=init, **dtypes)
        positions = self.param("positions", init, (self.positions, self.width), self.param_dtype)
        x = embed(tokens) + positions[: tokens.shape[1]]
        block = nn.remat(Block) if self.remat else Block
        for i in range(self.layers):
            x = block(self.heads, self.param_dtype, self.epsilon, name=f"Block_{i}")(x)
        return embed.attend(nn.LayerNorm(self.epsilon, **dtypes)(x))


def next_token_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def train_step(state: TrainState, tokens: jax.Array) -> tuple[TrainState, jax.Array]:
    """An ordinary Flax step: nothing in it knows which optimizer `state` holds."""

    def loss_of(params: optax.Params) -> jax.Array:
        return next_token_loss(state.apply_fn({"params": params}, tokens[:, :-1]), tokens[:, 1:])

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def matrices(params: optax.Params) -> Any:
    """The usual weight-decay mask, which spares biases and norms."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
