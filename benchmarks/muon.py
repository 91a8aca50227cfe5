"""Muon on one device, beside Optax's and PyTorch's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import dense, gpu, peers, workloads
from benchmarks.timing import OURS, Result, race
from examples.transformer import Transformer
from jaxopt_kernels._xla import native

RATE, DECAY = 0.02, 0.1
GPT2_WIDTH = {"width": 768, "layers": 3, "heads": 12}
LORA = [shape for _ in range(100) for shape in ((768, 16), (16, 768))]

Shapes = Sequence[tuple[int, ...]]


def all_matrices(shapes: Shapes) -> list[bool]:
    """Optax's default, which includes the embeddings."""
    return [len(shape) == 2 for shape in shapes]


def layers_only(shapes: Shapes) -> list[bool]:
    """The usual choice, in which Adam has the embeddings of the tokens and of the positions."""
    chosen = all_matrices(shapes)
    chosen[next(i for i, shape in enumerate(shapes) if shape[0] == Transformer.vocabulary)] = False
    chosen[-1] = False  # The leaves are in the order of their names, and "positions" is the last.
    return chosen


def optimizer(factory: Callable[..., Any], chosen: list[bool], **keywords: Any) -> Any:
    axes = [optax.contrib.MuonDimensionNumbers() if is_muon else None for is_muon in chosen]
    return factory(RATE, weight_decay=DECAY, muon_weight_dimension_numbers=axes, **keywords)


def _races(case: str, shapes: Shapes, chosen: list[bool], rounds: int) -> Iterator[Result]:
    """PyTorch always multiplies in bfloat16, and Optax in the parameters' float32."""
    params, gradients = (workloads.random_tree(shapes, jnp.float32, seed) for seed in (0, 1))
    ours = {
        dtype: workloads.stepping(optimizer(jk.muon, chosen, ns_dtype=dtype), params, gradients)
        for dtype in ("float32", "bfloat16", *["float16"] * (jax.default_backend() == "gpu"))
    }
    others = {"Optax": workloads.stepping(optimizer(optax.contrib.muon, chosen), params, gradients)}
    # Without instructions for them, PyTorch's bfloat16 products take about 80 times as long.
    if jax.default_backend() == "gpu" or "avx512_bf16" in native.cpu.supported_instruction_sets():
        others |= peers.torch_muon(params, chosen, RATE, DECAY)
    result = race(case, ours | others, rounds, warmups=2)

    def beside_others(times: dict[str, float], dtype: str) -> dict[str, float]:
        return {OURS: times[dtype]} | {name: times[name] for name in others} if times else {}

    for dtype in ours:
        yield Result(
            f"{case}, {dtype}",
            beside_others(result.milliseconds, dtype),
            device_milliseconds=beside_others(result.device_milliseconds, dtype),
        )
    ours.clear()
    others.clear()
    peers.release_memory()


def _lora(rounds: int) -> Iterator[Result]:
    shapes = LORA[:8] if gpu.REHEARSAL else LORA
    yield from _races("Muon, 200 LoRA matrices", shapes, all_matrices(shapes), rounds)


def on_a_cpu(rounds: int) -> Iterator[Result]:
    shapes, wide = workloads.transformer_shapes(), workloads.transformer_shapes(**GPT2_WIDTH)
    few = min(rounds, 9)  # A step takes seconds.
    yield from _races("Muon, 30M", shapes, all_matrices(shapes), few)
    yield from _races("Muon, 30M, layers only", shapes, layers_only(shapes), few)
    yield from _races("Muon, 768 wide, layers only", wide, layers_only(wide), few)
    yield from _lora(rounds)
    libraries = {OURS: jk.muon, "Optax": optax.contrib.muon}
    for case, tree in (("Muon on LoRA", LORA), ("Muon on 30M", shapes)):
        optimizers = {name: factory(RATE) for name, factory in libraries.items()}
        yield dense.race_compiling(case, optimizers, rounds, tree)
    params = workloads.random_tree(shapes, jnp.float32, 0)
    skipping = {
        OURS: jk.MultiSteps(jk.muon(RATE), 2**30),
        "fuse": jk.MultiSteps(jk.fuse(optax.contrib.muon(RATE)), 2**30),
        "Optax": optax.MultiSteps(optax.contrib.muon(RATE), 2**30),
    }
    steps = {name: workloads.stepping(tx, params, params) for name, tx in skipping.items()}
    yield race("Muon, 30M, a skipped micro-step", steps, few, warmups=2)


def on_a_gpu(rounds: int) -> Iterator[Result]:
    shapes = workloads.transformer_shapes(**gpu.TRAINED)
    yield from _races("Muon, 355M, layers only", shapes, layers_only(shapes), rounds)
    yield from _lora(rounds)
