"""Accumulates gradients over several micro-steps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common.states import AccumulatedRows
from jaxopt_kernels._common.trees import Leaves, is_function
from jaxopt_kernels._common.types import Prefix, Shaped, State, Tree
from jaxopt_kernels._dense.clear import ClearIf
from jaxopt_kernels._tables import row_buffer
from jaxopt_kernels._xla import guards, notes, primitive
from jaxopt_kernels._xla.operation import BACKENDS, KERNEL_DTYPES, Backend, require_reference
from jaxopt_kernels._xla.ordering import copy_after

Total = Shaped  # A leaf's gradients so far: an array, or `AccumulatedRows`.


class MultiSteps(optax.MultiSteps):
    """Steps `opt` once for every k gradients, with their mean or sum, as `optax.MultiSteps` does.

    The arguments before `sparse_rows`, and the state, are Optax's. On the other micro-steps the
    updates are zero, and this package's optimizers and clip do no work.

    Args:
        opt: The transformation to step.
        every_k_schedule: k, or a function from the number of steps taken to k.
        use_grad_mean: Whether `opt` gets the mean of the gradients, or their sum.
        should_skip_update_fn: Takes the gradients, the step count and the parameters, and returns
            whether to drop these gradients, and anything to keep in the state.
        accumulator_dtype: The dtype of the totals, or None for the parameters'.
        sparse_rows: Keeps the gradients of embedding tables as rows. A prefix of the parameters'
            tree, or a function of them that returns one. For a table it holds the number of ids in
            a whole window, padding and duplicates included, and for any other leaf None. It needs
            an integer k.
        backend: "auto", "native" or "reference", as for the optimizers.

    >>> tx, params = jk.MultiSteps(jk.sgd(1.0), 2), jnp.ones(1)
    >>> first, state = tx.update(jnp.array([1.0]), tx.init(params))
    >>> second, state = tx.update(jnp.array([3.0]), state)
    >>> print(first, second)
    [0.] [-2.]
    """

    def __init__(
        self,
        opt: optax.GradientTransformation,
        every_k_schedule: int | Callable[[jax.Array], Shaped],
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[..., tuple[jax.Array, State]] | None = None,
        accumulator_dtype: jax.typing.DTypeLike | None = jnp.float32,
        *,
        sparse_rows: Prefix = None,
        backend: Backend = "auto",
    ) -> None:
        self._k = every_k_schedule
        if not callable(self._k):
            self._k = check.count("every_k_schedule", self._k)
        elif sparse_rows is not None:
            raise ValueError("`sparse_rows` needs an integer `every_k_schedule`, not a function.")
        self._mean = check.flag("use_grad_mean", use_grad_mean)
        self._skips = should_skip_update_fn
        self._dtype = check.optional_dtype("accumulator_dtype", accumulator_dtype)
        self._sparse_rows = sparse_rows
        self._backend = check.option("backend", backend, BACKENDS)
        super().__init__(check.transformation("opt", opt), self._k)

    def init(self, params: Tree) -> optax.MultiStepsState:
        leaves = Leaves(params, "params")
        rows = self._sparse_rows(params) if is_function(self._sparse_rows) else self._sparse_rows
        totals = [
            None if param is None else self._empty(param, capacity, leaves, index)
            for index, (param, capacity) in enumerate(
                zip(leaves.values, leaves.broadcast(rows, "`sparse_rows`"), strict=True)
            )
        ]
        step = jnp.zeros([], jnp.int32)
        return optax.MultiStepsState(
            mini_step=jnp.zeros([], jnp.int32),
            gradient_step=step,
            inner_opt_state=self.inner_opt.init(params),
            acc_grads=leaves.unflatten(totals),
            skip_state=self._skips(optax.tree.zeros_like(params), step, params)[1]
            if self._skips
            else (),
        )

    def update(
        self, updates: Tree, state: optax.MultiStepsState, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, optax.MultiStepsState]:
        check.state(state, optax.MultiStepsState, "MultiSteps")
        k = self._k(state.gradient_step) if callable(self._k) else self._k
        rejected, skip_state = self._rejection(updates, state, params)
        gradients = Leaves(updates, "gradients")
        olds = gradients.matching(state.acc_grads, "state's acc_grads")
        arrays, totals, window = gradients.arrays(), list(olds), list(gradients.values)

        with (
            guards.guarding(rejected) as taking,
            guards.guarding(state.mini_step != k - 1, idle=True) as stepping,
        ):
            for index, gradient in arrays.items():
                if isinstance(old := olds[index], AccumulatedRows):
                    shape = (len(old.ids), *gradient.shape[1:])
                    gradients.check_shape(index, old.values, "state's rows", shape)
                    name = gradients.name(index)
                    totals[index] = row_buffer.appended(
                        old, gradient, name, state.mini_step, k, taking.skip
                    )
                    window[index] = row_buffer.merged(
                        totals[index], gradient, 1 / k if self._mean else 1.0, stepping.skip
                    )
                else:
                    old = gradients.array(index, old, "state's acc_grads")
                    totals[index], window[index] = self._added(
                        old, gradient, state.mini_step, taking.skip
                    )
            updates, inner_state = self.inner_opt.update(
                gradients.unflatten(window), state.inner_opt_state, params, **extra_args
            )
        inner_state = stepping.state(inner_state, state.inner_opt_state)
        emits = ~stepping.skip
        readers = [*jax.tree.leaves(inner_state), *stepping.stateless_results]
        totals = self._cleared(totals, list(arrays), emits, readers)
        return stepping.updates(updates), optax.MultiStepsState(
            mini_step=jnp.where(taking.skip, state.mini_step, (state.mini_step + 1) % k),
            gradient_step=jnp.where(
                emits, optax.safe_increment(state.gradient_step), state.gradient_step
            ),
            inner_opt_state=inner_state,
            acc_grads=jax.tree.map(
                taking.note, gradients.unflatten(totals), gradients.unflatten(olds)
            ),
            skip_state=skip_state,
        )

    def _empty(self, param: Shaped, capacity: int | None, leaves: Leaves, index: int) -> Total:
        own = jnp.result_type(param)
        dtype = own if self._dtype is None or own.kind == "c" else self._dtype
        if capacity is None:
            return jnp.zeros_like(param, dtype)
        if np.ndim(param) == 0 or np.size(param) == 0:
            raise ValueError(f"`sparse_rows` names {leaves.name(index)}, which has no rows.")
        return row_buffer.empty(param, check.count("sparse_rows", capacity), dtype)

    def _rejection(
        self, updates: Tree, state: optax.MultiStepsState, params: Tree
    ) -> tuple[jax.Array, State]:
        if self._skips is None:
            return jnp.zeros((), bool), ()
        rejected, skip_state = self._skips(updates, state.gradient_step, params)
        if (jnp.result_type(rejected), np.shape(rejected)) != (jnp.bool, ()):
            raise ValueError(
                "`should_skip_update_fn` must return a boolean scalar first, but returned "
                f"{jax.typeof(rejected)}."
            )
        return jnp.asarray(rejected), skip_state

    def _added(
        self, old: jax.Array, gradient: jax.Array, taken: jax.Array, skip: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The new total, and the gradient of the window so far."""
        exact = old + ((gradient - old) / (taken + 1) if self._mean else gradient)
        total = jnp.where(skip, old, exact.astype(old.dtype))
        if total.dtype != exact.dtype:
            return total, exact.astype(gradient.dtype)
        if total.dtype == gradient.dtype:
            return total, total
        return total, notes.attach(total.astype(gradient.dtype), notes.Product(total, 1.0))

    def _cleared(
        self, totals: list[Total], indices: list[int], emits: jax.Array, readers: list[jax.Array]
    ) -> list[Total]:
        totals, dense = list(totals), []
        for index in indices:
            total = totals[index]
            if isinstance(total, AccumulatedRows):
                totals[index] = total._replace(ids=jnp.where(emits, -1, total.ids))
            elif total.dtype in KERNEL_DTYPES and total.size != 0:
                dense.append(index)
            elif total.size != 0:
                require_reference(
                    self._backend, f"an accumulator is {total.dtype}, which has no kernel"
                )
                totals[index] = jnp.where(emits, 0, total)
        if dense:
            # Unless the clearing waits for everything that reads the totals, XLA copies them first.
            flag = copy_after(emits, readers, self._backend)
            cleared = primitive.run(ClearIf(self._backend), flag, *(totals[i] for i in dense))
            for index, total in zip(dense, cleared, strict=True):
                totals[index] = total
        return totals
