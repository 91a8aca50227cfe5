"""Optax-compatible optimizers on native in-place kernels."""

import pkgutil

# In a checkout this folder hides the installed one, which holds the native modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxopt_kernels._xla.operation import NoKernelError
from jaxopt_kernels.dense import FtrlState, adagrad, adam, adamw, ftrl, lion, sgd
from jaxopt_kernels.export import export_checks
from jaxopt_kernels.scaling import clip_by_global_norm, scale
from jaxopt_kernels.updates import apply_updates

__version__ = "0.1.0"

__all__ = [
    "FtrlState",
    "NoKernelError",
    "adagrad",
    "adam",
    "adamw",
    "apply_updates",
    "clip_by_global_norm",
    "export_checks",
    "ftrl",
    "lion",
    "scale",
    "sgd",
]
