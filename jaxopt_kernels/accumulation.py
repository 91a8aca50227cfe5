"""Accumulates gradients over several micro-steps."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._common import arguments as check
from jaxopt_kernels._common import boxes
from jaxopt_kernels._common.states import AccumulatedRows
from jaxopt_kernels._common.trees import Leaves, dereferenced, is_trainable
from jaxopt_kernels._common.types import Prefix, Rate, Shaped, State, Tree
from jaxopt_kernels._dense.clear import ClearIf
from jaxopt_kernels._optimizer import averages, revision, windows
from jaxopt_kernels._tables import row_buffer
from jaxopt_kernels._xla import guards, notes, primitive
from jaxopt_kernels._xla.operation import BACKENDS, KERNEL_DTYPES, Backend, require_reference
from jaxopt_kernels._xla.ordering import copy_after
from jaxopt_kernels.reference.rounding import is_16_bit
from jaxopt_kernels.reference.rules import Average, Scalar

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
        sparse_rows: Which embedding tables accumulate their gradients as rows, not as dense arrays.
            It is a prefix of the parameters' tree, or a function of the parameters that returns
            one. For a table it holds the number of ids in all k micro-steps together, padding and
            duplicates included, and for any other leaf None. It needs an integer k.
        backend: "auto", "native" or "reference", as for the optimizers.
        rounding: "nearest" or "stochastic", for 16-bit totals. With "nearest" and a large k, the
            later gradients are too small to change the total, and are lost.
        seed: The seed of the noise in stochastic rounding.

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
        rounding: Literal["nearest", "stochastic"] = "nearest",
        seed: Scalar = None,
    ) -> None:
        self._k: Rate = every_k_schedule
        if not callable(self._k):
            self._k = check.count("every_k_schedule", self._k)
        elif sparse_rows is not None:
            raise ValueError("`sparse_rows` needs an integer `every_k_schedule`, not a function.")
        self._mean = check.flag("use_grad_mean", use_grad_mean)
        self._skips = should_skip_update_fn
        self._dtype = check.optional_dtype("accumulator_dtype", accumulator_dtype)
        self._sparse_rows = sparse_rows
        self._backend = check.option("backend", backend, BACKENDS)
        self._is_stochastic = (
            check.option("rounding", rounding, ("nearest", "stochastic")) != "nearest"
        )
        self._seed = averages.checked_seed(seed)
        if seed is not None and not self._is_stochastic:
            raise ValueError('`seed` does nothing here: it needs rounding="stochastic".')
        if self._is_stochastic and self._dtype is not None and not is_16_bit(self._dtype):
            raise ValueError(
                f"`rounding` does nothing to totals in {self._dtype}: pass "
                "`accumulator_dtype=jnp.bfloat16`."
            )
        super().__init__(check.transformation("opt", opt), self._k)

    def init(self, params: Tree) -> optax.MultiStepsState:
        leaves = Leaves(params := dereferenced(params), "params")
        capacities = leaves.broadcast(self._sparse_rows, "`sparse_rows`")
        totals = [
            None if param is None else self._empty(param, capacities[index], leaves, index)
            for index, param in enumerate(leaves.values)
        ]
        step = jnp.zeros([], jnp.int32)
        return optax.MultiStepsState(
            mini_step=jnp.zeros([], jnp.int32),
            gradient_step=step,
            inner_opt_state=self.inner_opt.init(params),
            acc_grads=jax.tree.map(
                _without_names_for_rows, leaves.unflatten(totals), is_leaf=boxes.is_box
            ),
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
        gradients = windows.with_a_none_for_each_leaf(updates, state.acc_grads)
        olds = list(
            map(row_buffer.as_buffer, gradients.matching(state.acc_grads, "state's acc_grads"))
        )
        gradients, absent = windows.with_zeros(gradients, olds, params)
        arrays, totals = gradients.arrays(), list(olds)

        def inner_update(window: dict[int, jax.Array]) -> tuple[Tree, State]:
            values = gradients.unflatten([window.get(index) for index in range(len(olds))])
            return self.inner_opt.update(values, state.inner_opt_state, params, **extra_args)

        with guards.guarding("MultiSteps", rejected) as taking:
            exact = self._rounded_totals(gradients, arrays, olds, state)
            for index, gradient in arrays.items():
                if index in exact:
                    totals[index] = exact[index] = taking.state(exact[index], olds[index])
                else:
                    totals[index], exact[index] = self._added(
                        gradients, index, olds[index], gradient, state.mini_step, taking.skip
                    )
        with (
            guards.resumed(taking),
            guards.guarding(
                "MultiSteps", state.mini_step != k - 1, idle=True, absent=absent
            ) as stepping,
        ):

            def window(dtypes: dict[int, np.dtype]) -> dict[int, jax.Array]:
                return {
                    i: self._gradient(exact[i], arrays[i], dtypes[i], stepping.skip) for i in arrays
                }

            # A sum of float16 gradients can overflow, so it stays in float32. The updates then get
            # the dtypes that they would have had without that.
            given = {index: gradient.dtype for index, gradient in arrays.items()}
            safe = {
                i: np.dtype("float32") if d == jnp.float16 and not self._mean else d
                for i, d in given.items()
            }
            updates, inner_state = inner_update(window(safe))
            revision.settle(updates)
            types = (
                jax.eval_shape(lambda: inner_update(window(given))[0]) if safe != given else updates
            )
        inner_state = windows.undone(absent, gradients, inner_state, state.inner_opt_state)
        inner_state = stepping.state(inner_state, state.inner_opt_state)
        updates = stepping.updates(windows.undone(absent, gradients, updates, None))
        emits = ~stepping.skip
        readers = [*jax.tree.leaves(inner_state), *stepping.stateless_results.values()]
        totals = self._cleared(totals, list(arrays), emits, readers)
        totals = jax.tree.leaves(jax.tree.map(taking.note, totals, olds))
        return jax.tree.map(revision.cast_like, updates, types), optax.MultiStepsState(
            mini_step=jnp.where(taking.skip, state.mini_step, (state.mini_step + 1) % k),
            gradient_step=jnp.where(
                emits, optax.safe_increment(state.gradient_step), state.gradient_step
            ),
            inner_opt_state=inner_state,
            acc_grads=jax.tree.unflatten(jax.tree.structure(state.acc_grads), totals),
            skip_state=skip_state,
        )

    def _empty(self, param: Shaped, capacity: int | None, leaves: Leaves, index: int) -> Total:
        param_dtype = jnp.result_type(param) if is_trainable(param) else np.dtype(np.float32)
        dtype = param_dtype if self._dtype is None or param_dtype.kind == "c" else self._dtype
        if capacity is None:
            return (
                jnp.zeros_like(param, dtype)
                if is_trainable(param)
                else jnp.zeros(param.shape, dtype)
            )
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

    def _rounded_totals(
        self,
        gradients: Leaves,
        arrays: dict[int, jax.Array],
        olds: list[Total],
        state: optax.MultiStepsState,
    ) -> dict[int, Total]:
        """The new totals of the leaves that are rounded stochastically."""
        indices = {
            gradients.short_names[i]: i
            for i in (arrays if self._is_stochastic else ())
            if not isinstance(olds[i], AccumulatedRows) and is_16_bit(jnp.result_type(olds[i]))
        }
        share = 1 / (state.mini_step + 1).astype(jnp.float32)
        new = averages.advanced(
            {name: gradients.array(i, olds[i], "state's acc_grads") for name, i in indices.items()},
            {name: arrays[i] for name, i in indices.items()},
            Average(share, share) if self._mean else Average(1.0, 0.0),
            (self._seed, state.mini_step),
            state.gradient_step,
            self._backend,
        )
        return {indices[name]: total for name, total in new.items()}

    def _added(
        self,
        gradients: Leaves,
        index: int,
        old: Total,
        gradient: jax.Array,
        taken: jax.Array,
        skip: jax.Array,
    ) -> tuple[Total, Total]:
        """Returns the leaf's new total as it is stored, and as it was before rounding."""
        if isinstance(old, AccumulatedRows):
            gradients.check_shape(
                index, old.values, "state's rows", (len(old.ids), *gradient.shape[1:])
            )
            rows = row_buffer.appended(old, gradient, gradients.name(index), taken, self._k, skip)
            return rows, rows
        old = gradients.array(index, old, "state's acc_grads")
        exact = old + ((gradient - old) / (taken + 1) if self._mean else gradient)
        total = jnp.where(skip, old, exact.astype(old.dtype))
        return total, total if total.dtype == exact.dtype else exact

    def _gradient(
        self, total: Total, like: jax.Array, dtype: np.dtype, idle: jax.Array
    ) -> jax.Array:
        """The gradient of the window so far."""
        if isinstance(total, AccumulatedRows):
            return row_buffer.merged(total, like, dtype, 1 / self._k if self._mean else 1.0, idle)
        if total.dtype == dtype:
            return total
        return notes.attach(total.astype(dtype), notes.Product(total, 1.0))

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


def _without_names_for_rows(node: Tree) -> Tree:
    has_rows = boxes.is_box(node) and len(jax.tree.leaves(node)) > 1
    return boxes.with_fitting_names(node, ()) if has_rows else node
