"""The coefficients of the Newton-Schulz steps: one row (a, b, c) for all, or a row for each."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels.reference.rules import Scalar

Coefficients = Any  # A preset's name, three numbers, or rows of three.

STANDARD = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024.
_DION = (  # Ahn et al., 2025.
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., 2025, Algorithm 1. Each of these steps first divides X by the safety factor, so that
# a rounding error cannot carry a singular value out of the range for which the step was made.
_POLAR_EXPRESS_SAFETY = 1.01
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_POLAR_EXPRESS_LIMIT = (1.875, -1.25, 0.375)  # For every later step.

_OVERSHOOT = 1.04  # The most that two steps of the Gram form in bfloat16 add to a singular value.


def checked(coefficients: Coefficients) -> Coefficients:
    """Checks `ns_coeffs`, and replaces a preset's name with its numbers.

    "polar_express" stays a name, since its rows depend on the number of steps.
    """
    if isinstance(coefficients, str):
        check.option("ns_coeffs", coefficients, ("standard", "dion", "polar_express"))
        return {"standard": STANDARD, "dion": _DION}.get(coefficients, coefficients)
    try:
        array = jax.eval_shape(lambda: jnp.asarray(coefficients))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`ns_coeffs` must be a preset's name, three numbers or rows of three: {error}"
        ) from None
    check_shape(array, "`ns_coeffs`")
    return coefficients


def check_shape(array: Any, what: str) -> None:
    if np.ndim(array) not in (1, 2) or np.shape(array)[-1] != 3:
        raise ValueError(f"{what} must have the shape (3,) or (n, 3), but has {np.shape(array)}.")


def for_state(coefficients: Coefficients, steps: Scalar) -> jax.Array:
    """The coefficients as Optax stores them in the state. A table has one row for each step."""
    is_known = isinstance(steps, int)
    if isinstance(coefficients, str):
        if not is_known:
            raise TypeError(
                'With ns_coeffs="polar_express", `init` must know `ns_steps`, which is traced. List '
                "it in the `static_args` of `optax.inject_hyperparams`."
            )
        safe = np.array(_POLAR_EXPRESS) / _POLAR_EXPRESS_SAFETY ** np.array([1, 3, 5])
        return jnp.array(np.vstack([safe, np.tile(_POLAR_EXPRESS_LIMIT, (steps, 1))])[:steps])
    array = jnp.array(coefficients)
    if array.ndim == 2 and is_known and len(array) > steps:
        raise ValueError(
            f"`ns_coeffs` has rows for {len(array)} steps, but `ns_steps` is only {steps}."
        )
    return array


def warn_if_replaced(coefficients: Coefficients, steps: Scalar, stored: tuple[int, ...]) -> None:
    """Warns if the state holds other coefficients than were given, as far as shapes show.

    The values in the state cannot be read while tracing.
    """
    if isinstance(coefficients, str):
        shape = (steps if isinstance(steps, int) else stored[0], 3)
    else:
        shape = jax.eval_shape(lambda: jnp.asarray(coefficients)).shape
    if shape != stored:
        warnings.warn(
            f"`ns_coeffs` has the shape {shape}, but the state's has {stored}. As in Optax, a step "
            "uses the state's. To change them, pass `optax.tree.set(state, ns_coeffs=...)` those of "
            "a new state.",
            stacklevel=2,
        )


def have_margin(coefficients: Coefficients) -> bool:
    """Whether the iteration stays bounded if rounding makes a singular value a few percent too big.

    This is False for a table with a row for each step, since those are tuned to use up that margin.
    It is False for traced coefficients too, whose values cannot be examined.
    """
    numbers = jax.tree.leaves(coefficients)
    if any(isinstance(x, str | jax.core.Tracer) for x in numbers) or np.ndim(coefficients) != 1:
        return False
    a, b, c = np.asarray(coefficients, float)
    values = np.linspace(0, 1, 256)
    with np.errstate(all="ignore"):
        for step in range(64):
            values = (a * values + b * values**3 + c * values**5) * (_OVERSHOOT if step == 1 else 1)
    return bool(np.isfinite(values).all())
