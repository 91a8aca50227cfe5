"""Recorded steps of other systems: see data/peers/README.md."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, step_of, wide

import jaxopt_kernels as jk

RECORDS = {path.stem: dict(np.load(path)) for path in sorted(ROOT.glob("tests/data/peers/*.npz"))}


def optimizer(h, backend):
    """Our optimizer for the record's hyperparameters, and its state's name for each of theirs."""
    common = {"learning_rate": h["lr"], "lr_ratio": h.get("lr_ratio"), "backend": backend}

    def pick(*names):
        return {name: h[name] for name in names} | common

    match h["rule"]:
        case "adamw":
            return jk.adamw(**pick("b1", "b2", "eps", "weight_decay")), {"m": "mu", "v": "nu"}
        case "lion":
            return jk.lion(**pick("b1", "b2", "weight_decay"), mu_dtype=jnp.float32), {"m": "mu"}
        case "momentum":
            return jk.sgd(**pick("momentum", "nesterov")), {"m": "trace"}
        case "ftrl":
            tx = jk.ftrl(
                **pick("l1", "l2", "lr_power"), initial_accumulator_value=h["initial_accumulator"]
            )
            return tx, {"accum": "sum_of_squares", "linear": "linear"}


def assert_matches(got, want):
    limit = 1e-5 * np.maximum(1, np.abs(want))
    if got.dtype != jnp.float32:
        limit = wide(np.spacing(np.abs(want).astype(got.dtype)))
    assert np.all(np.abs(wide(got) - want) <= limit)


@pytest.mark.parametrize("name", RECORDS)
def test_recorded_steps(name, backend):
    record = RECORDS[name]
    hyper = json.loads(str(record["hyper"]))
    tx, fields = optimizer(hyper, backend)
    dtype = hyper.get("param_dtype", "float32")
    params = jnp.asarray(record["param0"], dtype)
    state, step = tx.init(params), jax.jit(step_of(tx))
    for gradient, want in zip(record["grads"], record["params"], strict=True):
        params, state = step(params, state, jnp.asarray(gradient, dtype))
        assert_matches(params, want)
    for their_name, field in fields.items():
        assert_matches(getattr(state[0], field), record[f"state_{their_name}"])
