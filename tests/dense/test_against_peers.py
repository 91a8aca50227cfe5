"""Recorded steps of other systems: see tests/data/peers/README.md."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, step_of, wide

import jaxopt_kernels as jk

RECORDS = {path.stem: dict(np.load(path)) for path in sorted(ROOT.glob("tests/data/peers/*.npz"))}


def optimizer(h, sparse, backend):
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
            factory = jk.sparse_ftrl if sparse else jk.ftrl
            tx = factory(
                **pick("l1", "l2", "lr_power"), initial_accumulator_value=h["initial_accumulator"]
            )
            return tx, {"accum": "sum_of_squares", "linear": "linear"}
        case "lazy_adam" | "nonlazy_adam":
            options = {"lazy": h["rule"] == "lazy_adam", "nesterov": h.get("nesterov", False)}
            return jk.sparse_adam(**pick("b1", "b2", "eps"), **options), {"m": "mu", "v": "nu"}
        case "sparse_adagrad":
            tx = jk.sparse_adagrad(
                **pick("eps"), initial_accumulator_value=h["initial_accumulator"]
            )
            return tx, {"accum": "sum_of_squares"}
        case "rowwise_exact" | "rowwise_sequential":
            decoupled = h["weight_decay_mode"] == "decouple"
            tx = jk.rowwise_adagrad(**pick("eps", "weight_decay"), decoupled=decoupled)
            return tx, {"accum": "sum_of_squares"}


def gradients_of(params, batch, hyper, backend):
    """The gradient of the parameters, and of the weights of bags."""
    if "values" in batch:
        return jk.sparse_gradient(params, batch["ids"], batch["values"]), None
    if "lengths" not in batch:
        return batch["grads"].astype(params.dtype), None

    if params.dtype != jnp.float32:
        # Our bags, and so their gradients, have the table's dtype; the recorded ones are float32.
        values = jnp.repeat(
            batch["grads"], batch["lengths"], 0, total_repeat_length=len(batch["ids"])
        )
        return jk.sparse_gradient(params, batch["ids"], values), None

    def loss(table, weights):
        options = {"weights": weights, "pooling": hyper["pooling"], "backend": backend}
        return jnp.vdot(
            jk.embedding_bag(table, batch["ids"], batch["lengths"], **options), batch["grads"]
        )

    return jax.grad(loss, (0, 1))(params, batch.get("weights"))


def assert_matches(got, want):
    limit = 1e-5 * np.maximum(1, np.abs(want))
    if got.dtype != jnp.float32:
        limit = wide(np.spacing(np.abs(want).astype(got.dtype)))
    assert np.all(np.abs(wide(got) - want) <= limit)


@pytest.mark.wide
@pytest.mark.parametrize("name", RECORDS)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_recorded_steps(name, backend):
    record = RECORDS[name]
    hyper = json.loads(str(record["hyper"]))
    tx, fields = optimizer(hyper, "ids" in record, backend)

    @jax.jit
    def step(params, state, batch):
        gradient, weight_gradient = gradients_of(params, batch, hyper, backend)
        return *step_of(tx)(params, state, gradient), weight_gradient

    params = jnp.asarray(record["param0"], hyper.get("param_dtype", "float32"))
    state = tx.init(params)
    for i, want in enumerate(record["params"]):
        inputs = record.keys() & {"grads", "ids", "values", "lengths", "weights"}
        params, state, weight_gradient = step(
            params, state, {key: record[key][i] for key in inputs}
        )
        assert_matches(params, want)
        if "weight_grads" in record:
            assert_matches(weight_gradient, record["weight_grads"][i])
    for their_name, field in fields.items():
        assert_matches(getattr(state[0], field), record[f"state_{their_name}"])
