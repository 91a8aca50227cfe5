"""A donated argument's memory goes to its own new value, in whatever order the results come."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import Program, assert_equal, normal, step_of
from meshes import mesh_of, placed

import jaxopt_kernels as jk
from jaxopt_kernels._xla import entry

pytestmark = pytest.mark.version_sensitive
SIZE = 64 * 128


def arguments(tx):
    params, gradients = ([normal([seed, i], (64, 128)) for i in range(3)] for seed in (0, 1))
    return params, jax.tree.map(jnp.copy, tx.init(params)), gradients


def state_first(step):
    return lambda *args: step(*args)[::-1]


def twice(step):
    return lambda params, state, gradients: step(*step(params, state, gradients), gradients)


@pytest.mark.parametrize(
    ("donated", "wrap"),
    [
        ((1,), lambda step: step),
        ((0,), state_first),
        ((0, 1), state_first),
        ((0, 1), lambda step: state_first(twice(jax.jit(step)))),
    ],
    ids=["only the state", "only the parameters", "reversed", "two steps"],
)
def test_nothing_is_copied(donated, wrap):
    tx = optax.chain(jk.clip_by_global_norm(1.0), jk.adamw(0.1))
    want = jax.jit(wrap(step_of(tx)))(*arguments(tx))
    program = Program(jax.jit(wrap(step_of(tx)), donate_argnums=donated), *arguments(tx))
    assert program.copies(SIZE) == []
    assert_equal(program.compiled(*arguments(tx)), want)


def test_results_that_are_split_differently_keep_their_arguments():
    tx, mesh = jk.sgd(0.1, momentum=0.9), mesh_of()
    params, state, gradients = arguments(tx)
    want = jax.jit(state_first(step_of(tx)))(params, state, gradients)
    params, state, gradients = placed(arguments(tx), mesh, jax.P("x"))
    results = [jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P(None, "x"))]
    step = jax.jit(state_first(step_of(tx)), donate_argnums=0, out_shardings=tuple(results))
    assert_equal(step(params, state, gradients), want)


def test_an_argument_that_is_also_returned_keeps_its_memory(monkeypatch):
    tx = jk.adam(0.1)

    def step(params, state, gradients):
        return params, *state_first(step_of(tx))(params, state, gradients)

    program = Program(jax.jit(step, donate_argnums=0), *arguments(tx))
    assert_equal(program.compiled(*arguments(tx)), jax.jit(step)(*arguments(tx)))
    for i in range(3):
        assert f"{{{i}}}: ({i}, {{}}, may-alias)" in program.text  # Result i is in argument i.

    # The kernel needs a copy of each parameter to overwrite. How XLA gets it depends on its version.
    monkeypatch.setattr(entry, "donate_to_successors", lambda *_: None)
    as_jax_pairs_them = Program(jax.jit(lambda *x: step(*x), donate_argnums=0), *arguments(tx))
    assert program.copies(SIZE) == as_jax_pairs_them.copies(SIZE)
