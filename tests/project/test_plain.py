"""`JAXOPT_KERNELS_PLAIN=1` rules out the kernels and the shortcuts, and changes no result."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BF16, Program, assert_close, normal, run_python, step_of

import jaxopt_kernels as jk
from jaxopt_kernels._xla import native, rebinding

pytestmark = [pytest.mark.version_sensitive, pytest.mark.filterwarnings("error::UserWarning")]
CASES = {
    "chain": lambda _: optax.chain(jk.clip_by_global_norm(1.0), jk.adamw(0.1), jk.scale(0.5)),
    "wrapped": lambda _: jk.MultiSteps(jk.apply_if_finite(jk.adam(0.1), 3), 2),
    "fused": lambda _: jk.fuse(optax.lamb(0.1)),
    "table": lambda _: jk.MultiSteps(jk.rowwise_adagrad(0.1), 2, sparse_rows=8),
    "host": lambda _: jk.offload(jk.fuse(optax.adam(0.1))),
    "disk": lambda folder: jk.MultiSteps(jk.offload(jk.adam(0.1), folder), 2),
}


def trained(tx, dtype=jnp.float32):
    def step(table, state):
        ids = jnp.array([[1, 2], [2, 5]])
        loss = jk.value_and_grad(lambda t: (jk.embedding_bag(t, ids) ** 2).sum())
        return step_of(tx)(table, state, loss(table)[1])

    carry = normal(0, (8, 4), dtype), tx.init(normal(0, (8, 4), dtype))
    program = Program(jax.jit(step), *carry)
    for _ in range(4):
        carry = program.compiled(*carry)
    return jk.master_params(*carry[::-1]), 'custom_call_target="jaxopt_kernels' in program.text


@pytest.mark.wide
@pytest.mark.parametrize("case", CASES)
def test_the_same_results_without_a_kernel_or_a_revision(case, monkeypatch, tmp_path):
    want, had_kernels = trained(CASES[case](tmp_path / "fast"))
    monkeypatch.setattr(native, "is_plain", True)
    monkeypatch.delattr(rebinding, "rebind")
    got, has_kernels = trained(CASES[case](tmp_path / "plain"))
    assert (had_kernels, has_kernels) == (True, False)
    assert_close(got, want)


def test_a_scaled_whole_step_is_still_folded_in(monkeypatch):
    monkeypatch.setattr(native, "is_plain", True)
    inner = jk.apply_if_finite(jk.sgd(1e-3, master_weights=True), 3)
    got, _ = trained(optax.chain(inner, optax.scale(0.1)), BF16)
    assert_close(got, trained(jk.sgd(1e-4, master_weights=True), BF16)[0])


def test_a_kernel_that_was_asked_for_still_runs(monkeypatch):
    monkeypatch.setattr(native, "is_plain", True)
    assert trained(jk.rowwise_adagrad(0.1, backend="native"))[1]


def test_the_variable():
    report = run_python("-m", "jaxopt_kernels", JAXOPT_KERNELS_PLAIN="1").stdout
    assert "off, by JAXOPT_KERNELS_PLAIN" in report
