"""A revision binds recorded calls again, so nothing that the user does around it changes a value."""

import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BF16, F16, ROOT, Program, assert_close, normal, step_of, train
from jax import P
from meshes import mesh_of

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive
SIZE = 64 * 128
MAKERS = {"ours": jk.adam, "fused": lambda rate: jk.fuse(optax.adam(rate))}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def leaves(seed, dtype=jnp.float32):
    return {"w": normal([seed, 0], (64, 128), dtype), "b": normal([seed, 1], 9, dtype)}


def assert_as_optax(step_with, tx, other, params=None):
    params = leaves(0) if params is None else params
    gradients = jax.tree.map(jnp.cos, params)
    got, want = (jax.jit(step_with(x))(params, x.init(params), gradients) for x in (tx, other))
    assert_close(got, want)


def donated(step, tx, params):
    return jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params), params


@each_maker
@pytest.mark.parametrize("changed", ["gradients", "state", "new state", "updates"])
def test_a_container_that_changes_after_update(changed, make):
    def step_with(tx):
        def step(params, state, gradients):
            updates, new = tx.update(gradients, state)
            trees = {"gradients": gradients, "state": state[0].mu, "new state": new[0].mu}
            (trees | {"updates": updates})[changed]["w"] = jnp.abs(gradients["w"])
            return optax.apply_updates(params, updates), new, state, gradients

        return step

    assert_as_optax(step_with, make(0.1), optax.adam(0.1))


@each_maker
def test_parameters_that_are_added_to_in_place(make):
    def step_with(inner):
        def step(params, state, gradients):
            updates, (state, _) = optax.chain(inner, optax.scale(0.5)).update(
                gradients, (state, optax.EmptyState()), params
            )
            for name in params:
                params[name] += updates[name]
            return params, state

        return step

    assert_as_optax(step_with, make(0.1), optax.adam(0.1))
    assert jk.explain(*donated(step_with(tx := make(0.1)), tx, leaves(0)))


def without_params(tx):
    return step_of(optax.GradientTransformation(tx.init, lambda g, state, _: tx.update(g, state)))


def test_a_fused_transformation_gets_only_the_parameters_that_it_was_given():
    def decayed(gradients, params):
        return gradients if params is None else optax.tree.add_scale(gradients, 0.5, params)

    tx = optax.stateless(decayed)
    assert_as_optax(without_params, jk.fuse(tx), tx)
    assert jk.explain(*donated(without_params(jk.fuse(tx)), tx, leaves(0)))


def test_the_users_python_and_callbacks_run_once():
    seen = []

    def schedule(count):
        seen.append("traced")
        jax.debug.callback(lambda: seen.append("ran"))
        return 0.1

    for tx in (jk.sgd(schedule), jk.fuse(optax.sgd(schedule))):
        seen.clear()
        step = jax.jit(without_params(optax.chain(tx, optax.scale(0.5))))
        jax.block_until_ready(step(leaves(0), (tx.init(leaves(0)), ()), leaves(1)))
        jax.effects_barrier()
        assert seen == ["traced", "ran"]


def test_a_callback_on_the_old_parameters_runs_once():
    tx, seen = jk.adam(0.1), []

    def total(w):
        seen.append(w.shape)
        return w.sum()

    def step(params, state, gradients):
        logged = jax.pure_callback(total, jax.ShapeDtypeStruct((), jnp.float32), params["w"])
        return step_of(tx)(params, state, gradients), logged

    jax.block_until_ready(jax.jit(step)(leaves(0), tx.init(leaves(0)), leaves(1)))
    assert seen == [(64, 128)]


@each_maker
@pytest.mark.parametrize("factor", [jnp.int32(100_000), F16(1e-4), BF16(1.01)], ids=str)
def test_factors_are_multiplied_in_float32(factor, make):
    def moved(tx):
        def step(params, k):
            return params + tx.update(params - 1, tx.init(params), params)[0] * k * k

        return jax.jit(step)(jnp.zeros(2), factor)

    assert_close(moved(make(1.0)), moved(optax.adam(1.0)), rtol=2e-5, atol=0)


@each_maker
def test_a_factor_that_varies_over_a_shard_map_leaves_the_state_unvaried(make):
    def step_with(tx):
        @jax.shard_map(mesh=mesh_of(), in_specs=P(), out_specs=(P("x"), P()))
        def step(params, state, gradients):
            updates, state = tx.update(gradients, state, params)
            factor = jax.lax.axis_index("x")
            return optax.apply_updates(params, optax.tree.scale(factor, updates)), state

        return step

    assert_as_optax(step_with, make(0.1), optax.adam(0.1))


def test_a_leaf_that_stays_in_xla_leaves_the_others_in_place():
    tx, params = jk.fuse(optax.adam(0.1)), leaves(0) | {"scale": jnp.float32(2)}
    assert_as_optax(without_params, tx, optax.adam(0.1), params)
    assert jk.explain(*donated(without_params(tx), tx, params))


def in_while_loop(step):
    def steps(params, state, gradients):
        count = (gradients["b"][0] < 99) * 2
        return jax.lax.fori_loop(0, count, lambda _, x: step(*x, gradients), (params, state))

    return steps


def unrolled(step, count=2):
    def steps(params, state, gradients):
        for _ in range(count):
            params, state = step(params, state, gradients)
        return params, state

    return steps


@pytest.mark.parametrize("inner", [lambda step: step, jax.jit], ids=["plain", "inner jit"])
@pytest.mark.parametrize(("repeat", "calls"), [(in_while_loop, 1), (unrolled, 2)])
def test_repeated_steps_are_in_place(repeat, calls, inner):
    tx, other = (optax.chain(x.adamw(0.1), optax.scale(0.5)) for x in (jk, optax))
    assert_as_optax(lambda tx: repeat(inner(step_of(tx))), tx, other)
    program = Program(*(args := donated(repeat(inner(step_of(tx))), tx, leaves(0))))
    assert (len(program.calls("dense_step")), program.calls("measured_step")) == (calls, [])
    assert program.temporary_bytes < SIZE
    assert jk.explain(*args)


def test_a_table_in_a_while_loop_has_no_dense_gradient():
    tx, table = jk.rowwise_adagrad(0.1), {"b": normal(0, 9), "w": normal(1, (999, 8))}

    def step(table, state, _):
        gradients = {k: jk.sparse_gradient(x, [1], x[:1]) for k, x in table.items()}
        return step_of(tx)(table, state, gradients)

    assert Program(*donated(in_while_loop(step), tx, table)).temporary_bytes < 999 * 8


def lines_run_while_lowering(step, *args):
    """Of this package's Python: a measure of work that is the same on every machine."""
    count, package = 0, str(ROOT / "jaxopt_kernels")

    def counted(frame, event, _):
        nonlocal count
        count += 1
        return counted

    def entered(frame, event, argument):
        # A partition gives each optimizer the whole tree, so walking trees is not linear in Optax either.
        name = frame.f_code.co_filename
        return (
            counted if name.startswith(package) and "_common" not in name[len(package) :] else None
        )

    previous = sys.gettrace()
    sys.settrace(entered)
    try:
        jax.jit(step, donate_argnums=(0, 1)).lower(*args)
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.costly
@pytest.mark.parametrize("shape", ["unrolled", "partition"])
def test_lowering_is_linear_in_the_number_of_steps(shape):
    def work(count):
        tx, params = optax.chain(jk.adamw(0.1), optax.scale(0.5)), leaves(0)
        step = unrolled(step_of(tx), count)
        if shape == "partition":
            params = dict.fromkeys(range(count), params)
            tx = optax.partition(dict.fromkeys(params, jk.adamw(0.1)), {i: i for i in params})
            step = step_of(optax.with_extra_args_support(tx))
        return lines_run_while_lowering(step, params, jax.eval_shape(tx.init, params), params)

    few, some, many = map(work, (1, 8, 32))
    assert few < some < many < 4.1 * some


def test_a_constraint_that_names_another_mesh():
    devices, auto = jax.devices("cpu"), (jax.sharding.AxisType.Auto,)
    data, model = (jax.make_mesh((4,), (name,), auto, devices=devices) for name in ("x", "model"))

    def after(tx):
        def step(params):
            params = jax.lax.with_sharding_constraint(params, jax.NamedSharding(model, P("model")))
            return train(tx, params, [params], transform=lambda step: step)

        return jax.jit(step)(jax.device_put(normal(0, (8, 8)), jax.NamedSharding(data, P("x"))))

    assert_close(*(after(optax.chain(x.clip_by_global_norm(1), x.adam(0.1))) for x in (jk, optax)))
