"""The statements of a drawn train step.

Each changes `variables`, a dictionary that starts with "params", "state", "gradients" and
"factors". What a step reports is kept there too, under a name that starts with "log".
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk

TRACED_FACTORS = {
    "float32": np.float32(0.3),
    "int32": np.int32(3),
    "float16": np.float16(0.7),
    "large int32": np.int32(100_000),  # Its square overflows.
    "small float16": np.float16(1e-4),  # Its square underflows.
}
SCALINGS = {
    "u * k": lambda library, u, k: u * k,
    "k * u": lambda library, u, k: k * u,
    "u / k": lambda library, u, k: u / k,
    "optax.scale": lambda library, u, k: optax.scale(k).update(u, optax.EmptyState())[0],
    "jk.scale": lambda library, u, k: library.scale(k).update(u, optax.EmptyState())[0],
    "optax.tree.scale": lambda library, u, k: optax.tree.scale(k, u),
    "jnp.multiply": lambda library, u, k: jnp.multiply(u, k),
    "lax.mul": lambda library, u, k: jax.lax.mul(u, jnp.asarray(k, u.dtype)),
}
TREE_SUMS = {
    "optax.apply_updates": lambda library, p, u: optax.apply_updates(p, u),
    "jk.apply_updates": lambda library, p, u: library.apply_updates(p, u),
    "eqx.apply_updates": lambda library, p, u: eqx.apply_updates(p, u),
}
LEAF_SUMS = {
    "p + u": operator.add,
    "u + p": lambda p, u: u + p,
    "p[k] += u[k]": operator.iadd,
    "jnp.add": jnp.add,
    "p - (-u)": lambda p, u: p - (-u),
}


class Context(NamedTuple):
    library: object  # `jk`, or `optax` in its place.
    tx: optax.GradientTransformation
    events: list  # Gets an entry for each callback, and each tracing of the user's Python.


def copied(tree):
    """The same arrays in new containers."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _get(tree, path):
    return functools.reduce(operator.getitem, path, tree)


def _set(tree, path, value):
    _get(tree, path[:-1])[path[-1]] = value


@dataclasses.dataclass
class Update:
    gives_params: bool

    def run(self, variables, context, log):
        params = [variables["params"]] if self.gives_params else []
        results = context.tx.update(variables["gradients"], variables["state"], *params)
        # `optax.trace` returns one container as both its updates and its state.
        results = results if context.library is jk else copied(results)
        variables["updates"], variables["new state"] = results


@dataclasses.dataclass
class Scale:
    spelling: str
    factors: dict  # For a leaf's path: numbers and names of traced ones, to apply in turn.
    in_place: bool

    def run(self, variables, context, log):
        updates = variables["updates"] if self.in_place else copied(variables["updates"])
        for path, factors in self.factors.items():
            for factor in factors:
                number = variables["factors"].get(factor, factor)
                scaled = SCALINGS[self.spelling](context.library, _get(updates, path), number)
                _set(updates, path, scaled)
        variables["updates"] = updates


@dataclasses.dataclass
class Add:
    spelling: str
    order: list  # Of the leaves' paths.
    casts_back: bool
    times: int

    def run(self, variables, context, log):
        params, updates = variables["params"], variables["updates"]
        for _ in range(self.times):
            if self.spelling in TREE_SUMS:
                params = TREE_SUMS[self.spelling](context.library, params, updates)
                continue
            params = params if self.spelling == "p[k] += u[k]" else copied(params)
            for path in self.order:
                old = _get(params, path)
                new = LEAF_SUMS[self.spelling](old, _get(updates, path))
                _set(params, path, new.astype(old.dtype) if self.casts_back else new)
        variables["new params"] = params


@dataclasses.dataclass
class Log:
    subject: str
    how: str  # "optax.tree.norm", "jk.global_norm" or "whole".

    def run(self, variables, context, log):
        tree = variables[self.subject]
        if "state" in self.subject:  # It has flags and packed codes too.
            tree = [jnp.zeros(()), *(leaf.astype(jnp.float32) for leaf in jax.tree.leaves(tree))]
        is_ours = self.how == "jk.global_norm" and context.library is jk
        norm = jk.global_norm if is_ours else optax.tree.norm
        log(self.subject, copied(tree) if self.how == "whole" else norm(tree))


@dataclasses.dataclass
class Try:
    """Adds a part of the updates, as a line search does, and does not go on from there."""

    is_logged: bool

    def run(self, variables, context, log):
        shorter = jax.tree.map(lambda u: 0.1 * u, variables["updates"])
        trial = optax.apply_updates(variables["params"], shorter)
        if self.is_logged:
            log("params", trial)


@dataclasses.dataclass
class AddToOthers:
    """Adds the updates to weights that are not the parameters."""

    def run(self, variables, context, log):
        others = jax.tree.map(jnp.negative, variables["params"])
        log("params", optax.apply_updates(others, variables["updates"]))


@dataclasses.dataclass
class Overwrite:
    """Replaces a leaf in its container. Halving is exact, and keeps the sign."""

    container: str
    path: tuple

    def run(self, variables, context, log):
        tree = variables[self.container]
        for own in _momenta(tree) if "state" in self.container else [tree]:
            change = jnp.zeros_like if self.container == "updates" else lambda x: 0.5 * x
            _set(own, self.path, jax.tree.map(change, _get(own, self.path)))
            if self.container != "updates":
                log(self.container if own is tree else "momenta", copied(own))


def _momenta(state):
    """The state's own dictionaries, not copies of them."""
    nodes = jax.tree.leaves_with_path(state, lambda node: isinstance(node, dict))
    found = [node for path, node in nodes if getattr(path[-1], "name", None) in ("mu", "trace")]
    return [node for node in found if isinstance(node, dict)][:1]


@dataclasses.dataclass
class CallBack:
    """Shows one of the old parameters to Python."""

    is_pure: bool
    path: tuple

    def run(self, variables, context, log):
        def largest(param):
            context.events.append(f"called back in {self}")
            return np.abs(np.asarray(param, np.float32)).max()

        param = _get(variables["params"], self.path)
        if self.is_pure:
            result = jax.ShapeDtypeStruct((), np.float32)
            log("params", jax.pure_callback(largest, result, param, vmap_method="sequential"))
        else:
            jax.debug.callback(largest, param)


@dataclasses.dataclass
class Finish:
    def run(self, variables, context, log):
        variables["params"] = variables.pop("new params")
        variables["state"] = variables.pop("new state")


def reads_updates(statement):
    match statement:
        case Log(subject=name) | Overwrite(container=name):
            return name == "updates"
    return isinstance(statement, Scale | Add | Try | AddToOthers)


def reads_new_state(statement):
    match statement:
        case Log(subject=name) | Overwrite(container=name):
            return name == "new state"
    return False
