"""Checkpoints of each precision mode, which every later version must open. See docs/formats.md.

Running this file as a script writes those that are missing. It never replaces one.
"""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpointing import through_orbax
from helpers import MODES, ROOT, assert_close, assert_equal, normal, train

import jaxopt_kernels as jk

FOLDER = ROOT / "tests" / "data" / "checkpoints"


def leaves(seed, dtype=jnp.float32):
    return {"w": normal(seed, (30, 140), dtype), "b": normal(seed, 3, dtype)}


def optimizer(mode):
    # Momentum has no count of its own, so it stores the step that keys the noise.
    dtype, keywords = MODES[mode]
    tx = jk.sgd(0.1, 0.9, **keywords) if mode == "stochastic" else jk.adam(0.1, **keywords)
    return tx, leaves(0, dtype)


def meaning(tx, params, state):
    """Some of what a checkpoint stands for, in float32, and of the step that follows it."""
    plain = (optax.sgd(0.1, 0.9) if "trace" in state[0]._fields else optax.adam(0.1)).init(
        leaves(0)
    )
    facts = (
        jk.master_params(state, params),
        jk.convert_state(state, plain),
        train(tx, params, [leaves(3)], state)[0],
    )
    return [np.asarray(x, np.float32).ravel()[::29] for x in jax.tree.leaves(facts)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.version_sensitive
def test_a_stored_checkpoint_means_the_same_and_resumes(mode, tmp_path):
    tx, params = optimizer(mode)
    target = params, tx.init(params)
    stored = flax.serialization.msgpack_restore((FOLDER / f"{mode}.msgpack").read_bytes())
    checkpoint = flax.serialization.from_state_dict(target, stored["checkpoint"])
    assert_close(meaning(tx, *checkpoint), stored["meaning"])
    assert_equal(through_orbax(checkpoint, target, tmp_path), checkpoint)


@pytest.mark.version_sensitive
def test_released_pickles_load_and_new_ones_name_only_public_modules():
    params = {"w": jnp.ones((2, 2), jnp.bfloat16)}
    makers = (jk.adam(0.1, master_weights=True), jk.ftrl(0.1), jk.rowwise_adagrad(0.1))
    want = [tx.init(params) for tx in (*makers, jk.MultiSteps(jk.sgd(0.1), 2, sparse_rows=4))]
    *states, offloaded = pickle.loads((FOLDER / "states.pickle").read_bytes())
    assert_equal(states, want)
    assert isinstance(offloaded, jk.OffloadedState)
    assert b"jaxopt_kernels._" not in pickle.dumps([*states, offloaded])


def test_the_stored_fields_of_an_average():
    stored = flax.serialization.to_state_dict(jk.params_ema(0.9).init(leaves(0, jnp.bfloat16)))
    assert_equal(stored, {"count": jnp.int32(0), "ema": leaves(0, jnp.bfloat16)})


if __name__ == "__main__":
    for mode in MODES:
        if not (path := FOLDER / f"{mode}.msgpack").exists():
            tx, params = optimizer(mode)
            checkpoint = train(tx, params, [leaves(1), leaves(2)])
            stored = {
                "checkpoint": flax.serialization.to_state_dict(checkpoint),
                "meaning": meaning(tx, *checkpoint),
            }
            path.write_bytes(flax.serialization.msgpack_serialize(stored))


def test_the_stored_fields_of_muon():
    def fields(tx, params):
        paths = jax.tree.leaves_with_path(flax.serialization.to_state_dict(tx.init(params)))
        return {"/".join(x.key for x in path): x.dtype.name for path, x in paths}

    params = leaves(0, jnp.bfloat16)
    muon, adam = (f"inner_states/{part}/inner_state" for part in ("muon", "adam"))
    assert fields(jk.muon(0.1, master_weights=True, state_dtype="int8"), params) == {
        **{f"{muon}/0/count": "int32", f"{muon}/0/mu/w": "int8", f"{muon}/0/ns_coeffs": "float32"},
        **{f"{muon}/4/step": "int32", f"{muon}/4/remainders/w": "int16"},
        f"{muon}/4/scales/mu/w": "float32",
        **{f"{adam}/0/count": "int32", f"{adam}/0/mu/b": "float32", f"{adam}/0/nu/b": "float32"},
        **{f"{adam}/3/step": "int32", f"{adam}/3/remainders/b": "int16"},
    }
    assert fields(jk.scale_by_muon(state_dtype="int8"), params["w"]) == {
        **{"0/count": "int32", "0/mu": "int8", "0/ns_coeffs": "float32"},
        **{"1/step": "int32", "1/scales/mu": "float32"},
    }
