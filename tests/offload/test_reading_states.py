"""Every function that reads a state gives the same result wherever that state is kept."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import BF16, MODES, ROOT, assert_equal, normal, ours, train, tree
from offloading import in_memory, on_disk

import jaxopt_kernels as jk


def leaves(seed, dtype=BF16):
    shapes = {"w": (40, 130), "b": (3,), "empty": (0, 2)}
    return {name: normal(seed, shape, dtype) for name, shape in shapes.items()} | {
        "f": normal(seed, 5)
    }


@pytest.mark.version_sensitive
def test_the_master_of_a_bare_array(offloaded):
    ones = jnp.ones(1, BF16)
    params, state = train(offloaded(jk.sgd(1e-3, master_weights=True)), ones, [ones])
    assert jk.master_params(state, params) == np.float32(0.999)


@pytest.mark.costly
@pytest.mark.wide
@pytest.mark.parametrize("mode", ["master", "truncated_master", "float16_master", "int8"])
def test_masters(mode, offloaded):
    dtype, keywords = MODES[mode]
    plain = ours("adamw", **keywords)
    for steps in ([], [leaves(1, dtype)]):
        got, want = (
            jk.master_params(*reversed(train(jk.apply_if_finite(tx, 3), leaves(0, dtype), steps)))
            for tx in (offloaded(plain), plain)
        )
        assert_equal(got, want)
        assert {x.sharding.memory_kind for x in got.values()} == {"device"}


@pytest.mark.version_sensitive
def test_masters_of_a_partition_in_three_places(tmp_path):
    plain, labels = ours("momentum", master_weights=True), {"w": 0, "b": 1, "empty": 1, "f": 2}
    parts = dict(enumerate([on_disk(tmp_path, plain), jk.offload(plain), plain]))
    params, state = train(optax.partition(parts, labels), leaves(0), [leaves(1)])
    want = train(plain, leaves(0), [leaves(1)])
    assert_equal(jk.master_params(state, params), jk.master_params(want[1], want[0]))


@pytest.mark.costly
def test_masters_under_nnx(offloaded, nnx):
    def masters(tx):
        model = nnx.Linear(8, 4, param_dtype=BF16, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(jnp.ones(8)).sum())(m)))
        step(model, optimizer)
        return jk.master_params(optimizer.opt_state, nnx.state(model, nnx.Param))

    plain = ours("adam", learning_rate=1e-4, master_weights=True)
    assert_equal(masters(offloaded(plain)), masters(plain))


@pytest.mark.version_sensitive
def test_under_jit_only_masters_on_disk_are_refused(tmp_path):
    plain, read = ours("adam", master_weights=True), jax.jit(jk.master_params)
    params, state = train(jk.offload(plain), leaves(0), [leaves(1)])
    assert_equal(read(state, params), jk.master_params(state, params))
    no_masters = on_disk(tmp_path / "a", ours("adam", state_dtype="int8")).init(params)
    assert_equal(read(no_masters, params), optax.tree.cast(params, jnp.float32))
    with pytest.raises(TypeError, match="outside `jit`"):
        read(on_disk(tmp_path / "b", plain).init(params), params)


@pytest.mark.costly
def test_a_state_converts_from_and_to_any_place(offloaded, tmp_path):
    def chained(tx):
        return optax.chain(jk.clip_by_global_norm(1.0), tx)

    old = ours("adamw", master_weights=True)
    new = ours("adamw", master_weights=True, state_dtype="int8")
    params, state = train(chained(old), leaves(0), [leaves(1)])
    want = jk.convert_state(state, chained(new).init(params))

    _, state = train(chained(offloaded(old)), leaves(0), [leaves(1)])
    assert_equal(jk.convert_state(state, jax.eval_shape(chained(new).init, params)), want)
    for target in (chained(on_disk(tmp_path / "new", new)), chained(jk.offload(new))):
        got = jk.convert_state(state, like := target.init(params))
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(like), strict=True):
            assert a.sharding.memory_kind == b.sharding.memory_kind
        assert_equal(in_memory(got, want, tmp_path), want)
        steps = [leaves(2)]
        assert_equal(
            train(target, params, steps, got)[0], train(chained(new), params, steps, want)[0]
        )


def test_another_model_of_the_same_shapes_spoils_no_checkpoint(tmp_path):
    plain = ours("adam")
    tx, renamed = on_disk(tmp_path, plain), dict(zip("yx", tree(0).values(), strict=True))
    _, state = train(tx, tree(0), [tree(1)])
    _, want = train(plain, tree(0), [tree(1)])
    for disturb in (
        lambda: jax.eval_shape(tx.init, renamed),
        lambda: jax.eval_shape(tx.update, renamed, jax.eval_shape(tx.init, renamed)),
        lambda: tx.init(renamed),
    ):
        disturb()
        assert_equal(in_memory(state, want, tmp_path), want)


Attention = collections.namedtuple("Attention", "query value")


def test_an_attribute_named_value_is_in_messages_and_older_checkpoints_open(tmp_path):
    params = Attention(jnp.ones(2), jnp.full(3, 2.0))
    jk.save_offloaded(tmp_path / "saved.jk", {"attention": params})
    with pytest.raises(ValueError, match=r"has attention/value as float32\[3\]"):
        jk.restore_offloaded(tmp_path / "saved.jk", {"attention": params._replace(value=1.0)})

    # Its stored names are "query" and "".
    stored = ROOT / "tests" / "data" / "offload" / "attribute_named_value.jk"
    assert_equal(jk.restore_offloaded(stored, optax.tree.zeros_like(params)), params)
