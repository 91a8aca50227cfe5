"""The handlers refuse any call that does not fit its buffers."""

import jax
import numpy as np
import pytest

from jaxopt_kernels._xla import native

pytestmark = pytest.mark.usefixtures("kernels")

X = np.ones(40, np.float32)
SCALARS = np.array([[1, 0.5, 0.9, 0]], np.float32)
GOOD = {
    "operands": [SCALARS, X, X, X],
    "results": [X, X],
    "rule": "momentum",
    "rows": [0],
    "flags": [3],
    "salts": np.zeros(1, np.uint32),
    "cuts": np.zeros(0, np.int64),
}


def call(handler, operands, results, aliases=None, **attributes):
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    attributes = {
        k: np.array(v, np.int32) if isinstance(v, list) else v for k, v in attributes.items()
    }
    return jax.block_until_ready(
        jax.jit(
            lambda: native.call(handler, types, input_output_aliases=aliases)(
                *operands, **attributes
            )
        )()
    )


@pytest.mark.version_sensitive
def test_the_call_that_the_others_spoil():
    param, trace = call("dense_step", **GOOD)
    np.testing.assert_allclose([param, trace], [0.05 * X, 1.9 * X], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rule": "nothing"}, "no rule named"),
        ({"rule": "adam"}, "does not fit the rule"),
        ({"operands": []}, "too few operands"),
        ({"operands": [SCALARS, X, X]}, "too few operands"),
        ({"operands": [SCALARS, X, X, X, X]}, "too many operands"),
        ({"operands": [SCALARS[0], X, X, X]}, "does not fit the rule"),
        ({"operands": [SCALARS.astype(np.float16), X, X, X]}, "does not fit the rule"),
        ({"operands": [SCALARS[:0], X, X, X]}, "outside the matrix"),
        ({"operands": [SCALARS, X, X[1:], X]}, "differ in size"),
        ({"operands": [SCALARS, X, X, X[:0]]}, "differ in size"),
        ({"operands": [SCALARS, X.astype(np.int8), X, X]}, "not float32"),
        ({"results": [X]}, "too few results"),
        ({"results": [X, X, X]}, "too many results"),
        ({"results": [X, X[1:]]}, "differ in size"),
        ({"results": [X.astype(np.float16), X]}, "dtype differs"),
        ({"rows": [1]}, "outside the matrix"),
        ({"rows": [-1]}, "outside the matrix"),
        ({"rows": [0, 0]}, "differ in length"),
        ({"flags": [2]}, "does not read"),
        ({"flags": [-1]}, "unknown flag"),
        ({"flags": [3 | 512]}, "cannot share blocks"),
        ({"cuts": np.zeros(5, np.int64)}, "wrong length"),
        ({"cuts": np.array([7, 1, 0, 0, 0, 0])}, "does not divide"),
        ({"cuts": np.array([-4, 1, 0, 0, 0, 0])}, "does not divide"),
    ],
)
def test_bad_dense_calls(change, message):
    with pytest.raises(Exception, match=f"jaxopt_kernels: .*{message}"):
        call("dense_step", **GOOD | change)


def test_bad_norm_and_copy_calls():
    on_cuda = jax.default_backend() == "gpu" or "emulated" in native.target_name("global_norm")
    scratch = [np.zeros(8192, np.uint8)] if on_cuda else []
    with pytest.raises(Exception, match="not float32"):
        call("global_norm", [X.astype(np.int8)], [X[0], *scratch])
    with pytest.raises(Exception, match="rank"):
        call("global_norm", [X], [X[:2], *scratch])
    with pytest.raises(Exception, match="too small" if on_cuda else "number of results"):
        call("global_norm", [X], [X[0], X])
    with pytest.raises(Exception, match="differs in size"):
        call("copy_after", [X], [X[1:]])
    with pytest.raises(Exception, match="differs in size"):
        call("clear_if", [np.True_, X], [X[1:]])


INDICES = np.arange(4, dtype=np.int32)
ROWS = X.reshape(4, 10)
SPARSE = {
    "operands": [np.array([[1, 0.5]], np.float32), ROWS, INDICES, INDICES, ROWS],
    "results": [ROWS[:1], ROWS],
    "aliases": {4: 1},
    "rule": "sgd",
    "row": np.int32(0),
    "flags": np.int32(3),
    "salt": np.uint32(0),
    "table_rows": 4,
    "weighted": False,
    "every_row": False,
}


def test_sparse_indices_out_of_range_are_skipped():
    rows, sources = np.array([-9, 1, 2, 2**31 - 1], np.int32), np.array([0, 4, 1, -1], np.int32)
    _, table = call(
        "sparse_step", **SPARSE | {"operands": [*SPARSE["operands"][:2], rows, sources, ROWS]}
    )
    assert table[:, 0].tolist() == [1, 1, 0.5, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table_rows": 5}, "differ in size"),
        ({"table_rows": -1}, "too few or too many rows"),
        ({"weighted": True}, "differ in size"),
        ({"results": [ROWS[0, :9], ROWS]}, "scratch array is too small"),
        ({"flags": np.int32(7), "results": [ROWS[:1], ROWS, ROWS]}, "too few operands"),
        ({"rule": "lion"}, "no rule named"),
    ],
)
def test_bad_sparse_calls(change, message):
    with pytest.raises(Exception, match=f"jaxopt_kernels: .*{message}"):
        call("sparse_step", **SPARSE | change)


@pytest.mark.gpu
def test_what_a_kernel_skips_is_kept_without_an_alias():
    """On a GPU, XLA drops the alias of an operand that is a slice."""
    skipped = GOOD | {"flags": [131], "operands": [SCALARS, X, 2 * X, np.True_, 3 * X]}
    np.testing.assert_array_equal(call("dense_step", **skipped), [2 * X, 3 * X])
    np.testing.assert_array_equal(call("clear_if", [np.False_, 4 * X], [X]), [4 * X])

    one_row = [*SPARSE["operands"][:2], INDICES * 4, INDICES, 5 * ROWS, 0 * ROWS]
    change = {"operands": one_row, "results": [ROWS[:1], ROWS, ROWS], "flags": np.int32(7)}
    _, table, update = call("sparse_step", **SPARSE | change | {"aliases": {}})
    assert (table[:, 0].tolist(), update[:, 0].tolist()) == ([4.5, 5, 5, 5], [-0.5, 0, 0, 0])


def test_bad_bag_calls():
    wild = np.array([-5, 2, 2**31 - 1, 0], np.int32)
    _, members = call(
        "bag_sums", [ROWS, INDICES, wild, wild[::-1]], [ROWS, INDICES], weighted=False
    )
    assert members.tolist() == [0, 2, 0, 0]
    with pytest.raises(Exception, match="differ in size"):
        call("bag_sums", [ROWS, INDICES, INDICES, INDICES], [ROWS[1:], INDICES], weighted=False)
    with pytest.raises(Exception, match="not 32- or 64-bit"):
        call("bag_sums", [ROWS, X, INDICES, INDICES], [ROWS, INDICES], weighted=False)


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ([1, 0, 0, 0], "end early"),
        ([1, 0, 0, -1, 1], "out of range"),
        ([1, 0, 0, 1, 1], "differ in size"),
        ([1, 0, 0, 0, 2], "differ in size"),
        ([1, 0, 0, 2**31 - 1, 1], "too many ids"),
        ([2, 0, 0, 0, 1], "differ in size"),
        ([1, 1, 0, 0, 1], "too few operands"),
    ],
)
def test_bad_records_of_features(numbers, message):
    def sums(numbers):
        return call(
            "feature_sums", [ROWS, INDICES[:, None]], [ROWS, INDICES], numbers=np.int64(numbers)
        )

    assert sums([1, 0, 0, 0, 1])[1].tolist() == [1] * 4
    with pytest.raises(Exception, match=f"jaxopt_kernels: .*{message}"):
        sums(numbers)
