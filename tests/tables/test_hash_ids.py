"""`hash_ids` is a stored format: a trained table is useless under any other function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_kernels as jk

EDGES = [0, 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2**32, 2**64 - 2, 2**64 - 1]
IDS = np.concatenate(
    [np.uint64(EDGES), np.random.default_rng(0).integers(2**64, size=990, dtype="u8")]
)


def as_in_the_manual(number, rows):
    if number == 2**64 - 1:
        return -1
    z = (number + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) * rows >> 64


def test_the_hash_of_zero_is_the_first_number_of_splitmix64():
    assert jk.hash_ids(0, 2**30) == 0xE220A8397B1DCDAF >> 34


@pytest.mark.version_sensitive
@pytest.mark.parametrize("rows", [1, 1000, 2**16, 2**31 - 2])
def test_every_form_of_the_ids_gives_the_manuals_rows(rows):
    want = np.int32([as_in_the_manual(int(own), rows) for own in IDS]).reshape(10, 100)
    ids, jitted = IDS.reshape(10, 100), jax.jit(jk.hash_ids, static_argnums=1)
    pairs = ids[..., None].view(np.uint32)
    got = [jk.hash_ids(own, rows) for own in (ids, ids.view(np.int64), ids.astype(">u8"), pairs)]
    assert {type(own) for own in got} == {np.ndarray}
    got += [jitted(pairs, rows), jk.hash_ids(jnp.asarray(pairs), rows)]
    with jax.enable_x64():
        got += [jitted(ids, rows), jitted(ids.view(np.int64), rows), jitted(pairs, rows)]
    for own in got:
        np.testing.assert_array_equal(own, want, strict=True)


def test_narrow_and_python_integers_are_widened_with_their_sign():
    want = jk.hash_ids(np.int64([5, -1, -2]), 99)
    assert want[1] == -1 < want[2]
    for ids in (np.int32([5, -1, -2]), np.int8([5, -1, -2]), [5, -1, -2]):
        assert jk.hash_ids(ids, 99).tolist() == want.tolist()
    assert jk.hash_ids([2**64 - 2, 5, -1], 99).tolist() == want[[2, 0, 1]].tolist()
    assert jk.hash_ids([], 99).shape == (0,)


@pytest.mark.parametrize("shift", [0, 32, 44])
def test_regular_ids_fill_the_rows_evenly(shift):
    counts = np.bincount(jk.hash_ids(np.arange(100_000) << shift, 100))
    assert len(counts) == 100
    assert 850 < counts.min() <= counts.max() < 1150


@pytest.mark.parametrize("ids", [np.int64([2**40, 1]), np.uint64([2**40, 1, 2])])
def test_ids_that_jit_has_cut_are_refused(ids):
    with pytest.raises(TypeError, match="cut them to 32 bits"):
        jax.jit(lambda ids: jk.hash_ids(ids, 9))(ids)


@pytest.mark.parametrize(
    ("ids", "rows", "message"),
    [
        ([1.0], 9, "integers"),
        (["a"], 9, "integers"),
        ([2**64], 9, "64 bits"),
        ([1], 0, "rows"),
        ([1], 2**31, "rows"),
    ],
)
def test_bad_input(ids, rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.hash_ids(ids, rows)
