"""Runs some of a step's statements inside one of JAX's transformations or loops."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from meshes import mesh_of
from program_statements import copied

LOOPS = ["scan", "while_loop", "fori_loop"]
MEMBERS = 2  # Of a `vmap`, or devices of a mesh.


@dataclasses.dataclass
class Enclosure:
    kind: str
    start: int  # It holds `statements[start:stop]`.
    stop: int
    closes_over: bool = False  # Whether the variables are not passed as arguments.
    mapped: str = "nothing"  # What differs between members: or "gradients", "factors" or "all".
    repeats: int = 1


class Controls(NamedTuple):
    """Traced, so that XLA can remove neither a branch nor a loop."""

    true: jax.Array
    one: jax.Array


def run_enclosed(enclosure, body, variables, controls):
    """Has the effect of `body(variables)`. Only what that changes crosses the boundary back."""
    deleted = set()

    def changes(before):
        body(after := copied(before))
        deleted.update(before.keys() - after.keys())
        return {k: new for k, new in after.items() if k not in before or _differ(before[k], new)}

    variables.update(_RUNNERS[enclosure.kind](enclosure, changes, variables, controls))
    for name in deleted:
        del variables[name]


def _differ(old, new):
    return list(map(id, jax.tree.leaves(old))) != list(map(id, jax.tree.leaves(new)))


def _call(enclosure, changes, variables, controls):
    transform = jax.jit if enclosure.kind == "jit" else jax.checkpoint
    passed = {} if enclosure.closes_over else variables
    return transform(lambda own: changes(variables | own))(passed)


def _types(tree):
    return jax.tree.map(lambda x: jax.typeof(x).update(weak_type=False), tree)


def _zeros(aval):
    zeros, varying = jnp.zeros(aval.shape, aval.dtype), tuple(aval.manual_axis_type.varying)
    if aval.memory_space == jax.memory.Space.Host:
        return jax.device_put(zeros, aval.memory_space)
    return jax.lax.pcast(zeros, varying, to="varying") if varying else zeros


def _stand_ins(changes, variables):
    """A value for each result: the variable's old one where that has the type, and else zeros."""
    types = {}
    jax.eval_shape(lambda: types.update(_types(changes(variables))))
    kept = {k: variables[k] for k in types if k in variables and _types(variables[k]) == types[k]}
    return kept, {k: jax.tree.map(_zeros, own) for k, own in types.items() if k not in kept}


def _branch(enclosure, changes, variables, controls):
    kept, zeros = _stand_ins(changes, variables)
    passed = {} if enclosure.closes_over else variables

    def taken(own):
        # Two variables that hold the same arrays outside are different arguments inside.
        return {k: x for k, x in changes(variables | own).items() if k in kept | zeros}

    return jax.lax.cond(controls.true, taken, lambda _: kept | zeros, passed)


def _loop(enclosure, changes, variables, controls):
    kept, zeros = _stand_ins(changes, variables)
    first, bound = kept | zeros, controls.one * enclosure.repeats

    def turn(carry):
        return changes(variables | {name: carry[name] for name in kept})

    if enclosure.kind == "scan":
        return jax.lax.scan(lambda own, _: (turn(own), None), first, length=enclosure.repeats)[0]
    if enclosure.kind == "fori_loop":
        return jax.lax.fori_loop(0, bound, lambda _, own: turn(own), first)
    return jax.lax.while_loop(
        lambda own: own[0] < bound, lambda own: (own[0] + 1, turn(own[1])), (bound * 0, first)
    )[1]


def for_members(variables, mapped, numpy=jnp):
    """The mapped variables with a leading axis. The last member has the true values."""

    def stacked(name):
        is_doubled = name in ("gradients", "factors")
        return jax.tree.map(lambda x: numpy.stack([x + x if is_doubled else x, x]), variables[name])

    return {name: stacked(name) for name in variables if mapped in (name, "all")}


def last_member(tree):
    return jax.tree.map(lambda x: x[-1], tree)


def _vmap(enclosure, changes, variables, controls):
    mapped = jax.vmap(lambda own: changes(variables | own), axis_size=MEMBERS)
    return last_member(mapped(for_members(variables, enclosure.mapped)))


def _shard_map(enclosure, changes, variables, controls):
    def is_replicated(name):
        # A factor that varies over the mesh does not make Optax's state vary.
        is_state = name in ("state", "new state")
        return enclosure.mapped == "nothing" or (enclosure.mapped == "factors" and is_state)

    def on_device(shared, own):
        results = changes(variables | shared | last_member(own))
        varying = {k: results.pop(k) for k in list(results) if not is_replicated(k)}
        return results, jax.tree.map(lambda x: x[None], varying)

    specs, mesh = (jax.P(), jax.P("x")), mesh_of((MEMBERS,), AxisType.Auto)
    replicated, varying = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=specs)(
        variables, for_members(variables, enclosure.mapped)
    )
    return replicated | last_member(varying)


_RUNNERS = {"jit": _call, "remat": _call, "cond": _branch, "vmap": _vmap, "shard_map": _shard_map}
_RUNNERS |= dict.fromkeys(LOOPS, _loop)
