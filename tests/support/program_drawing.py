"""Draws a program that Optax can run: a tree, an optimizer, and the step around it."""

import dataclasses
import random

from handwritten import JUMPING, PARTS, TERMS
from program_enclosures import LOOPS, Enclosure
from program_optimizers import (
    MODES,
    NEED_PARAMS,
    ONLY_EXACT,
    ONLY_FUSED,
    OURS,
    SCALINGS_AFTER,
    Optimizer,
)
from program_statements import (
    LEAF_SUMS,
    SCALINGS,
    TREE_SUMS,
    Add,
    AddToOthers,
    CallBack,
    Finish,
    Log,
    Overwrite,
    Scale,
    Try,
    Update,
)

MODE_WEIGHTS = dict.fromkeys(MODES, 1) | {"float32": 12, "master": 7, "stochastic": 2}
FACTORS = [0.1, 0.5, 2, "float32", "int32", "float16"]
# The product of each is about 1, but that of the first two does not fit their dtype.
EXTREME_FACTORS = [["large int32", "large int32", 1e-10], ["small float16", "small float16", 1e8]]


@dataclasses.dataclass
class Program:
    mode: str
    shapes: dict  # For each leaf's path.
    optimizer: Optimizer
    statements: list
    enclosures: list  # The outermost first, each within the one before.
    outermost: str  # "jit" or "pmap".
    donated: tuple  # Places among the parameters, the state and the gradients.
    has_nan: bool  # In one step's gradients.

    def __str__(self):
        fields = vars(self).copy()
        statements, enclosures = fields.pop("statements"), fields.pop("enclosures")
        lines = [f"{name}: {value}" for name, value in fields.items()]
        for index, statement in enumerate(statements):
            around = [own for own in enclosures if own.start <= index < own.stop]
            lines += [f"{'  ' * i}{own}:" for i, own in enumerate(around) if own.start == index]
            lines.append(f"{'  ' * len(around)}{index}. {statement}")
        return "\n".join(lines)


def drawn(seed):
    rng = random.Random(seed)
    (mode_name,) = rng.choices(list(MODE_WEIGHTS), list(MODE_WEIGHTS.values()))
    mode = MODES[mode_name]
    optimizer = _optimizer(rng, mode)
    shapes = _shapes(rng, mode, optimizer)
    statements = _statements(rng, mode, optimizer, list(shapes))
    is_offloaded = "host offload" in optimizer.wrappers  # That needs a single device.
    outermost = "pmap" if rng.random() < 0.1 and not is_offloaded else "jit"
    kinds = ["jit", "jit", "remat", "cond", *LOOPS]
    kinds += [] if is_offloaded else ["vmap"] + ["shard_map"] * 2 * (outermost == "jit")
    enclosures = _enclosures(rng, kinds, len(statements))
    donated = tuple(place for place in range(3) if rng.random() < 0.6)
    has_nan = _can_skip_nan(optimizer) and rng.random() < 0.6
    return Program(
        mode_name, shapes, optimizer, statements, enclosures, outermost, donated, has_nan
    )


def _optimizer(rng, mode):
    is_exact = mode.state_error == 0
    kind = rng.choices(["ours", "fused", "handwritten"], [5, 2, 4])[0]
    recipes = [*OURS, *(ONLY_FUSED if kind == "fused" and is_exact else ())]
    recipe = rng.choice([*recipes, *(ONLY_EXACT if is_exact else ())])
    parts = []
    if kind == "handwritten":
        recipe, allowed = kind, [part for part in PARTS if is_exact or part not in JUMPING]
        parts = [rng.choice([part for part in allowed if part in TERMS])]
        parts += rng.sample(allowed, rng.randint(0, 2))
        parts += [part for part in ("decay if given params", "callback") if rng.random() < 0.25]

    wrappers = ["jk.scale before", "MultiSteps", "MultiSteps", "apply_if_finite", "apply_if_finite"]
    wrappers += [*sorted(SCALINGS_AFTER), "params_ema", "params_ema"]
    # A clip rounds the gradients. Muon magnifies that, and some parts jump at it.
    wrappers += ["clip"] * (recipe != "muon" and JUMPING.isdisjoint(parts))
    wrappers = list(dict.fromkeys(rng.sample(wrappers, rng.choice([0, 0, 1, 1, 2, 3]))))
    if kind == "ours" and recipe != "sgd" and rng.random() < 0.15:
        wrappers.insert(0, "host offload")
    # A handwritten one has no count, and XLA may move a pure callback without one out of a loop.
    pure = "plain" if kind == "handwritten" else "pure_callback"
    schedule = rng.choice([None] * 5 + ["plain", "debug.callback", pure])
    backend = rng.choice(["auto"] * 5 + ["reference"])
    return Optimizer(recipe, parts, kind != "ours", backend, schedule, wrappers)


def _can_skip_nan(optimizer):
    wrappers = optimizer.wrappers
    if "apply_if_finite" not in wrappers:
        return False
    # Optax's `MultiSteps` keeps a NaN for ever. And a skipped step runs the callbacks of the inner
    # optimizer here, but not in Optax's `cond`.
    calls_back = "callback" in optimizer.parts or "callback" in (optimizer.schedule or "")
    return "MultiSteps" not in wrappers[wrappers.index("apply_if_finite") :] and not calls_back


def _shapes(rng, mode, optimizer):
    shapes = {("w",): rng.choice([(3, 5), (4, 4), (7,)])}
    if "transposed" in optimizer.parts or rng.random() < 0.3:
        shapes["square",] = (4, 4)
    if rng.random() < 0.25:
        shapes["scalar",] = ()
    if rng.random() < (0.6 if "params_ema" in optimizer.wrappers else 0.25):
        shapes["a/b",] = shapes["a", "b"] = (3, 5)
    if mode.state_error:  # Only a leaf this large gets scales, or shows a bias in random rounding.
        shapes["large",] = (32, 128)
    return shapes


def _statements(rng, mode, optimizer, paths):
    needs_params = mode.has_whole_steps or NEED_PARAMS & {optimizer.recipe, *optimizer.wrappers}
    between = [_scale(rng, paths) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    before, after = [], []
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        (place,) = rng.choices(["before", "between", "after"], [1, 4, 3])
        own = {"before": before, "between": between, "after": after}[place]
        own.insert(rng.randint(0, len(own)), _aside(rng, mode, optimizer, paths, place))
    spelling = rng.choice([*TREE_SUMS, *LEAF_SUMS, "optax.apply_updates", "optax.apply_updates"])
    casts_back = spelling != "eqx.apply_updates" and (spelling in TREE_SUMS or rng.random() < 0.6)
    add = Add(spelling, rng.sample(paths, len(paths)), casts_back, 1 + (rng.random() < 0.04))
    update = Update(bool(needs_params) or rng.random() < 0.3)
    return [*before, update, *between, add, *after, Finish()]


def _scale(rng, paths):
    spelling = rng.choice([*SCALINGS, "u * k", "u * k"])
    if spelling != "u / k" and rng.random() < 0.2:
        factors = dict.fromkeys(paths, rng.choice(EXTREME_FACTORS))
    elif rng.random() < 0.3:
        factors = {path: rng.sample(FACTORS, rng.choice([0, 1, 1])) for path in paths}
    else:
        factors = dict.fromkeys(paths, (rng.choice(FACTORS),))
    return Scale(spelling, factors, rng.random() < 0.3)


def _aside(rng, mode, optimizer, paths, place):
    """A statement that the plain step does not have."""
    subjects, containers = ["params", "gradients"], ["gradients", "gradients"]
    states = ["state"] if place == "before" else ["state", "new state"]
    if "host offload" not in optimizer.wrappers:  # jnp cannot read a state in host memory.
        subjects += states
        containers += states * (mode.state_error == 0)
    if place != "before":
        subjects += ["updates"] * 3
        # A pure callback that feeds only updates which are then replaced need not run.
        containers += ["updates"] * (optimizer.schedule != "pure_callback")
    subjects += ["new params"] * 2 * (place == "after")
    # A whole step leads away from one 16-bit value, and means nothing for another.
    containers += ["params"] * (place == "after" or not mode.has_whole_steps)

    kinds = ["log"] * 3 + ["overwrite"] * 3 + ["callback"]
    match rng.choice(kinds + ["try", "try", "others"] * (place != "before")):
        case "log":
            how = rng.choice(["optax.tree.norm", "jk.global_norm", "jk.global_norm", "whole"])
            return Log(rng.choice(subjects), how)
        case "overwrite":
            return Overwrite(rng.choice(containers), rng.choice(paths))
        case "callback":
            return CallBack(rng.random() < 0.7, rng.choice(paths))
        case "try":
            return Try(rng.random() < 0.5)
    return AddToOthers()


def _enclosures(rng, kinds, length):
    enclosures, start, stop, may_repeat = [], 0, length, True
    for _ in range(rng.choice([0, 0, 1, 1, 1, 2, 3])):
        if rng.random() < 0.5:
            start, stop = sorted(rng.sample(range(start, stop + 1), 2))
        enclosure = Enclosure(rng.choice(kinds), start, stop, closes_over=rng.random() < 0.4)
        if enclosure.kind == "vmap":
            enclosure.mapped = rng.choice(["all", "gradients", "factors"])
        elif enclosure.kind == "shard_map":
            enclosure.mapped = rng.choice(["all", "nothing", "factors"])
            kinds = [kind for kind in kinds if kind != "shard_map"]
            # A loop cannot carry parameters that begin to vary over the mesh.
            may_repeat &= enclosure.mapped != "factors"
        elif enclosure.kind in LOOPS and may_repeat and (start, stop) == (0, length):
            enclosure.repeats, may_repeat = 2, False
        enclosures.append(enclosure)
    return enclosures
