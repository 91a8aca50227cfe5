"""Optax-compatible optimizers on native in-place kernels."""

import pkgutil

# In a checkout this folder hides the installed one, which holds the native modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxopt_kernels import extend
from jaxopt_kernels._common.states import (
    AccumulatedRows,
    FusedState,
    OffloadedState,
    ParamsEmaState,
    PrecisionState,
)
from jaxopt_kernels._tables.sparse_gradient import DenseGradientWarning
from jaxopt_kernels._xla.memory import Memory
from jaxopt_kernels._xla.operation import NoKernelError
from jaxopt_kernels.accumulation import MultiSteps
from jaxopt_kernels.averaging import params_ema
from jaxopt_kernels.checkpoints import restore_offloaded, save_offloaded
from jaxopt_kernels.dense import FtrlState, adagrad, adam, adamw, ftrl, lion, rmsprop, sgd
from jaxopt_kernels.embedding import (
    embedding_bag,
    embedding_bags,
    embedding_lookup,
    padded_rows,
    sparse_gradient,
)
from jaxopt_kernels.explanation import Finding, Group, Report, SlotFormat, explain
from jaxopt_kernels.explanation_scope import explaining
from jaxopt_kernels.export import export_checks
from jaxopt_kernels.fusing import fuse
from jaxopt_kernels.gradients import value_and_grad
from jaxopt_kernels.hashing import hash_ids
from jaxopt_kernels.masters import master_params, set_master_params
from jaxopt_kernels.offloading import offload, remove_offloaded
from jaxopt_kernels.orthogonal import muon, scale_by_muon
from jaxopt_kernels.placement import propose_shardings
from jaxopt_kernels.precision import convert_state
from jaxopt_kernels.scaling import clip_by_global_norm, global_norm, scale
from jaxopt_kernels.shares import SharesState, clip_by_shares
from jaxopt_kernels.skipping import apply_if_finite
from jaxopt_kernels.sparse import (
    RowwiseAdagradState,
    rowwise_adagrad,
    sparse_adagrad,
    sparse_adam,
    sparse_ftrl,
)
from jaxopt_kernels.starting import start_from
from jaxopt_kernels.updates import apply_updates

__version__ = "0.2.0"

__all__ = [
    "AccumulatedRows",
    "DenseGradientWarning",
    "Finding",
    "FtrlState",
    "FusedState",
    "Group",
    "Memory",
    "MultiSteps",
    "NoKernelError",
    "OffloadedState",
    "ParamsEmaState",
    "PrecisionState",
    "Report",
    "RowwiseAdagradState",
    "SharesState",
    "SlotFormat",
    "adagrad",
    "adam",
    "adamw",
    "apply_if_finite",
    "apply_updates",
    "clip_by_global_norm",
    "clip_by_shares",
    "convert_state",
    "embedding_bag",
    "embedding_bags",
    "embedding_lookup",
    "explain",
    "explaining",
    "export_checks",
    "extend",
    "ftrl",
    "fuse",
    "global_norm",
    "hash_ids",
    "lion",
    "master_params",
    "muon",
    "offload",
    "padded_rows",
    "params_ema",
    "propose_shardings",
    "remove_offloaded",
    "restore_offloaded",
    "rmsprop",
    "rowwise_adagrad",
    "save_offloaded",
    "scale",
    "scale_by_muon",
    "set_master_params",
    "sgd",
    "sparse_adagrad",
    "sparse_adam",
    "sparse_ftrl",
    "sparse_gradient",
    "start_from",
    "value_and_grad",
]
