"""Other libraries' optimizers. Each is optional."""

import functools
import gc
import importlib
import importlib.util
import os
import time
import types
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import jax
import numpy as np

from benchmarks.limit import THREADS
from benchmarks.timing import Contender, Elapsed, back_to_back, seconds

_TORCH = {"Adam": ("AdamW", {}), "SGD": ("SGD", {"momentum": 0.9}), "Adagrad": ("Adagrad", {})}
_DEEPSPEED = {"Adam": "DeepSpeedCPUAdam", "Lion": "DeepSpeedCPULion"}

skipped: list[str] = []
is_wanted = True  # False in a process that times only ours.


@functools.cache
def installed(name: str) -> Any:
    if not is_wanted:
        return None
    if importlib.util.find_spec(name) is None:
        print(f"({name} is not installed, and is skipped)")
        skipped.append(name)
        return None
    return importlib.import_module(name)


def release_memory() -> None:
    """PyTorch keeps the GPU memory that it has freed, where JAX cannot use it."""
    gc.collect()
    if torch := installed("torch"):
        torch.cuda.empty_cache()


def _torch() -> Any:
    torch = installed("torch")
    if torch is None or (jax.default_backend() == "gpu" and not torch.cuda.is_available()):
        return None
    torch.set_num_threads(THREADS)
    return torch


def _cpu_torch() -> Any:
    return _torch() if jax.default_backend() == "cpu" else None


def _settling(contender: Contender) -> Contender:
    """OpenMP's threads spin for a while after their work, which would slow the next in turn."""

    def run() -> Elapsed:
        elapsed = seconds(contender)
        time.sleep(0.05)
        return elapsed if isinstance(elapsed, Elapsed) else Elapsed(elapsed)

    return run


def _stepping(make: Callable[[Any], Any], params: Sequence[jax.Array], clip: bool) -> Contender:
    """An optimizer of PyTorch's kind, on tensors like these arrays, on the same kind of device."""
    torch, on_gpu = _torch(), jax.default_backend() == "gpu"
    like = {"dtype": getattr(torch, params[0].dtype.name), "device": "cuda" if on_gpu else "cpu"}
    tensors = [torch.randn(leaf.shape, **like).mul_(0.02) for leaf in params]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor).mul_(0.02)
    optimizer = make(tensors)

    def run() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
        optimizer.step()

    return _settling(back_to_back(run, lambda _: on_gpu and torch.cuda.synchronize()))


def torch_fused(rule: str, params: Sequence[jax.Array], clip: bool) -> dict[str, Contender]:
    if rule not in _TORCH or (torch := _torch()) is None:
        return {}
    name, arguments = _TORCH[rule]
    make = functools.partial(getattr(torch.optim, name), fused=True, **arguments)
    return {"PyTorch": _stepping(make, params, clip)}


def torch_muon(
    params: Sequence[jax.Array], chosen: Sequence[bool], rate: float, decay: float
) -> dict[str, Contender]:
    """Muon on the chosen leaves, and fused AdamW on the others."""
    if (torch := _torch()) is None:
        return {}

    def make(tensors: Sequence[Any]) -> Any:
        matrices, rest = (
            [x for x, is_muon in zip(tensors, chosen, strict=True) if is_muon == wanted]
            for wanted in (True, False)
        )
        parts = [torch.optim.Muon(matrices, rate, decay)]
        parts += [torch.optim.AdamW(rest, rate, weight_decay=0, fused=True)] if rest else []
        return types.SimpleNamespace(step=lambda: [part.step() for part in parts])

    return {"PyTorch": _stepping(make, params, clip=False)}


def deepspeed(rule: str, params: Sequence[jax.Array], clip: bool) -> dict[str, Contender]:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if rule not in _DEEPSPEED or _cpu_torch() is None or installed("deepspeed") is None:
        return {}
    optimizer = getattr(importlib.import_module(f"deepspeed.ops.{rule.lower()}"), _DEEPSPEED[rule])
    # With state in the parameters' dtype, as the others have it.
    make = functools.partial(optimizer, weight_decay=1e-3, fp32_optimizer_states=False)
    return {"DeepSpeed": _stepping(make, params, clip)}


def _backward_only(
    forward: Callable[[], Any], upstream: Any, then: Callable[[], None] = lambda: None
) -> Contender:
    def run() -> Elapsed:
        output = forward()
        start = time.perf_counter()
        output.backward(upstream)
        then()
        return Elapsed(time.perf_counter() - start)

    return _settling(run)


def _fbgemm_module(rows: Sequence[int], width: int, half: bool = False) -> Any:
    if _cpu_torch() is None or installed("fbgemm_gpu") is None:
        return None
    ops = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(count, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for count in rows],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=ops.SparseType.FP16 if half else ops.SparseType.FP32,
        stochastic_rounding=half,
    )


def fbgemm_tables(
    rows: Sequence[int], batches: Sequence[Sequence[np.ndarray]], upstream: np.ndarray
) -> dict[str, Contender]:
    """Both passes of FBGEMM's batched tables. A batch has each table's ids, a row for each bag."""
    if (module := _fbgemm_module(rows, upstream.shape[1] // len(rows))) is None:
        return {}
    torch = _cpu_torch()
    ids = cycle([torch.from_numpy(np.concatenate(batch, axis=None)).long() for batch in batches])
    lengths = np.repeat([bags.shape[1] for bags in batches[0]], len(upstream))
    offsets, gradient = map(torch.from_numpy, (np.cumsum([0, *lengths]), upstream))
    return {"FBGEMM": _settling(lambda: module(next(ids), offsets).backward(gradient))}


def fbgemm(
    rows: int, batches: np.ndarray, upstream: np.ndarray, half: bool = False
) -> tuple[dict[str, Contender], dict[str, Contender]]:
    """FBGEMM's forward pass, and its backward pass with exact row-wise Adagrad."""
    if (module := _fbgemm_module([rows], upstream.shape[1], half)) is None:
        return {}, {}
    torch = _cpu_torch()
    ids = cycle([torch.from_numpy(batch.ravel()).long() for batch in batches])
    offsets = torch.arange(0, batches[0].size + 1, batches.shape[2])

    def forward() -> Any:
        return module(next(ids), offsets)

    backward = _backward_only(forward, torch.from_numpy(upstream))
    return {"FBGEMM": _settling(forward)}, {"FBGEMM": backward}


def torch_sparse_adam(rows: int, batches: np.ndarray, upstream: np.ndarray) -> dict[str, Contender]:
    if (torch := _cpu_torch()) is None:
        return {}
    module = torch.nn.EmbeddingBag(rows, upstream.shape[1], mode="sum", sparse=True)
    optimizer = torch.optim.SparseAdam(module.parameters())
    ids = cycle([torch.from_numpy(batch).long() for batch in batches])

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return {
        "PyTorch": _backward_only(lambda: module(next(ids)), torch.from_numpy(upstream), update)
    }
