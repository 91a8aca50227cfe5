"""Support for `jax.export`."""

import jax

from jaxopt_kernels._xla import native


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Returns the `disabled_checks` that let `jax.export` keep `backend="native"` kernels.

    Such a program runs only in a process that has imported this package. With `backend="auto"`
    an exported program holds the reference instead: it needs no checks disabled, and runs anywhere.

    >>> tx, params = jk.sgd(0.5, backend="native"), jnp.ones(2)
    >>> step = jax.jit(lambda p: optax.apply_updates(p, tx.update(p, tx.init(p), p)[0]))
    >>> exported = jax.export.export(step, disabled_checks=jk.export_checks())(params)
    >>> print(exported.call(params))
    [0.5 0.5]
    """
    targets = map(native.target_name, native.handler_names())
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
