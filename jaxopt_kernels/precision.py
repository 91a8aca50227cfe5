"""Converts a state from one precision mode to another."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.states import FusedState, PrecisionState, ends_in_precision
from jaxopt_kernels._common.trees import by_path, leaf_name, leaves_with_path
from jaxopt_kernels._common.types import Shaped, State, Tree
from jaxopt_kernels._offload import opened
from jaxopt_kernels._offload.host_step import on_host
from jaxopt_kernels._optimizer.state import field_of
from jaxopt_kernels.masters import master_params as master_params  # Programs import it from here.
from jaxopt_kernels.reference import blocks, rounding


def convert_state(state: State, like: State) -> State:
    """`state`, stored as `like` is: from Optax's plain state to a compact one, or back.

    New remainders are zero. Remainders that `like` has no place for are dropped: keep
    `master_params` if you need them. Either state may be offloaded, but the conversion holds both
    in the device's memory.

    Args:
        state: The state to convert.
        like: `tx.init(params)` of the optimizer that is to go on, or unless that is on disk, its
            `jax.eval_shape`. It may differ from `state` in precision keywords, in dtypes and in
            where it is kept, and in nothing else.

    >>> params = jnp.ones((64, 128))
    >>> plain = optax.adam(0.1).init(params)
    >>> compact = jk.convert_state(plain, jk.adam(0.1, state_dtype="int8").init(params))
    >>> compact[0].mu.dtype, jk.convert_state(compact, plain)[0].mu.dtype
    (dtype('int8'), dtype('float32'))
    """
    source, target = opened.Opened(state, "state"), opened.Opened(like, "like")
    converted = _convert(opened.loaded(source.tree), target.tree)
    converted = jax.tree.map(
        lambda new, old: on_host(new) if opened.is_on_host(old) else new, converted, target.tree
    )
    return target.closed(converted, opened.write_whole)


def _convert(state: State, like: State) -> State:
    if isinstance(state, FusedState) or isinstance(like, FusedState):
        return _convert_fused(state, like)
    if ends_in_precision(state) or ends_in_precision(like):
        return _convert_optimizer(state, like)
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


def _convert_optimizer(state: State, like: State) -> State:
    (entries, old), (wanted, new) = _split(state), _split(like)
    kinds = [", ".join(type(entry).__name__ for entry in own) for own in (entries, wanted)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"`state` and `like` are of different optimizers: ({kinds[0]}) is not ({kinds[1]})."
        )

    def decoded(field: str, values: Tree, target: Tree) -> Tree:
        old_scales, targets = by_path(old.scales.get(field) if old else None), by_path(target)
        wide = {
            p: _decoded(x, old_scales[p], targets.get(p))
            for p, x in by_path(values).items()
            if p in old_scales
        }
        return _map_with(lambda x, own: x if own is None else own, values, wide)

    entries = [
        type(entry)(*map(decoded, entry._fields, entry, target))
        for entry, target in zip(entries, wanted, strict=True)
    ]
    coded_fields = [by_path(field_of(entries, field)) for field in (new.scales if new else ())]
    scales: dict[str, Tree] = {}

    def convert_field(field: str, values: Tree, target: Tree) -> Tree:
        new_scales = by_path(new.scales.get(field) if new else None)
        sources, targets = by_path(values), by_path(target)
        wide = {p: _before_encoding(targets[p], sources.get(p)) for p in new_scales}
        values = _convert(values, _map_with(lambda x, own: x if own is None else own, target, wide))
        coded = {
            p: _encode(x, [own[p] for own in coded_fields], targets[p].dtype)
            for p, x in by_path(values).items()
            if p in new_scales
        }
        if new and field in new.scales:
            scales[field] = _map_with(lambda _, pair: pair[1], new.scales[field], coded)
        return _map_with(lambda x, pair: x if pair is None else pair[0], values, coded)

    converted = tuple(
        type(entry)(*map(convert_field, entry._fields, entry, target))
        for entry, target in zip(entries, wanted, strict=True)
    )
    if new is None:
        return converted
    step = jnp.array(old.step if old else converted[0]._asdict().get("count", 0), jnp.int32)
    remainders = _map_with(
        _kept_remainder, new.remainders, by_path(old.remainders if old else None)
    )
    return (*converted, PrecisionState(step, remainders, scales))


def _convert_fused(state: State, like: State) -> State:
    (inner, old), (wanted, new) = (
        x if isinstance(x, FusedState) else (x, None) for x in (state, like)
    )

    def by_name(tree: State) -> dict[str, Shaped]:
        return {leaf_name(path): array for path, array in leaves_with_path(tree)}

    def with_arrays(tree: State, arrays: dict[str, Shaped]) -> State:
        return jax.tree.unflatten(jax.tree.structure(tree), list((by_name(tree) | arrays).values()))

    def places(own: PrecisionState | None) -> dict[tuple[str, str], str]:
        keys = [
            (field, name) for field, names in (own.scales if own else {}).items() for name in names
        ]
        return {key: "/".join(filter(None, key)) for key in keys}

    arrays, targets = by_name(inner), by_name(wanted)
    decoded = {
        at: _decoded(arrays[at], old.scales[f][name], targets.get(at))
        for (f, name), at in places(old).items()
        if old
    }
    sources = arrays | decoded
    wide = {at: _before_encoding(targets[at], sources.get(at)) for at in places(new).values()}
    inner = _convert(with_arrays(inner, decoded), with_arrays(wanted, wide))
    if new is None:
        return inner
    arrays, codes = by_name(inner), {}
    scales: dict[str, Tree] = {field: {} for field in new.scales}
    for (field, name), at in (coded := places(new)).items():
        others = [arrays[coded[own, name]] for own in new.scales if (own, name) in coded]
        codes[at], scales[field][name] = _encode(arrays[at], others, targets[at].dtype)
    remainders = _map_with(
        _kept_remainder, new.remainders, by_path(old.remainders if old else None)
    )
    step = jnp.array(old.step if old else 0, jnp.int32)
    return FusedState(with_arrays(inner, codes), PrecisionState(step, remainders, scales))


def _kept_remainder(like: Shaped, old: jax.Array | None) -> jax.Array:
    if old is not None and (old.shape, old.dtype) == (like.shape, like.dtype):
        return jnp.array(old)
    return jnp.zeros_like(like)


def _shape_of_values(codes: Shaped, other: Shaped | None) -> tuple[int, ...]:
    """Packed codes do not tell how much of a row's last word is used, but the other state may."""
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


def _split(state: State) -> tuple[State, PrecisionState | None]:
    if type(state) is not tuple or not state:
        raise ValueError(
            f"Only one of `state` and `like` has an optimizer where the other has {type(state).__name__}."
        )
    return (state[:-1], state[-1]) if ends_in_precision(state) else (state, None)


def _children(node: Tree) -> tuple[list[State], jax.tree_util.PyTreeDef]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def _map_with(
    function: Callable[[Shaped, Shaped], object], tree: Tree, others: dict[str, Shaped]
) -> Tree:
    """Maps over the leaves, each with the other leaf of the same path, or None."""
    return jax.tree.map_with_path(
        lambda path, x: function(x, others.get(jax.tree_util.keystr(path))), tree
    )
