"""Converts a state from one precision mode to another."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from optax.contrib import MuonState

from jaxopt_kernels._common.states import FusedState, PrecisionState, ends_in_precision
from jaxopt_kernels._common.trees import by_key, by_path, possible_names
from jaxopt_kernels._common.types import Key, Shaped, State, Tree
from jaxopt_kernels._fusion.slots import CHANGED_CODES
from jaxopt_kernels._offload import opened
from jaxopt_kernels._offload.host_step import on_host
from jaxopt_kernels._xla import shards
from jaxopt_kernels.masters import master_params as master_params  # Programs import it from here.
from jaxopt_kernels.reference import blocks, rounding


def convert_state(state: State, like: State) -> State:
    """Converts `state` to the storage of `like`, such as from Optax's plain state to 8 bits.

    It converts in either direction. Remainders (the low bits of master weights) that `state` lacks
    start at zero. Remainders that `like` has no place for are dropped: keep `master_params` if you
    need them. Either state may be offloaded, but the conversion holds both in the device's memory.

    Args:
        state: The state to convert.
        like: `tx.init(params)` of the optimizer that will continue the run. Unless that state is on
            disk, its `jax.eval_shape` will do. It may differ from `state` in precision keywords, in
            dtypes and in where it is kept, and in nothing else.

    >>> params = jnp.ones((64, 128))
    >>> plain = optax.adam(0.1).init(params)
    >>> compact = jk.convert_state(plain, jk.adam(0.1, state_dtype="int8").init(params))
    >>> compact[0].mu.dtype, jk.convert_state(compact, plain)[0].mu.dtype
    (dtype('int8'), dtype('float32'))
    """
    source, target = opened.Opened(state, "state"), opened.Opened(like, "like")
    arrays, like = opened.loaded(source.tree), jax.tree.map(_type_on_device, target.tree)
    types = (jax.typeof(x) for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array))
    if mesh := shards.explicit_mesh(types):
        # Codes and their scales may be split along different axes, which only XLA can reconcile.
        specs = jax.tree.map(functools.partial(_spec_on, mesh), target.tree)
        with jax.sharding.use_abstract_mesh(mesh):
            convert = functools.partial(_convert, like=jax.tree.map(_type_alone, like))
            converted = jax.jit(jax.sharding.auto_axes(convert, out_sharding=specs))(arrays)
    else:
        converted = _convert(arrays, like)
    converted = jax.tree.map(
        lambda new, old: on_host(new) if opened.is_on_host(old) else new, converted, target.tree
    )
    return target.closed(converted, opened.write_whole)


def _spec_on(mesh: shards.Mesh, like: Shaped) -> jax.P:
    """How the array is split, if it is on a mesh like this one."""
    if isinstance(like, opened.Filed):
        sharding = like.files.sharding_of(like)
    else:
        sharding = getattr(
            jax.typeof(like) if isinstance(like, jax.core.Tracer) else like, "sharding", None
        )
    is_alike = isinstance(sharding, jax.NamedSharding) and sharding.mesh.shape == mesh.shape
    return sharding.spec if is_alike else jax.P()  # type: ignore[union-attr]


def _type_alone(array: Shaped) -> Shaped:
    return jax.ShapeDtypeStruct(array.shape, array.dtype) if hasattr(array, "dtype") else array


def _type_on_device(array: Shaped) -> Shaped:
    return jax.ShapeDtypeStruct(array.shape, array.dtype) if opened.is_on_host(array) else array


def _convert(state: State, like: State) -> State:
    if any(isinstance(x, FusedState) or ends_in_precision(x) for x in (state, like)):
        return _convert_precise(state, like)
    if jax.tree_util.all_leaves([state, like]):
        if np.shape(state) != np.shape(like):
            raise ValueError(
                f"An array has the shape {np.shape(state)} in `state`, but {np.shape(like)} in `like`."
            )
        return jnp.array(state, getattr(like, "dtype", None))
    (ours, structure), (theirs, other) = map(_children, (state, like))
    if structure != other:
        raise ValueError(
            f"`state` and `like` are of different optimizers or parameters: {structure} is not {other}."
        )
    return structure.unflatten(map(_convert, ours, theirs))


def _convert_precise(state: State, like: State) -> State:
    """Decodes the old codes, converts the states as plain ones, and encodes the new codes."""
    is_fused = isinstance(state, FusedState) or isinstance(like, FusedState)
    (inner, old), (wanted, new) = _split(state, is_fused), _split(like, is_fused)
    if not is_fused:
        kinds = [
            ", ".join(type(entry).__name__ for entry in entries) for entries in (inner, wanted)
        ]
        if kinds[0] != kinds[1]:
            raise ValueError(
                f"`state` and `like` are of different optimizers: ({kinds[0]}) is not ({kinds[1]})."
            )
    arrays, targets = by_key(inner), by_key(wanted)
    decoded = {
        key: _decoded(arrays[key], scales, targets.get(key))
        for (key, _), scales in zip(
            _coded(inner, old), jax.tree.leaves(old and old.scales), strict=True
        )
    }
    coded = _coded(wanted, new)
    wide = {
        key: _before_encoding(targets[key], decoded.get(key, arrays.get(key))) for key, _ in coded
    }
    inner = _convert(_with_arrays(inner, decoded), _with_arrays(wanted, wide))
    if new is None:
        return inner[0] if isinstance(like, MuonState) and not is_fused else inner
    arrays, slots = by_key(inner), collections.defaultdict(list)
    for key, leaf in coded:
        slots[leaf].append(arrays[key])
    pairs = {key: _encode(arrays[key], slots[leaf], targets[key].dtype) for key, leaf in coded}
    remainders = by_path(old.remainders if old else None)
    count = 0 if is_fused else inner[0]._asdict().get("count", 0)
    precision = PrecisionState(
        jnp.array(old.step if old else count, jnp.int32),
        jax.tree.map_with_path(
            lambda path, x: _kept_remainder(x, remainders.get(jax.tree_util.keystr(path))),
            new.remainders,
        ),
        jax.tree.unflatten(
            jax.tree.structure(new.scales), [scales for _, scales in pairs.values()]
        ),
    )
    inner = _with_arrays(inner, {key: codes for key, (codes, _) in pairs.items()})
    return FusedState(inner, precision) if is_fused else (*inner, precision)


def _with_arrays(tree: State, arrays: dict[Key, Shaped]) -> State:
    return jax.tree.unflatten(jax.tree.structure(tree), (by_key(tree) | arrays).values())


def _coded(inner: State, precision: PrecisionState | None) -> list[tuple[Key, Key]]:
    """For each array of scales, in order: the key of its codes in `inner`, and its leaf's."""
    keys = {}
    for key in by_key(inner):
        # An optimizer keys its scales by field name, without the field's position in the state's
        # tuple.
        keys[key[1:]] = key
        # `fuse` keys its scales by two names: the field's path, and the leaf's name.
        for cut in range(len(key) + 1):
            keys |= {("/".join(key[:cut]), name): key for name in possible_names(key[cut:])}
    return [
        (keys[field.removesuffix(CHANGED_CODES), *leaf], tuple(leaf))
        for field, *leaf in by_key(precision and precision.scales)
    ]


def _kept_remainder(like: Shaped, old: jax.Array | None) -> jax.Array:
    if old is not None and (old.shape, old.dtype) == (like.shape, like.dtype):
        return jnp.array(old)
    return jnp.zeros_like(like)


def _shape_of_values(codes: Shaped, other: Shaped | None) -> tuple[int, ...]:
    """The shape of the values that `codes` encode.

    Packed codes do not tell how much of a row's last word is used. So the shape comes from `other`,
    the same array in the other state, if that is not packed and fits the codes.
    """
    if (
        other is not None
        and other.dtype not in blocks.PACKED
        and np.ndim(other) == len(codes.shape)
        and blocks.codes_shape(other.shape, codes.dtype) == codes.shape
    ):
        return other.shape
    return (*codes.shape[:-1], codes.shape[-1] * (8 if codes.dtype in blocks.PACKED else 1))


def _decoded(codes: jax.Array, scales: jax.Array, target: Shaped | None) -> jax.Array:
    return _decode(codes, scales, _shape_of_values(codes, target)[-1])


def _before_encoding(codes: Shaped, source: Shaped | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(_shape_of_values(codes, source), jnp.float32)


_decode = jax.jit(blocks.decode, static_argnums=2)


@functools.partial(jax.jit, static_argnums=2)
def _encode(
    slot: jax.Array, all_slots: list[jax.Array], dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    return blocks.encode(blocks.finite_only([slot, *all_slots])[0], dtype, rounding.HALF)


def _split(state: State, is_fused: bool) -> tuple[State, PrecisionState | None]:
    if is_fused:
        return state if isinstance(state, FusedState) else (state, None)
    # Without scales, the state of `scale_by_muon` is a bare `MuonState`, not a tuple of states.
    if isinstance(state, MuonState):
        return (state,), None
    if type(state) is not tuple or not state:
        raise ValueError(
            f"Only one of `state` and `like` has an optimizer where the other has {type(state).__name__}."
        )
    return (state[:-1], state[-1]) if ends_in_precision(state) else (state, None)


def _children(node: Tree) -> tuple[list[State], jax.tree_util.PyTreeDef]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)
