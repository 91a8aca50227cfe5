"""Models of three shapes, whose weights outweigh their activations."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from helpers import step_of


class Block(nn.Module):
    dense: type

    @nn.compact
    def __call__(self, x):
        width, norm = x.shape[-1], functools.partial(nn.LayerNorm, **self.dense.keywords)
        q, k, v = jnp.split(self.dense(3 * width)(norm()(x)), 3, -1)
        x += self.dense(width)(nn.softmax(q @ k.mT) @ v)
        return x + self.dense(width)(nn.gelu(self.dense(4 * width)(norm()(x))))


class Network(nn.Module):
    kind: str
    dtype: type
    width: int = 256
    depth: int = 6

    @nn.compact
    def __call__(self, x):
        dtypes = {"dtype": self.dtype, "param_dtype": self.dtype}
        dense = functools.partial(nn.Dense, **dtypes)
        conv = functools.partial(nn.Conv, self.width, (3, 3), **dtypes)
        x = dense(self.width)(x)
        if self.kind == "scan":
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            layers = nn.scan(lambda block, x: (block(x), None), length=self.depth, **axes)
            x, _ = layers(nn.remat(Block, prevent_cse=False)(dense), x)
        for _ in range(self.depth * (self.kind != "scan")):
            if self.kind == "convolutions":
                x += conv()(nn.relu(nn.GroupNorm(**dtypes)(conv()(x))))
            elif self.kind == "branches":
                x = sum(dense(self.width)(nn.tanh(dense(2 * self.width)(x))) for _ in range(3))
            else:
                x = (nn.remat(Block) if self.kind == "remat" else Block)(dense)(x)
        return jnp.mean(x.astype(jnp.float32) ** 2)


def train_step(tx, kind, dtype, around_update=lambda f: f, length=8, **sizes):
    """The step, and the shapes of its arguments."""
    model = Network(kind, dtype, **sizes)
    batch = jax.ShapeDtypeStruct((4, 2, 2, 8) if kind == "convolutions" else (4, length, 8), dtype)
    params = jax.eval_shape(model.init, jax.random.key(0), batch)

    def step(params, state, batch):
        return around_update(step_of(tx))(params, state, jax.grad(model.apply)(params, batch))

    return step, (params, jax.eval_shape(tx.init, params), batch)
