"""Any Optax transformation in one pass, and in low precision."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import FusedState
from jaxopt_kernels._common.trees import Leaves, is_masked
from jaxopt_kernels._common.types import Prefix, State, Tree
from jaxopt_kernels._fusion import layout
from jaxopt_kernels._fusion.formats import Recipe
from jaxopt_kernels._fusion.on_disk import OnDisk
from jaxopt_kernels._fusion.update import Update
from jaxopt_kernels._offload.disk import Disk
from jaxopt_kernels._optimizer.definition import Definition, Slot
from jaxopt_kernels._optimizer.initial import checked_size
from jaxopt_kernels._optimizer.options import Options
from jaxopt_kernels._optimizer.transformation import (
    DEVICE,
    Access,
    Tier,
    Transformation,
    in_offered_tier,
)
from jaxopt_kernels._xla import native
from jaxopt_kernels._xla.operation import Backend
from jaxopt_kernels._xla.primitive import is_staged
from jaxopt_kernels.reference.rounding import Rounding
from jaxopt_kernels.reference.rules import Scalar
from jaxopt_kernels.reference.tape import Taped


def fuse(
    tx: optax.GradientTransformation,
    *,
    backend: Backend = "auto",
    master_weights: bool = False,
    rounding: Rounding = "nearest",
    seed: Scalar = None,
    state_dtype: Prefix = None,
    format_version: int | None = None,
) -> Transformation:
    """Wraps `tx` to do each leaf's elementwise work in one pass, optionally in low precision.

    Under `jit` it traces `tx.update`, and a CPU's kernel runs each leaf's arithmetic in place. A
    sum over a whole leaf, as in LAMB or a clip, takes one more read. Scalars, and any leaf that
    needs more than that, stay in XLA. On a GPU, XLA fuses the same arithmetic itself.

    Without precision keywords, the state is that of `tx`. With any, it is a `FusedState`; `tx` then
    sees float32 parameters, gradients and state, and this does all the rounding.

    Args:
        tx: Any transformation. Its extra arguments are passed on.
        backend: "auto"; "native", which raises `NoKernelError` for a leaf that stays in XLA; or
            "reference", which never runs a kernel.
        master_weights: Whether 16-bit parameters follow the float32 trajectory.
        rounding: "nearest", "stochastic" or "truncate", for 16-bit parameters and state.
        seed: The seed of the noise in stochastic rounding and in block-scaled state.
        state_dtype: "float32", "bfloat16", "float16", "int8" or "int4"; or a prefix of the tree
            of the state of `tx` that holds those, or None. A slot gets more bits than that wherever
            fewer are not proven safe, and `explain` says why.
        format_version: 1 gives the slots the formats of release 0.1.0, some of which are not safe.
            Use it only to restore a checkpoint of that release, for `convert_state`.

    >>> tx, params = jk.fuse(optax.lars(0.1, trust_coefficient=1.0)), jnp.array([3.0, 4.0])
    >>> step = jax.jit(lambda p, g: optax.apply_updates(p, tx.update(g, tx.init(p), p)[0]))
    >>> print(step(params, jnp.array([1.0, 0.0])))
    [2.5 4. ]
    """
    checked = [Options(state_dtype=dtype) for dtype in jax.tree.leaves(state_dtype)]
    options = Options(
        backend=backend,
        master_weights=master_weights,
        rounding=rounding,
        seed=seed,
        state_dtype=max(
            checked, key=lambda candidate: candidate.scaled, default=Options()
        ).state_dtype,
    )
    definition = Definition(
        name="fuse",
        rule=lambda _: Taped(),  # type: ignore[arg-type, return-value]
        state_class=optax.EmptyState,
        learning_rate=None,
        is_linear_in_rate=True,
        options=options,
    )
    inner = optax.with_extra_args_support(check.transformation("tx", tx))
    version = check.option("format_version", format_version, (None, 1, 2)) or 2
    recipe = Recipe(inner, definition, state_dtype, options.whole_steps or bool(checked), version)
    return in_offered_tier(
        dataclasses.replace(definition, slots=[Slot("any")]),
        functools.partial(_init, recipe),
        functools.partial(_update, recipe),
    )


def _init(recipe: Recipe, tier: Tier, params: Tree) -> State:
    if tier is DEVICE and not recipe.is_precise:
        return recipe.tx.init(params)
    if isinstance(tier, Disk):
        return OnDisk(tier, recipe, params).init()
    blank = checked_size(recipe.definition.options, layout.blank_state(recipe, params))
    return layout.first_state(recipe, params, blank, tier.made)


def _update(
    recipe: Recipe, tier: Tier, gradients: Tree, state: State, params: Tree, /, **extra: Any
) -> tuple[Tree, State]:
    if isinstance(tier, Disk):
        access: Access = OnDisk(tier, recipe, params, state).access(state)
    else:
        access = tier.access(recipe.definition, gradients, state, params)
    _check_state(recipe, access.state, params)
    is_traced = any(map(is_staged, jax.tree.leaves(gradients)))
    may_tape = is_traced and native.takes_shortcuts(recipe.definition.options.backend)
    if not (
        recipe.is_precise or access.is_offloaded or (may_tape and _lines_up(gradients, params))
    ):
        return recipe.tx.update(gradients, state, params, **extra)
    return Update(recipe, gradients, access.state, params, extra).run(access, may_tape)


def _lines_up(gradients: Tree, params: Tree) -> bool:
    """Whether each gradient has exactly one parameter, or `params` is None.

    This is false for `optax.lookahead`, for example, which has two parameters for each gradient.
    """
    leaves = Leaves(gradients, "gradients")
    try:
        pairs = zip(leaves.values, leaves.matching(params, "params"), strict=True)
    except ValueError:
        return params is None
    return jax.tree_util.all_leaves([p for g, p in pairs if g is not None and p is not None])


def _check_state(recipe: Recipe, state: State, params: Tree) -> None:
    options, is_fused = recipe.definition.options, isinstance(state, FusedState)
    if options.whole_steps and params is None:
        raise ValueError(
            "fuse needs `params` for `master_weights` and `rounding`: call "
            "`update(gradients, state, params)`."
        )
    has_masters = is_fused and not is_masked(state.precision.remainders)
    if is_fused != recipe.is_precise or (has_masters and not options.master_weights):
        raise ValueError(
            "`state` was made with other precision keywords. Convert it with "
            "`jk.convert_state(state, tx.init(params))`."
        )
