"""A user's own rule, through `jk.extend` and through the modules that came before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16,
    MODES,
    assert_close,
    assert_equal,
    normal,
    ours,
    step_of,
    train,
    tree,
    wide,
)
from meshes import assert_same_sharding, mesh_of, placed
from offloading import in_memory

import jaxopt_kernels as jk
from jaxopt_kernels.extend import Slot
from jaxopt_kernels.reference import rounding, rules

GRADIENTS = [tree(seed) for seed in range(1, 5)]


class AmsgradState(NamedTuple):
    count: jax.Array
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates


class Amsgrad(NamedTuple):
    learning_rate: float
    weight_decay: float
    b1: float
    t: float

    def step(self, g, p, mu, nu, nu_max):
        mu, nu = self.b1 * mu + (1 - self.b1) * g, 0.999 * nu + 0.001 * g**2
        nu_max = jnp.maximum(nu_max, nu / (1 - 0.999**self.t))
        direction = mu / (1 - self.b1**self.t) / (jnp.sqrt(nu_max) + 1e-8)
        return -self.learning_rate * (direction + self.weight_decay * p), mu, nu, nu_max


@jk.extend.takes_options
def amsgrad(learning_rate, b1=0.9, weight_decay=0.0, mask=None, **options):
    return jk.extend.optimizer(
        lambda step: Amsgrad(step.learning_rate, step.weight_decay, b1, step.number),
        AmsgradState,
        learning_rate,
        slots=[Slot("mu"), Slot("nu", squares=True), Slot("nu_max", squares=True)],
        weight_decay=weight_decay,
        mask=mask,
        **options,
    )


# More slots than a kernel or a stored leaf has, each with a decay and a first value of its own.
SEVEN = {name: (0.9 - i / 10, i - 2.0) for i, name in enumerate("abcdefg")}
SevenState = NamedTuple("SevenState", [(name, optax.Updates) for name in SEVEN])


class Seven(NamedTuple):
    learning_rate: float

    def step(self, g, p, *slots):
        slots = [decay * x + g for x, (decay, _) in zip(slots, SEVEN.values(), strict=True)]
        return -self.learning_rate * sum(slots), *slots


def seven(**options):
    slots = [Slot(name, initial_value=first) for name, (_, first) in SEVEN.items()]
    rule = lambda step: Seven(step.learning_rate)  # noqa: E731
    return jk.extend.optimizer(rule, SevenState, 0.01, slots=slots, **options)


def with_step(function, state_class=optax.TraceState, name="Mine", **keywords):
    kind = type(name, (NamedTuple(name, [("rate", float)]),), {"step": function})
    return jk.extend.optimizer(lambda step: kind(step.learning_rate), state_class, 0.5, **keywords)


def test_schedules_decay_masks_ratios_and_the_clip():
    rate, mask = optax.linear_schedule(0.1, 0.01, 4), {"w": True, "b": False}
    tx = amsgrad(rate, weight_decay=0.3, mask=mask, lr_ratio={"w": 1.0, "b": 0.5})
    theirs = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.scale_by_amsgrad(),
        optax.add_decayed_weights(0.3, mask),
        optax.scale_by_learning_rate(rate),
        optax.masked(optax.scale(0.5), {"w": False, "b": True}),
    )
    got, _ = train(optax.chain(jk.clip_by_global_norm(1.0), tx), tree(0), GRADIENTS)
    assert_close(got, train(theirs, tree(0), GRADIENTS)[0], atol=1e-5)


@pytest.mark.parametrize("wrap", ["MultiSteps", "apply_if_finite"])
def test_inside_wrappers_with_injected_hyperparameters(wrap):
    steps = [*GRADIENTS, tree(5) | {"b": jnp.full(9, jnp.inf)}]
    tx = optax.inject_hyperparams(amsgrad)(0.1, b1=0.8)
    got, _ = train(getattr(jk, wrap)(tx, 2), tree(0), steps)
    want, _ = train(getattr(optax, wrap)(optax.amsgrad(0.1, b1=0.8), 2), tree(0), steps[:-1])
    assert_close(got, want, atol=1e-5)


def large(seed, dtype):
    return {"w": normal(seed, (40, 256), dtype), "b": normal(seed, 8, dtype)}


@pytest.mark.wide
@pytest.mark.parametrize("mode", MODES)
def test_seven_slots_in_every_precision_mode(mode):
    dtype, keywords = MODES[mode]
    params, gradient = large(0, dtype), large(1, dtype)
    got, state = train(seven(**keywords), params, [gradient] * 2)
    g, want = wide(gradient["w"]), wide(params["w"])
    for decay, first in SEVEN.values():
        want -= 0.01 * ((decay * first + g) * (1 + decay) + g)
    # One step of bfloat16, at the size of the weights.
    tolerance = 2**-5 if "rounding" in keywords else 2e-4
    if mode == "int4":  # And in each slot, up to a step of the codes: 4 / 11 of the largest.
        tolerance += 0.01 * 4 / 11 * np.abs(g).max() * sum(decay for decay, _ in SEVEN.values())
    errors = wide(jk.master_params(state, got)["w"]) - want
    assert np.abs(errors).max() < tolerance
    assert abs(errors.mean()) < tolerance / 50


def test_each_slot_has_noise_of_its_own():
    streams = [rounding.noise(jnp.uint32(1), 2, jnp.arange(2**16), stream) for stream in range(9)]
    np.testing.assert_allclose(np.corrcoef(np.array(streams)), np.eye(9), atol=0.02)


@pytest.mark.wide
@pytest.mark.parametrize(
    "keywords", [{}, {"master_weights": True, "state_dtype": "int8"}], ids=["plain", "compact"]
)
def test_seven_slots_offloaded(keywords, offloaded, tmp_path):
    plain, params, steps = seven(**keywords), large(0, BF16), [large(1, BF16)] * 2
    got, state = train(offloaded(plain), params, steps)
    want = train(plain, params, steps)
    assert_equal((got, in_memory(state, want[1], tmp_path)), want)
    assert_equal(jk.master_params(state, got), jk.master_params(want[1], want[0]))


@pytest.mark.costly
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@pytest.mark.version_sensitive
def test_on_a_mesh(kind):
    tx = seven(rounding="stochastic", state_dtype="int8")
    params, gradient = large(0, BF16), large(1, BF16)
    specs = {"w": jax.P("x", "y"), "b": jax.P()}
    sharded = placed([params, gradient], mesh_of((2, 2), kind), [specs, specs])
    got, state = train(tx, sharded[0], sharded[1:])
    assert_same_sharding([got, state[0].g], [sharded[0]] * 2)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_equal((got, state), train(tx, params, [gradient]))


@pytest.mark.parametrize("name", ["Sgd", "Unheard"])
def test_a_rule_runs_on_its_own_tape_whatever_its_name(name):
    tx = with_step(lambda self, g, p: (self.rate * g,), optax.EmptyState, name, backend="native")
    step = jax.jit(step_of(tx), donate_argnums=(0, 1))
    assert jk.explain(step, jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))
    assert step(jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))[0].tolist() == [1.5, 1.5]


def test_a_rule_that_no_tape_can_hold_runs_the_reference():
    def made(**keywords):
        return with_step(lambda self, g, p: (jnp.tanh(g),), optax.EmptyState, "Sgd", **keywords)

    params = jnp.ones(2)
    args = params, made().init(params), 1 * params
    report = jk.explain(jax.jit(step_of(made()), donate_argnums=0), *args)
    assert [(own.kind, own.cause) for own in report.findings] == [
        ("fallback", "the rule Sgd has no kernel, and no tape since it uses `tanh`")
    ]
    assert jk.explain(jax.jit(step_of(made(backend="reference")), donate_argnums=0), *args)
    with pytest.raises(jk.NoKernelError, match="the rule Sgd has no kernel"):
        jax.jit(step_of(made(backend="native")), donate_argnums=0)(*args)
    assert not params.is_deleted()


def test_a_registered_kernel_runs_that_very_class(kernels):
    class Heavy(NamedTuple):
        learning_rate: float
        momentum: float
        nesterov: bool
        step = rules.Momentum.step

    class Heavier(Heavy):
        pass

    def made(kind):
        rule = lambda step: kind(step.learning_rate, 0.9, False)  # noqa: E731
        return jk.extend.optimizer(rule, optax.TraceState, 0.01, backend="native")

    jk.extend.register_kernel(Heavy, "momentum")
    assert_equal(
        train(made(Heavy), tree(0), GRADIENTS), train(ours("momentum"), tree(0), GRADIENTS)
    )
    for rule, name in ((Heavy, "momentum/1"), (Heavier, "tape/")):
        lowered = jax.jit(step_of(made(rule))).lower(tree(0), made(rule).init(tree(0)), tree(1))
        assert f'rule = "{name}' in lowered.as_text()


def test_a_kernel_that_does_not_fit_is_refused():
    for arguments, message in {
        (Seven, "signum"): "no kernel named 'signum', only sgd, momentum",
        (Seven, "adam"): "takes 12 scalars, but Seven has 1",
        (rules.SparseAdagrad, "adagrad"): "has the kernel 'sparseadagrad' already",
        (Seven(0.1), "sgd"): "must be the class of a named tuple",
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            jk.extend.register_kernel(*arguments)

    class Wider(Seven):
        pass

    jk.extend.register_kernel(Wider, "sgd")
    tx = jk.extend.optimizer(lambda step: Wider(0.1), SevenState, 0.1, backend="native")
    with pytest.raises(jk.NoKernelError, match="no kernel, and no tape since it has over 5 slots"):
        train(tx, tree(0), GRADIENTS)


NOT_ELEMENTWISE = {
    "`reduce_sum`": lambda g: g / jnp.linalg.norm(g),
    "`reduce_max`": jax.jit(lambda g: g / g.max()),
    "`cumsum`": lambda g: jnp.cumsum(g, 0),
    "`rev`": lambda g: g[::-1],
    "`sort`": lambda g: jnp.sort(g, 0),
    "`(dynamic_)?slice`": lambda g: g * g[0],
    "`scatter`": lambda g: g.at[(0,) * g.ndim].set(0),
    "`iota`": lambda g: g * jax.lax.broadcasted_iota(float, g.shape, 0),
    "`random_bits`": lambda g: g + jax.random.normal(jax.random.key(0), g.shape),
    "`add`": lambda g: jax.lax.scan(lambda total, x: (total + x,) * 2, 0 * np.ones(g.shape[1:]), g)[
        1
    ],
    "constant array": lambda g: g * np.arange(g.size).reshape(g.shape),
    "depends on the leaf's shape": lambda g: g / g.size,
    "depends on the leaf's": lambda g: jnp.sign(g) if g.ndim == 2 else g,
    "it returned": lambda g: g.mean(),
}


@pytest.mark.parametrize("reason", NOT_ELEMENTWISE)
@pytest.mark.version_sensitive
def test_a_rule_that_is_not_elementwise_is_refused(reason):
    with pytest.raises(ValueError, match=rf"Mine\.step is not elementwise: .*{reason}"):
        with_step(lambda self, g, p, trace: (NOT_ELEMENTWISE[reason](g), trace))


@pytest.mark.version_sensitive
def test_what_is_elementwise_is_not():
    def function(rate, g, trace):
        weight = jnp.sum(jnp.array([1.0, 2.0]) * rate)
        g = jax.lax.cond(weight > 1, jnp.tanh, jax.nn.relu, jnp.clip(g, -1, 1))
        g = jax.lax.fori_loop(0, 2, lambda _, x: jnp.where(x > 0, x / 2, jnp.zeros_like(x)), g)
        return jnp.nan_to_num(jax.nn.softplus(g)) * weight, jnp.hypot(trace, g)

    tx, g = with_step(lambda self, g, p, trace: function(self.rate, g, trace)), normal(0, 9)
    updates, state = tx.update(g, tx.init(g))
    assert_close((updates, state[0].trace), function(0.5, g, jnp.zeros(9)))


@pytest.mark.version_sensitive
def test_a_rule_that_reads_the_parameter_needs_it():
    tx, g = with_step(lambda self, g, p, trace: (g, trace + p)), jnp.ones(2)
    assert tx.update(g, tx.init(g), 3 * g)[1][0].trace.tolist() == [3, 3]
    with pytest.raises(ValueError, match="Mine needs `params`"):
        tx.update(g, tx.init(g))


def echo(self, g, p, trace):
    return g, trace


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_step(lambda self, g, p, trace: g), "must return a tuple of the update and 1"),
        (lambda: with_step(lambda self, g, p: (g,)), "was called with g, p and 1 slots"),
        (lambda: with_step(lambda s, g, p, x: (g if s.rate else p, x)), "choose by them with"),
        (lambda: with_step(echo, dict), "`state_class` must be a named tuple's class"),
        (lambda: with_step(echo, slots=[Slot("mu")]), r"each of the fields \['trace'\]"),
        (lambda: with_step(echo, slots=["trace"]), "must be a list of `Slot`"),
        (lambda: with_step(echo, slots=[Slot("trace", "int8")]), "`dtype` must be a floating"),
        (lambda: with_step(echo, slots=[Slot("trace", None, -1, True)]), "at least 0"),
        (lambda: with_step(echo, slots=[Slot("trace", BF16)], state_dtype="int8"), "only one"),
        (lambda: with_step(echo, mask=True), "`mask` does nothing"),
        (lambda: with_step(echo, master=True), "unexpected keyword argument 'master'"),
        (lambda: jk.extend.optimizer(Seven, SevenState, 0.1), "must be a function that makes"),
        (lambda: jk.extend.optimizer(lambda _: (1,), SevenState, 0.1), "must return a named tuple"),
        (lambda: jk.extend.optimizer(lambda s: Seven(s.number), SevenState, 0.1), "but is None"),
        (lambda: jk.extend.takes_options(lambda rate: None), r"must take `\*\*options`"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_the_released_way_to_add_an_optimizer(backend):
    from jaxopt_kernels import _arguments as check
    from jaxopt_kernels._layout import Slot
    from jaxopt_kernels._optimizer import Optimizer
    from jaxopt_kernels._options import Options

    class Signum(NamedTuple):
        learning_rate: float
        beta: float

        def step(self, g, p, trace):
            trace = (1 - self.beta) * g + self.beta * trace
            return -self.learning_rate * jnp.sign(trace), trace

    decay, params = check.scalar("beta", 0.9, check.FRACTION), jnp.ones(2)
    tx = Optimizer(
        name="signum",
        rule=lambda step: Signum(step.learning_rate, decay),
        state_class=optax.TraceState,
        slots=[Slot("trace")],
        learning_rate=0.25,
        options=Options(backend=backend),
    ).transformation()
    assert train(tx, params, [jnp.array([3.0, -0.5])])[0].tolist() == [0.75, 1.25]
