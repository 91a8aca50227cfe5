"""Runs a drawn program for a few steps, with this package or with Optax."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from program_enclosures import MEMBERS, Controls, for_members, last_member, run_enclosed
from program_optimizers import MODES, transformation
from program_statements import TRACED_FACTORS, Context, reads_updates

STEPS = 4


class Inputs(NamedTuple):
    params: dict
    gradients: list  # For each step.


class Outcome(NamedTuple):
    params: list  # Before the first step, and after each.
    state: object
    logs: list  # For each step.
    events: collections.Counter


def inputs_for(program, seed):
    """An element's gradient keeps its sign and about its size, so no sum or sign is near a tie.

    Gradients are multiples of 2^-12, so that the mean of two is exact in float32.
    """
    rng, dtype = np.random.default_rng(seed), MODES[program.mode].dtype

    def tree_of(values):
        tree = {}
        for path, shape in program.shapes.items():
            parent = functools.reduce(lambda node, key: node.setdefault(key, {}), path[:-1], tree)
            parent[path[-1]] = np.asarray(values(shape)).astype(dtype)
        return tree

    params = tree_of(lambda shape: rng.choice([-1, 1], shape) * 2 ** rng.uniform(-3, 0.5, shape))
    signs = tree_of(lambda shape: rng.choice([-1, 1], shape))
    sizes = [tree_of(lambda shape: rng.integers(3000, 6000, shape) / 4096) for _ in range(STEPS)]
    gradients = [jax.tree.map(lambda a, b: np.asarray(a * b), signs, own) for own in sizes]
    if program.has_nan:
        gradients[1]["w"].flat[0] = np.nan
    return Inputs(params, gradients)


def _step_of(program, context):
    statements = program.statements
    last_reader = max(i for i, own in enumerate(statements) if reads_updates(own))

    def run_statement(index, variables):
        def log(subject, value):
            variables[f"log {index}: {subject}"] = value

        statements[index].run(variables, context, log)
        if index == last_reader:  # As a local variable would, they leave no inner function.
            del variables["updates"]

    def run_range(start, stop, enclosures, controls, variables):
        inner = enclosures[0] if enclosures else None
        for index in range(start, stop):
            if inner is None or not inner.start <= index < inner.stop:
                run_statement(index, variables)
            elif index == inner.start:
                body = functools.partial(run_range, index, inner.stop, enclosures[1:], controls)
                run_enclosed(inner, body, variables, controls)

    def step(params, state, gradients, factors, controls):
        variables = {"params": params, "state": state, "gradients": gradients, "factors": factors}
        run_range(0, len(statements), program.enclosures, controls, variables)
        logs = {name: value for name, value in variables.items() if name.startswith("log")}
        return variables["params"], variables["state"], logs

    return step


def _compiled(program, step):
    """Takes and returns NumPy arrays, so that donation destroys nothing and one trace serves."""
    if program.outermost == "jit":
        jitted = jax.jit(step, donate_argnums=program.donated)
        return lambda *arguments: _fetched(jitted(*jax.tree.map(_uploaded, arguments)))
    devices = jax.devices("cpu")[:MEMBERS]
    mapped = jax.pmap(step, donate_argnums=program.donated, devices=devices)

    def call(*arguments):
        names = ["params", "state", "gradients", "factors", "controls"]
        stacked = for_members(dict(zip(names, arguments, strict=True)), "all", np)
        return last_member(_fetched(mapped(*stacked.values())))

    return call


def _uploaded(array):
    return array if isinstance(array, jax.Array) else jax.device_put(np.array(array))


def _fetched(tree):
    """An offloaded state stays where it is."""
    jax.block_until_ready(tree)  # On every device, so that all callbacks have been counted.
    return jax.tree.map(
        lambda x: x if x.sharding.memory_kind == "pinned_host" else np.array(x), tree
    )


def run(program, library, inputs):
    events = []
    tx = transformation(program.optimizer, MODES[program.mode], library, events)
    step = _compiled(program, _step_of(program, Context(library, tx, events)))
    # An average starts far from the weights, so that one which is never stepped stands out.
    state = _fetched(tx.init(jax.tree.map(lambda p: jnp.asarray(p + p), inputs.params)))
    events.clear()
    params, logs, controls = [inputs.params], [], Controls(np.True_, np.int32(1))
    for gradients in inputs.gradients:
        new, state, log = step(params[-1], state, gradients, TRACED_FACTORS, controls)
        params.append(new)
        logs.append(log)
    jax.effects_barrier()
    return Outcome(params, state, logs, collections.Counter(events))
