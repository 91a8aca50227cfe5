"""Muon, which orthogonalises each matrix's momentum."""

import dataclasses
from typing import Any, Literal, Unpack, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import ends_in_precision
from jaxopt_kernels._common.trees import Leaves
from jaxopt_kernels._common.types import Prefix, State, Tree
from jaxopt_kernels._muon import axes, coefficients
from jaxopt_kernels._muon.coefficients import STANDARD, Coefficients
from jaxopt_kernels._muon.forms import Scaling
from jaxopt_kernels._muon.optimizer import Choice, Momentum, Muon
from jaxopt_kernels._optimizer.definition import Decay, Definition, Slot, StepInfo
from jaxopt_kernels._optimizer.options import Keywords, Options, takes_options
from jaxopt_kernels._optimizer.transformation import Tier, Transformation, in_offered_tier
from jaxopt_kernels._xla.operation import Backend
from jaxopt_kernels.dense import adam_optimizer
from jaxopt_kernels.reference import rules
from jaxopt_kernels.reference.rules import Scalar

Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]

_STEPS = check.Range("from 0 to 10,000", 0, 10_000)


@takes_options
def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: Scalar = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Prefix = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Prefix = None,
    consistent_rms: Scalar | None = None,
    ns_dtype: DTypeLike | None = None,
    **options: Unpack[Keywords],
) -> Transformation:
    """Muon (Jordan et al., 2024) for matrices and AdamW for the rest, as `optax.contrib.muon`::

        mu = beta * mu + (1 - beta) * g
        p -= learning_rate * (scale * orthogonalised(corrected mu) + weight_decay * p)

    `mu` is corrected for its start at zero, and for `nesterov`, as in `adam`. The Newton-Schulz
    iteration then moves its singular values towards 1. On a mesh, each matrix is sent whole to one
    device for that. With `state_dtype="int4"`, the matrices' `mu` still has 8 bits.

    Args:
        learning_rate: A number, or a schedule of the step count.
        ns_coeffs: The coefficients (a, b, c) of every step, or a row of them for each step; or
            "standard", "dion" or "polar_express".
        ns_steps: The number of Newton-Schulz steps. If `ns_coeffs` has a row for each step, the
            number of rows is used instead, and must not exceed this.
        beta: The decay of the average of the gradients, `mu`.
        eps: Added to a matrix's norm, and to Adam's square root, so that nothing is divided by
            zero.
        weight_decay: The weight decay of the matrices. A number, or a schedule of the step count.
        weight_decay_mask: Which matrices decay, as the `mask` of `adamw`. By default, all.
        mu_dtype: The dtype of `mu`, in both parts. By default, the parameter's.
        nesterov: Whether both parts use Nesterov momentum.
        adaptive: Whether to multiply each leaf's direction by its dot product with the corrected
            `mu`.
        preconditioning: How a matrix is scaled first: by its "frobenius", "spectral" or "schatten"
            norm, or row by row with "aol".
        adam_b1: Adam's `b1`.
        adam_b2: Adam's `b2`.
        adam_eps_root: Adam's `eps_root`.
        adam_weight_decay: Adam's `weight_decay`.
        adam_learning_rate: Adam's rate. By default, `learning_rate`.
        muon_weight_dimension_numbers: Which leaves are matrices: a prefix of the parameters' tree,
            or a function that returns one. It holds `optax.contrib.MuonDimensionNumbers` for those,
            and None for Adam's. By default, Muon takes each leaf that has two axes.
        consistent_rms: If given, `scale` is this times `sqrt(max(inputs, outputs))`, so that all
            updates have about this root mean square. By default it is `sqrt(max(1, outputs /
            inputs))`.
        ns_dtype: "bfloat16", "float16" or "float32", for the factors of the matrix products. By
            default it is float32, unless both the gradient and `mu` are plain bfloat16, as in
            Optax.
        **options: The keywords of every optimizer.

    >>> tx, params = jk.muon(0.1, "polar_express", 8), {"w": jnp.ones((2, 2)), "b": jnp.ones(1)}
    >>> gradients = {"w": jnp.array([[3.0, 0.0], [0.0, -0.5]]), "b": jnp.array([2.0])}
    >>> updates, state = tx.update(gradients, tx.init(params), params)
    >>> print(optax.apply_updates(params, updates)["w"])
    [[0.9 1. ]
     [1.  1.1]]
    """
    checked = Options(**options)
    matrices = _matrix_optimizer(
        *(ns_coeffs, ns_steps, beta, eps, mu_dtype, nesterov, adaptive, preconditioning, ns_dtype),
        scaling="width" if consistent_rms is None else "rms",
        scale=1.0 if consistent_rms is None else consistent_rms,
        name="muon",
        learning_rate=learning_rate,
        decay=Decay(weight_decay, weight_decay_mask),
        options=checked,
    )
    # Check these here, under Muon's names for them. Adam's own errors would say `b1`, for example,
    # which the user did not pass.
    check.scalar("adam_b1", adam_b1, check.BELOW_ONE)
    check.scalar("adam_b2", adam_b2, check.BELOW_ONE)
    check.scalar("adam_eps_root", adam_eps_root, check.NON_NEGATIVE)
    check.scalar_or_schedule("adam_weight_decay", adam_weight_decay, check.NON_NEGATIVE)
    if adam_learning_rate is not None:
        check.scalar_or_schedule("adam_learning_rate", adam_learning_rate)
    adam = adam_optimizer(
        *(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov),
        name="muon",
        learning_rate=learning_rate if adam_learning_rate is None else adam_learning_rate,
        decay=Decay(adam_weight_decay, None),
        options=checked,
    )
    both = dataclasses.replace(matrices, definitions=(*matrices.definitions, adam))

    def choice(leaves: Leaves) -> Choice:
        if muon_weight_dimension_numbers is None:
            return [axes.ONLY_TWO if np.ndim(x) == 2 else None for x in leaves.values]
        return axes.of_leaves(
            leaves, muon_weight_dimension_numbers, "muon_weight_dimension_numbers"
        )

    def init(tier: Tier, params: Tree) -> State:
        leaves = Leaves(params, "params")
        return _as_optax_state(*both.init(tier, leaves, choice(leaves)))

    def update(
        tier: Tier, gradients: Tree, state: State, params: Tree, /, **_: object
    ) -> tuple[Tree, State]:
        leaves = Leaves(gradients, "gradients")
        updates, states = both.update(tier, leaves, choice(leaves), _parts_of(state), params)
        return updates, _as_optax_state(*states)

    return in_offered_tier(adam, init, update)


def _as_optax_state(of_matrices: State, of_others: State) -> State:
    """Optax's chain for the matrices has one link more, which scales by shape and has no state."""
    first, *rest = of_matrices
    chains = {"muon": (first, optax.EmptyState(), *rest), "adam": of_others}
    return optax.PartitionState({name: optax.MaskedState(x) for name, x in chains.items()})


def _parts_of(state: State) -> tuple[State, State]:
    check.state(state, optax.PartitionState, "muon")
    if sorted(state.inner_states) != ["adam", "muon"]:
        raise TypeError("`state` is not a state of muon, whose parts are 'adam' and 'muon'.")
    first, _, *rest = state.inner_states["muon"].inner_state
    return (first, *rest), state.inner_states["adam"].inner_state


def scale_by_muon(
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: Scalar = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    weight_dimension_numbers: Prefix = None,
    ns_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
    state_dtype: DTypeLike | None = None,
    seed: Scalar = None,
) -> Transformation:
    """Orthogonalises each leaf's momentum, as `optax.contrib.scale_by_muon`, for use in a chain.

    It has no learning rate, decay, scale or Adam part. Its state is a `MuonState`; or with a
    block-scaled `state_dtype`, a tuple of that and a `PrecisionState`.

    Args:
        ns_coeffs: As for `muon`.
        ns_steps: As for `muon`.
        beta: The decay of the average of the gradients, `mu`.
        eps: Added to a matrix's norm, so that nothing is divided by zero.
        mu_dtype: The dtype of `mu`. By default, the parameter's.
        nesterov: Whether to use Nesterov momentum.
        adaptive: As for `muon`.
        preconditioning: As for `muon`.
        weight_dimension_numbers: A prefix of the gradients' tree, or a function that returns one.
            It holds `optax.contrib.MuonDimensionNumbers`, or None for a leaf that has two axes.
        ns_dtype: As for `muon`.
        backend: "auto", "native" or "reference", as for the optimizers.
        state_dtype: How `mu` is stored, as for the optimizers. "int4" gives 8 bits.
        seed: The seed of the noise in block-scaled state.

    >>> tx = optax.chain(jk.scale_by_muon("polar_express", 8), optax.scale(-0.1))
    >>> gradients = jnp.array([[3.0, 0.0], [0.0, -0.5]])
    >>> print(tx.update(gradients, tx.init(gradients))[0].diagonal())
    [-0.1  0.1]
    """
    matrices = _matrix_optimizer(
        *(ns_coeffs, ns_steps, beta, eps, mu_dtype, nesterov, adaptive, preconditioning, ns_dtype),
        scaling="none",
        scale=1.0,
        name="scale_by_muon",
        learning_rate=None,
        options=Options(backend=backend, state_dtype=state_dtype, seed=seed),
    )

    def without_rate(state: State) -> State:
        """Drops the state's empty entry for a learning rate's schedule, which Optax's lacks."""
        first, _, *precision = state
        return (first, *precision) if precision else first

    def init(tier: Tier, params: Tree) -> State:
        leaves = Leaves(params, "params")
        return without_rate(*matrices.init(tier, leaves, [axes.ONLY_TWO] * len(leaves.values)))

    def update(
        tier: Tier, gradients: Tree, state: State, params: Tree, /, **_: object
    ) -> tuple[Tree, State]:
        leaves = Leaves(gradients, "gradients")
        found = axes.of_leaves(leaves, weight_dimension_numbers, "weight_dimension_numbers")
        choice = [entry or axes.ONLY_TWO for entry in found]
        first, *precision = state if ends_in_precision(state) else (state,)
        # As in Optax, the parameters play no part, so they need not even fit the gradients.
        updates, states = matrices.update(
            tier, leaves, choice, [(first, optax.EmptyState(), *precision)], None
        )
        return updates, without_rate(*states)

    return in_offered_tier(matrices.definitions[0], init, update)


def _matrix_optimizer(
    ns_coeffs: Coefficients,
    ns_steps: Scalar,
    beta: Scalar,
    eps: Scalar,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    adaptive: bool,
    preconditioning: Preconditioning,
    ns_dtype: DTypeLike | None,
    *,
    scaling: Scaling,
    scale: Scalar,
    options: Options,
    **common: Any,
) -> Muon:
    given = (beta, eps, scale)
    beta = check.scalar("beta", beta, check.BELOW_ONE)
    eps, scale = check.epsilon("eps", eps), check.scalar("consistent_rms", scale)
    nesterov = check.flag("nesterov", nesterov)
    if (dtype := check.optional_dtype("ns_dtype", ns_dtype)) is not None:
        check.option("ns_dtype", dtype.name, ("bfloat16", "float16", "float32"))

    def rule(step: StepInfo) -> rules.Muon:
        t = jnp.asarray(step.number, float)
        return rules.Muon(
            *(step.learning_rate, step.weight_decay, beta, 1 - beta),
            mu_weight=beta / (1 - beta ** (t + 1)) if nesterov else 1 / (1 - beta**t),
            gradient_weight=(1 - beta) / (1 - beta**t) if nesterov else 0.0,
            eps=eps,
            scale=scale,
        )

    if options.state_dtype == jnp.int4:
        # The iteration would magnify the noise of 4-bit codes until it is as large as the signal.
        options = dataclasses.replace(options, state_dtype="int8")
    definition = Definition(
        rule=rule,
        state_class=Momentum,
        slots=[Slot("mu", check.optional_dtype("mu_dtype", mu_dtype))],
        hyperparameters=given,
        dtype_argument="`mu_dtype`",
        is_linear_in_rate=True,
        options=options,
        **common,
    )
    return Muon(
        definitions=(definition,),
        coefficients=coefficients.checked(ns_coeffs),
        steps=_checked_steps(ns_steps),
        nesterov=nesterov,
        adaptive=check.flag("adaptive", adaptive),
        preconditioning=check.option("preconditioning", preconditioning, get_args(Preconditioning)),
        ns_dtype=dtype,
        scaling=scaling,
    )


def _checked_steps(steps: Scalar) -> Scalar:
    """A Python integer, unless it is traced, as `optax.inject_hyperparams` makes it."""
    number = check.scalar("ns_steps", steps, _STEPS)
    if not jnp.issubdtype(jnp.result_type(steps), jnp.integer):
        raise TypeError(f"`ns_steps` takes an integer, but got {steps!r}.")
    return jnp.reshape(steps, ()) if isinstance(steps, jax.core.Tracer) else int(number)
