"""`jk.explain` agrees with the compiled program, and each mend that it gives works."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import BF16, Program, assert_equal, row_step_of, run_python, step_of
from jax.sharding import AxisType
from meshes import mesh_of, placed

import jaxopt_kernels as jk
from jaxopt_kernels._xla import copies, native

pytestmark = pytest.mark.version_sensitive

SHAPE = (64, 128)
SIZE = 64 * 128
ON_GPU = jax.default_backend() == "gpu"


def params_of(dtype=jnp.float32):
    return {"b": jnp.ones(128, dtype), "w": jnp.ones(SHAPE, dtype)}


def explained(tx, params=None, wrap=lambda step: step, donated=(0, 1)):
    params = params_of() if params is None else params
    step = jax.jit(wrap(step_of(tx)), donate_argnums=donated)
    return jk.explain(step, params, tx.init(params), jax.tree.map(jnp.ones_like, params))


def kinds(report):
    return {finding.kind for finding in report.findings}


def finding(report, kind):
    (found,) = [own for own in report.findings if own.kind == kind]
    assert not report.ok
    assert found.mend
    return found


def test_a_good_step():
    report = explained(optax.chain(jk.clip_by_global_norm(1.0), jk.adamw(0.1)))
    where = ("cuda", None) if ON_GPU else ("cpu", native.cpu.active_instruction_set())
    group = jk.Group("adam", *where, True, False, "device", 8 * (SIZE + 128), ("b", "w"))
    assert report == jk.Report((group,), ())
    assert report
    steps, memory = str(report).splitlines()
    assert steps.endswith("in place, dense gradient, 66,560 bytes of state on the device: b, w")
    assert "bytes: 33,280 of weights, 66,560 of state" in memory


def test_nothing_runs_or_is_donated_and_a_cached_step_is_explained_too():
    tx, params = jk.lion(0.1), params_of()
    step, state = jax.jit(step_of(tx), donate_argnums=(0, 1)), tx.init(params)
    first = jk.explain(step, params, state, gradients=params_of())
    assert_equal(params, params_of())
    assert jk.explain(step, *step(params, state, params_of()), gradients=params_of()) == first


def test_shapes_are_enough_and_a_thousand_leaves_print_briefly():
    tx, params = jk.sgd(0.1), [jax.ShapeDtypeStruct((4,), BF16)] * 1000
    step = jax.jit(step_of(tx), donate_argnums=0)
    assert ": 0, 1, 2 and 997 more\n" in str(jk.explain(step, params, tx.init(params), params))


def test_groups_follow_rules_and_precision():
    parts = {"w": jk.adamw(0.1, state_dtype="int8"), "b": jk.lion(0.1)}
    report = explained(optax.partition(parts, {"w": "w", "b": "b"}))
    assert report.ok
    assert {(g.rule, g.leaves, g.state_bytes) for g in report.groups} == {
        ("adam", ("w",), 2 * (SIZE + 4 * 64)),
        ("lion", ("b",), 4 * 128),
    }


@pytest.mark.parametrize("wrapper", [jk.MultiSteps, jk.apply_if_finite])
def test_our_wrappers_are_good(wrapper):
    assert explained(wrapper(jk.adamw(0.1), 3))


@pytest.mark.parametrize("wrapper", [optax.MultiSteps, optax.apply_if_finite])
def test_optaxs_wrappers_cost_a_second_pass(wrapper):
    report = explained(wrapper(jk.adamw(0.1), 3))
    assert f"jk.{wrapper.__name__}" in finding(report, "second pass").mend
    assert not any(group.in_place for group in report.groups)


def scanned(step):
    return lambda p, s, g: jax.lax.scan(lambda c, _: (step(*c, g), None), (p, s), length=3)[0]


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit, scanned], ids=["", "jit", "scan"])
@pytest.mark.parametrize("donated", [(), (0,), (1,)])
def test_missing_donation(donated, wrap):
    report = explained(jk.adamw(0.1), wrap=wrap, donated=donated)
    assert "donate_argnums" in finding(report, "donation").mend
    assert not next(group for group in report.groups if "w" in group.leaves).in_place
    assert explained(jk.adamw(0.1), wrap=wrap)


@pytest.mark.parametrize("old", [True, False])
def test_a_copy_for_a_reader_of_the_old_parameters(old):
    def logging(step):
        def logged(params, state, gradients):
            new, state = step(params, state, gradients)
            return new, state, optax.tree.vdot(new, params if old else new)

        return logged

    tx, params = jk.adamw(0.1, backend="native"), params_of()
    report = explained(tx, wrap=logging)
    step = jax.jit(logging(step_of(tx)), donate_argnums=(0, 1))
    assert bool(Program(step, params, tx.init(params), params).copies(SIZE)) == old
    assert kinds(report) == ({"copy"} if old else set())
    if old:
        assert "params['w']" in finding(report, "copy").subjects


def test_logging_the_updates():
    tx, params = jk.adam(0.1), params_of()

    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(updates)

    report = jk.explain(jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params), params)
    assert "read as well" in finding(report, "second pass").cause


def test_forgotten_params():
    tx, params = jk.adam(0.1), params_of()
    report = jk.explain(jax.jit(tx.update, donate_argnums=1), params, tx.init(params))
    assert "no `params`" in finding(report, "second pass").cause


@pytest.mark.filterwarnings("ignore:.*whole step")
@pytest.mark.parametrize("keywords", [{}, {"master_weights": True}, {"rounding": "stochastic"}])
def test_a_later_transformation(keywords):
    report = explained(optax.chain(jk.adamw(0.1, **keywords), optax.ema(0.9)), params_of(BF16))
    assert "last transformation" in finding(report, "second pass").mend
    assert ("rounding" in kinds(report)) == bool(keywords)


@pytest.mark.parametrize("inner", [jax.jit, lambda step: step])
def test_vmap(inner):
    tx = jk.sgd(0.1, 0.9, backend="native")
    assert explained(tx, params_of()["w"], lambda step: jax.vmap(inner(step)))


def test_a_dtype_without_a_kernel():
    report = explained(jk.adam(0.1), params_of() | {"z": jnp.ones(3, jnp.complex64)})
    assert {g.leaves: g.backend == "reference" for g in report.groups} == {
        ("b", "w"): False,
        ("z",): True,
    }
    found = finding(report, "fallback")
    assert "complex64" in found.cause
    assert found.subjects == ("z",)


def test_the_reference_on_request_is_no_finding():
    report = explained(jk.adam(0.1, backend="reference"))
    assert [(g.backend, g.instruction_set) for g in report.groups] == [("reference", None)]
    assert "fallback" not in kinds(report)


def test_differentiation():
    tx, params = jk.adam(0.1), params_of()
    meta = jax.grad(lambda g: step_of(tx)(params, tx.init(params), g)[0]["w"].sum())
    assert "differentiated" in finding(jk.explain(jax.jit(meta), params), "fallback").cause


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_meshes(kind):
    report = explained(jk.adamw(0.1), placed(params_of(), mesh_of(kind=kind), jax.P("x")))
    assert sum(group.state_bytes for group in report.groups) == 8 * (SIZE + 128)
    assert report


def test_sparse_and_dense_gradients():
    tx, table = jk.rowwise_adagrad(0.1), jnp.ones(SHAPE)
    step = jax.jit(row_step_of(tx), donate_argnums=(0, 1))
    report = jk.explain(step, table, tx.init(table), (jnp.arange(3), table[:3]))
    assert report
    assert [(g.sparse, g.state_bytes) for g in report.groups] == [(True, 4 * 64)]

    with pytest.warns(jk.DenseGradientWarning):
        report = explained(tx, table)
    assert "jk.value_and_grad" in finding(report, "dense gradient").mend
    assert not report.groups[0].sparse


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_offload(tier, tmp_path):
    report = explained(jk.offload(jk.adam(0.1), tmp_path if tier == "disk" else None))
    assert report
    assert [(g.state_in, g.state_bytes) for g in report.groups] == [(tier, 8 * (SIZE + 128))]


def test_a_linen_step():
    model, x = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64)]), jnp.ones((64, 64))
    params = model.init(jax.random.key(0), x)["params"]

    def step(state):
        loss = jax.grad(lambda params: model.apply({"params": params}, x).var())
        return state.apply_gradients(grads=loss(state.params))

    state = TrainState.create(apply_fn=None, params=params, tx=jk.adamw(0.1))
    report = jk.explain(jax.jit(step, donate_argnums=0), state)
    assert report
    assert "layers_0/kernel" in report.groups[0].leaves


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_an_nnx_step(donated, nnx):
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))

    @nnx.jit(donate_argnums=donated)
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).var())(model))

    optimizer = nnx.Optimizer(model, jk.adamw(0.1), wrt=nnx.Param)
    report = jk.explain(step, model, optimizer, jnp.ones((2, 64)))
    assert kinds(report) == (set() if donated else {"donation"})
    assert report.groups[0].leaves == ("bias", "kernel")


def test_a_step_without_our_optimizers_is_not_ok():
    report = explained(optax.adam(0.1))
    assert not report
    assert "No optimizer" in str(report)


def test_a_function_that_is_not_jitted_is_an_error():
    with pytest.raises(TypeError, match=r"from `jax\.jit` or `nnx\.jit`"):
        jk.explain(step_of(jk.adam(0.1)))


def test_a_leaf_is_named_with_an_attribute_called_value_but_without_flaxs_variables(nnx):
    model = nnx.MultiHeadAttention(1, 4, use_bias=False, decode=False, rngs=nnx.Rngs(0))
    tx, names = jk.sgd(0.1), ["key/kernel", "out/kernel", "query/kernel", "value/kernel"]
    for params in (model, nnx.state(model, nnx.Param)):
        (group,) = jk.explain(jax.jit(tx.update), params, tx.init(params)).groups
        assert list(group.leaves) == names


@pytest.mark.parametrize("pattern", ["_COMPUTATION", "_INSTRUCTION", "_ARRAY"])
def test_a_program_that_cannot_be_read_is_not_called_in_place(pattern, monkeypatch):
    tx, params = jk.adam(0.1), jnp.ones(8)
    args = jax.jit(step_of(tx), donate_argnums=(0, 1)), params, tx.init(params), params
    assert jk.explain(*args)
    monkeypatch.setattr(copies, pattern, re.compile("(?!)"))
    report = jk.explain(*args)
    assert [finding.kind for finding in report.findings] == ["unknown"]
    assert not report.groups[0].in_place


def test_advice_leaves_out_the_wrappers_that_the_step_uses():
    tx = optax.chain(jk.adamw(0.1), optax.clip(1.0))
    mend = finding(explained(jk.MultiSteps(tx, 2)), "second pass").mend
    assert "jk.MultiSteps" not in mend
    assert "jk.apply_if_finite" in mend
    mend = finding(explained(jk.MultiSteps(jk.apply_if_finite(tx, 2), 2)), "second pass").mend
    assert "jk." not in mend


@pytest.mark.parametrize(("donated", "missing"), [((1,), "parameters"), ((0,), "state")])
def test_advice_names_only_what_is_not_donated(donated, missing):
    report = explained(jk.adamw(0.1), donated=donated)
    assert kinds(report) == {"donation"}
    assert f"list the {missing} in the" in finding(report, "donation").mend


class TestWithoutTheJit:
    @pytest.mark.parametrize(("donate", "found"), [("all", set()), ("none", {"donation"})])
    def test_a_step_that_equinox_has_compiled_already(self, donate, found):
        tx = optax.chain(jk.clip_by_global_norm(1.0), jk.adamw(0.1))
        step = eqx.filter_jit(step_of(tx), donate=donate)

        def run():
            return step(params_of(), tx.init(params_of()), params_of())

        want = run()
        for _ in range(2):
            with jk.explaining() as report:
                assert_equal(run(), want)
            assert kinds(report()) == found
            assert report().groups == explained(tx, donated=(0, 1) * (donate == "all")).groups
        assert not report().saw_compiled_program
        assert "leaves out the peak of memory" in str(report())

    @pytest.mark.parametrize(("donated", "found"), [((0, 1), set()), ((), {"donation"})])
    @pytest.mark.parametrize("control", ["scan", "fori_loop", "cond"])
    def test_a_step_inside_control_flow(self, control, donated, found):
        step = step_of(tx := jk.adamw(0.1))

        def outer(params, state, gradients, count):
            def once(carry):
                return step(*carry, gradients)

            if control == "cond":
                return jax.lax.cond(count > 0, once, lambda carry: carry, (params, state))
            times = count if control == "fori_loop" else 3
            return jax.lax.fori_loop(0, times, lambda _, carry: once(carry), (params, state))

        with jk.explaining() as report:
            jax.jit(outer, donate_argnums=donated)(
                params_of(), tx.init(params_of()), params_of(), 3
            )
        assert kinds(report()) == found
        assert all(group.in_place == bool(donated) for group in report().groups)

    def test_it_sees_nothing_after_its_block(self):
        with jk.explaining() as report:
            pass
        explained(jk.lion(0.1))
        assert not report().groups

    def test_leaves_that_fuse_leaves_to_xla(self):
        tx, params = jk.fuse(optax.sm3(0.1)), params_of()
        with jk.explaining() as report:
            jax.jit(step_of(tx))(params, tx.init(params), params)
        assert kinds(report()) == {"left to XLA"}

    def test_the_environment_variable(self):
        code = """if True:
            import jax, jaxopt_kernels as jk
            tx, params = jk.lion(0.1), {"w": jax.numpy.ones(8)}
            for _ in range(2):
                jax.jit(lambda *args: tx.update(*args))(params, tx.init(params), params)
        """
        errors = run_python("-c", code, JAXOPT_KERNELS_EXPLAIN="1").stderr
        assert errors.count("lion on ") == errors.count("donation: w") == 1
