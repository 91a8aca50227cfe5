"""Other libraries' optimizers. Each is optional."""

import functools
import gc
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax

from benchmarks.limit import THREADS
from benchmarks.timing import Contender


@functools.cache
def installed(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        print(f"({name} is not installed, and is skipped)")
        return None
    return importlib.import_module(name)


def release_memory() -> None:
    """PyTorch keeps the GPU memory that it has freed, where JAX cannot use it."""
    gc.collect()
    if torch := installed("torch"):
        torch.cuda.empty_cache()


def torch_adamw(params: Sequence[jax.Array], clip: bool) -> dict[str, Contender]:
    """PyTorch's fused AdamW on arrays like these, on the same kind of device."""
    torch = installed("torch")
    on_gpu = jax.default_backend() == "gpu"
    if torch is None or (on_gpu and not torch.cuda.is_available()):
        return {}
    torch.set_num_threads(THREADS)
    like = {"dtype": getattr(torch, params[0].dtype.name), "device": "cuda" if on_gpu else "cpu"}
    tensors = [torch.randn(leaf.shape, **like).mul_(0.02) for leaf in params]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor).mul_(0.02)
    optimizer = torch.optim.AdamW(tensors, fused=True)

    def run() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()

    return {"torch": run}
