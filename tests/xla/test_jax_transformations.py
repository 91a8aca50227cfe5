"""The optimizers under JAX's transformations, each against Optax under the same."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    Program,
    assert_close,
    assert_equal,
    normal,
    ours,
    run_python,
    step_of,
    theirs,
    train,
    tree,
)

import jaxopt_kernels as jk

pytestmark = pytest.mark.version_sensitive


def clipped(backend="native"):
    return optax.chain(jk.clip_by_global_norm(1.0, backend=backend), ours("adamw", backend))


OPTAX = optax.chain(optax.clip_by_global_norm(1.0), theirs("adamw"))


def stacked(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def one_step(tx):
    return lambda params, gradients: step_of(tx)(params, tx.init(params), gradients)


def test_eager_and_with_jit_disabled():
    want = train(OPTAX, tree(0), [tree(1), tree(2)])
    assert_close(train(clipped(), tree(0), [tree(1), tree(2)], transform=lambda step: step), want)
    with jax.disable_jit():
        assert_close(train(clipped(), tree(0), [tree(1), tree(2)]), want)


def test_debug_nans_finds_a_nan():
    tx, infinite = ours("adam"), jnp.full(2, np.inf)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        tx.update(infinite, tx.init(infinite))


def scanned(tx, params, gradients):
    def body(carry, gradient):
        return step_of(tx)(*carry, gradient), None

    return jax.lax.scan(body, (params, tx.init(params)), gradients)[0]


def test_scan():
    gradients = stacked(*map(tree, range(1, 6)))
    assert_close(scanned(clipped(), tree(0), gradients), scanned(OPTAX, tree(0), gradients))


def test_scan_with_gradients_wider_than_the_parameters():
    gradients = [tree(1), tree(2)]
    got = scanned(clipped(), tree(0, BF16), stacked(*gradients))
    assert_equal(got, train(clipped(), tree(0, BF16), gradients))


@pytest.mark.parametrize("taken", [True, False])
def test_cond(taken):
    def run(tx):
        operands = tree(0), tx.init(tree(0)), tree(1)
        return jax.lax.cond(taken, step_of(tx), lambda params, state, _: (params, state), *operands)

    assert_close(run(clipped()), run(OPTAX))


@pytest.mark.parametrize("backend", ["native", "auto"])
@pytest.mark.parametrize("inner", [jax.jit, lambda step: step], ids=["jit", "plain"])
def test_vmap_over_an_ensemble(backend, inner):
    params, gradients = stacked(tree(0), tree(1), tree(2)), stacked(tree(3), tree(4), tree(5))

    def run(tx):
        return jax.jit(jax.vmap(inner(step_of(tx))))(params, jax.vmap(tx.init)(params), gradients)

    assert_close(run(clipped(backend)), run(OPTAX))


def test_vmap_over_gradients_alone_is_one_call():
    gradients = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), stacked(tree(1), tree(2)))
    got, want = (jax.jit(jax.vmap(one_step(make("adamw")), (None, -1))) for make in (ours, theirs))
    assert_close(got(tree(0), gradients), want(tree(0), gradients))
    program = Program(got, tree(0), gradients)
    assert len(program.calls("each_member")) == 1
    assert "while(" not in program.text


def test_vmap_over_learning_rates():
    def run(library):
        sweep = jax.vmap(lambda rate: one_step(library.adamw(rate))(tree(0), tree(1)))
        return sweep(jnp.array([0.1, 0.01, 0.0]))

    assert_close(run(jk), run(optax))


@pytest.mark.wide
@pytest.mark.parametrize("inner", [jax.jit, jax.checkpoint, lambda step: step])
def test_grad_through_steps(inner):
    def loss(library, params, rate, decay):
        tx = optax.chain(library.clip_by_global_norm(1.0), library.adamw(rate, weight_decay=decay))
        state = tx.init(params)
        for _ in range(2):
            params, state = inner(step_of(tx))(params, state, jnp.sin(params))
        return jnp.sum(params**2)

    def gradients(library):
        return jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)(library, normal(0, 9), 0.1, 0.0)

    assert_close(gradients(jk), gradients(optax), rtol=1e-4)


@pytest.mark.costly
def test_grad_of_the_rate_where_a_gradient_is_zero():
    def loss(library, rate):
        tx = optax.chain(library.clip_by_global_norm(1.0), library.adam(rate))
        return one_step(tx)(jnp.ones(2), jnp.array([0.0, 0.5]))[0].sum()

    assert_close(*(jax.grad(loss, 1)(library, 0.1) for library in (jk, optax)))


def test_native_refuses_to_be_differentiated():
    with pytest.raises(jk.NoKernelError, match="differentiated"):
        jax.grad(lambda p: one_step(ours("sgd"))(p, p)[0].sum())(jnp.ones(2))


@pytest.mark.wide
@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.vmap,
        lambda f: jax.jit(jax.vmap(f)),
        lambda f: jax.vmap(jax.jit(f)),
        lambda f: jax.jit(jax.grad(lambda x: f(x).sum())),
        lambda f: jax.jit(
            jax.shard_map(
                f,
                mesh=jax.sharding.Mesh(jax.devices("cpu"), "x"),
                in_specs=jax.P("x"),
                out_specs=jax.P("x"),
            )
        ),
    ],
    ids=["jit", "vmap", "jit_vmap", "vmap_jit", "grad", "shard_map"],
)
def test_no_tracer_leaks(transform):
    x = np.asarray(normal(0, (4, 3)))
    with jax.checking_leaks():
        got = transform(lambda p: one_step(clipped("auto"))(p, p * p)[0])(x)
    assert_close(got, transform(lambda p: one_step(OPTAX)(p, p * p)[0])(x))


@pytest.mark.parametrize("backend", ["auto", "native"])
@pytest.mark.parametrize("polymorphic", [False, True])
def test_export(backend, polymorphic):
    step = jax.jit(lambda p, g: one_step(clipped(backend))(p, g)[0])
    shape = jax.export.symbolic_shape("n, 9") if polymorphic else (37, 9)
    checks = jk.export_checks() if backend == "native" else ()
    exported = jax.export.export(step, disabled_checks=checks)(
        *[jax.ShapeDtypeStruct(shape, "f")] * 2
    )
    assert ("@jaxopt_kernels_" in exported.mlir_module()) == (backend == "native")
    args = tree(0)["w"], tree(1)["w"]
    assert_close(jax.export.deserialize(exported.serialize()).call(*args), step(*args))


def test_a_platform_without_kernels_gets_the_reference():
    def lowered(backend):
        return (
            jax.jit(one_step(clipped(backend)))
            .trace(tree(0), tree(1))
            .lower(lowering_platforms=("tpu",))
        )

    assert "custom_call" not in lowered("auto").as_text()
    with pytest.raises(jk.NoKernelError, match="tpu"):
        lowered("native")


@pytest.mark.costly
def test_persistent_compilation_cache(tmp_path):
    code = """
import jax, numpy as np
from helpers import ours, train
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
got, _ = train(ours("adamw"), np.ones(3, "f"), [np.ones(3, "f")])
print(got, "/jax/compilation_cache/cache_misses" in events)
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run_python("-c", code, **cache).stdout for _ in range(2))
    assert first.endswith("True\n")
    assert second == first.replace("True", "False")
