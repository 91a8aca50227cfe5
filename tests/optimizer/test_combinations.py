"""Random combinations of the features, held step by step to a float64 model.

The model's wrappers keep their own totals and counts. Its optimizer starts each step from our stored
values, so a step may differ from it by only one rounding, however long the run.

`JK_COMBINATIONS=100:5000 python -m pytest -m "" -k combination` draws those cases.
"""

import dataclasses
import functools
import inspect
import os
import random

import float64_model as model
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpointing import through_flax, through_orbax
from frameworks import FRAMEWORKS
from helpers import BF16, F16, F32, MODES, RECIPES, SPARSE_RECIPES, wide

import jaxopt_kernels as jk
from jaxopt_kernels._common.trees import leaf_name, leaves_with_path
from jaxopt_kernels._offload import opened
from jaxopt_kernels.reference import blocks

SEEDS = range(*map(int, os.environ.get("JK_COMBINATIONS", "0:20").split(":")))
SHAPES = {"table": (32, 130), "head": (3, 5)}  # Only the table is large enough for scales.
IDS, STEPS = 6, 8
ALL_RECIPES = RECIPES | SPARSE_RECIPES
ALL_MODES = MODES | {"float32": (F32, {}), "bfloat16": (BF16, {}), "plain_float16": (F16, {})}
WRAPPERS = ["clip", "shares", "scale", "mean", "sum", "finite", "masked", "partition", "jit"]
FIELDS = ("mu", "nu", "trace", "sum_of_squares", "linear")
RESOLUTIONS = {"int8": 2**-4, "uint8": 2**-4, "bfloat16": 2**-7, "float16": 2**-10}
RESOLUTIONS |= {"int32": 1, "uint32": 1}  # Packed 4-bit codes.
SPANS = {"int8": 247, "uint8": 63487, "int32": 11, "uint32": 32767, "float16": 2**28}


@dataclasses.dataclass
class Case:
    recipe: str
    mode: str
    backend: str
    schedule: bool
    injected: bool
    wrappers: list  # The outermost first.
    as_rows: bool  # Whether the outermost MultiSteps keeps the table's gradients as rows.
    source: str
    jit: bool
    framework: str
    checkpoint: str
    events: list  # For each step, what is special about each leaf's gradient.


def drawn(seed):
    rng = random.Random(seed)
    recipe, framework = rng.choice(list(ALL_RECIPES)), rng.choice(list(FRAMEWORKS))
    wrappers = rng.sample(WRAPPERS, rng.randint(0, 4))
    if recipe in RECIPES and (place := rng.choice([None, "host", "disk"])):
        wrappers.insert(rng.randint(0, len(wrappers)), place)
    checkpointers = ["ours"] + ["orbax"] * ("disk" not in wrappers)
    checkpointers += ["flax"] * ("disk" not in wrappers and framework in ("plain", "linen"))
    # A window cannot tell zeros from None, so a leaf gets one or the other.
    takes_none = FRAMEWORKS[framework].takes_none and not {"jit", "disk"} <= set(wrappers)
    nothing = {name: rng.choice(["zeros", "none"]) if takes_none else "zeros" for name in SHAPES}
    odd = ["spike", "nan", "inf"]
    return Case(
        *(recipe, rng.choice(list(ALL_MODES)), rng.choice(["auto", "auto", "reference"])),
        *(rng.random() < 0.3, rng.random() < 0.2, wrappers, rng.random() < 0.5),
        *(rng.choice(["dense", "rows", "lookup", "indexing"]), rng.random() < 0.7, framework),
        rng.choice(checkpointers),
        [
            {k: rng.choices([None, nothing[k], *odd], [12, 4, 2, 1, 1])[0] for k in SHAPES}
            for _ in range(STEPS)
        ],
    )


def rate_at(case, count):
    rate = ALL_RECIPES[case.recipe][1]["learning_rate"]
    return rate / (1 + count) if case.schedule else rate


def _for_leaves(function):
    return lambda tree: jax.tree.map_with_path(lambda path, _: function(leaf_name(path)), tree)


def transformation(case, directory):
    name, arguments = ALL_RECIPES[case.recipe]
    factory = getattr(jk, name)
    arguments = arguments | ALL_MODES[case.mode][1] | {"backend": case.backend}
    if case.schedule:
        arguments["learning_rate"] = functools.partial(rate_at, case)
    if case.injected:
        static = {"state_dtype"} & inspect.signature(factory).parameters.keys()
        factory = optax.inject_hyperparams(factory, static, hyperparam_dtype=F32)
    tx = factory(**arguments)
    windows = [i for i, wrapper in enumerate(case.wrappers) if wrapper in ("mean", "sum")]
    for place, wrapper in reversed(list(enumerate(case.wrappers))):
        rows = None
        if case.as_rows and [place] == windows[:1]:
            rows = _for_leaves(lambda name: 2 * SHAPES["table"][0] if "table" in name else None)
        match wrapper:
            case "clip":
                tx = optax.chain(jk.clip_by_global_norm(10.0, backend=case.backend), tx)
            case "shares":
                tx = optax.chain(jk.clip_by_shares(10.0, backend=case.backend), tx)
            case "scale":
                tx = optax.chain(jk.scale(0.3), tx)
            case "mean" | "sum":
                tx = jk.MultiSteps(tx, 2, wrapper == "mean", sparse_rows=rows, backend=case.backend)
            case "finite":
                tx = jk.apply_if_finite(tx, STEPS, backend=case.backend)
            case "masked":
                tx = optax.masked(tx, lambda _: True)
            case "partition":
                tx = optax.partition({"all": tx, "none": jk.sgd(1.0)}, lambda _: "all")
            case "jit":
                tx = optax.GradientTransformation(tx.init, jax.jit(tx.update))
            case "host" | "disk":
                tx = jk.offload(tx, directory if wrapper == "disk" else None)
    return tx


def model_wrappers(case, rounding):
    sizes = {name: np.prod(shape) for name, shape in SHAPES.items()}
    shares = {name: size / sum(sizes.values()) for name, size in sizes.items()}
    makers = {
        "shares": lambda: model.ClipByShares(10.0, rounding, shares),
        "clip": lambda: model.Clip(10.0, rounding),
        "scale": lambda: model.Scale(0.3, rounding),
        "mean": lambda: model.Window(2, True, rounding),
        "sum": lambda: model.Window(2, False, rounding),
        "finite": model.IfFinite,
    }
    return [makers[wrapper]() for wrapper in case.wrappers if wrapper in makers]


def batch_for(events, rng, dtype):
    """The ids of the table's rows, and the values of each leaf's gradient."""
    batch = {"ids": rng.integers(0, 8, IDS).astype(np.int32)}
    for name, shape in (SHAPES | {"table": (IDS, SHAPES["table"][1])}).items():
        values = rng.normal(size=shape) * (events[name] != "zeros")
        if odd := {"spike": 5000, "nan": np.nan, "inf": np.inf}.get(events[name]):
            values.flat[rng.integers(values.size)] = odd
        batch[name] = None if events[name] == "none" else values.astype(dtype)
    return batch


def gradients_of(source, params, batch):
    table, ids, rows = params["table"], batch["ids"], batch["table"]
    if rows is None:
        gradient = None
    elif source == "lookup":
        gradient = jax.grad(lambda t: (jk.embedding_lookup(t, ids) * rows).sum())(table)
    elif source == "indexing":
        gradient = jk.value_and_grad(lambda t: (t[ids] * rows).sum())(table)[1]
    else:
        gradient = jk.sparse_gradient(table, ids, rows)
        gradient = gradient * 1 if source == "dense" else gradient
    return {"table": gradient, "head": batch["head"]}


def model_gradients(batch, rounding):
    gradients = dict.fromkeys(SHAPES)
    for name, ids in {"table": batch["ids"], "head": np.arange(3)}.items():
        if batch[name] is not None:
            # Where the model has a NaN, it holds us to nothing.
            values = np.where(np.isfinite(wide(batch[name])), wide(batch[name]), np.nan)
            gradients[name] = model.Gradient(np.zeros(SHAPES[name]), np.zeros(SHAPES[name]))
            np.add.at(gradients[name].value, ids, values)
            np.add.at(gradients[name].error, ids, np.abs(values) * rounding * (name == "table"))
    return gradients


def named(tree):
    return {leaf_name(path): np.array(leaf) for path, leaf in leaves_with_path(tree)}


def stored(run):
    """For each leaf: its master `p` and its slots in float64, and how finely each is stored."""
    arrays = named(opened.loaded(opened.Opened(run.state, "state").tree))
    masters, params = named(jk.master_params(run.state, run.params)), named(run.params)

    def find(ending):
        return [x for path, x in arrays.items() if f"/{path}".endswith(f"/{ending}")]

    result = {}
    for name in SHAPES:
        dtype = (masters if find(f"remainders/{name}") else params)[name].dtype
        own = result[name] = {"p": (wide(masters[name]), dtype, 0)}
        for field in FIELDS:
            if scales := find(f"scales/{field}/{name}"):
                (codes,) = (x for x in find(f"{field}/{name}") if x is not scales[0])
                values = wide(
                    jax.jit(blocks.decode, static_argnums=2)(codes, scales[0], SHAPES[name][1])
                )
                assert np.isfinite(values).all()
                span = SPANS[codes.dtype.name]
                own[field] = values, codes.dtype, scales[0].max(1, keepdims=True) / span
            elif found := find(f"{field}/{name}"):
                own[field] = wide(found[0]), found[0].dtype, 0
    return result


def check_leaf(old, new, bounds, rounding):
    spoiled = functools.reduce(np.logical_or, (~np.isfinite(x.T) for x, _ in bounds.values())).T
    for field, (low, high) in bounds.items():
        (before, _, _), (after, dtype, floor) = old[field], new[field]
        size = np.maximum(np.abs(low), np.abs(high))
        slack = (RESOLUTIONS.get(dtype.name, 0) + 3e-7) * (size + floor) + 2**-24 * (dtype == F16)
        # An update may be rounded before it is added, and float32 arithmetic cancels.
        slack += (rounding if field == "p" else 1e-5) * np.abs(high - before)
        slack += 2e-5 * np.nanmax(np.abs(high - before), initial=0) if field != "p" else 1e-6
        held = np.isfinite(slack) & ~(spoiled if low.ndim == 2 else spoiled.any(1))
        wrong = held & ~((low - slack <= after) & (after <= high + slack))
        assert not wrong.any(), f"{field}: {after[wrong]} is not in {low[wrong]}, {high[wrong]}"


def through_ours(saved, target, folder):
    jk.save_offloaded(folder / "saved.jk", saved)
    return jk.restore_offloaded(folder / "saved.jk", target)


def marked(seed):
    case = drawn(seed)
    marks = [pytest.mark.nnx] * (case.framework == "nnx")
    if "jit" in case.wrappers and not case.jit:  # No program then shows how the updates are added.
        marks.append(pytest.mark.filterwarnings("ignore:.*leave the jitted function"))
    return pytest.param(seed, marks=marks)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::jaxopt_kernels.DenseGradientWarning")
@pytest.mark.parametrize("seed", list(map(marked, SEEDS)))
@np.errstate(all="ignore")
def test_a_combination_follows_the_model(seed, tmp_path):
    print(case := drawn(seed))
    rng, dtype = np.random.default_rng(seed), ALL_MODES[case.mode][0]
    rounding = RESOLUTIONS.get(np.dtype(dtype).name, 0) + 1e-4
    start = {k: (0.05 * rng.normal(size=shape)).astype(dtype) for k, shape in SHAPES.items()}
    tx = transformation(case, tmp_path / "scratch")

    def new_run():
        own = functools.partial(gradients_of, case.source)
        return FRAMEWORKS[case.framework](tx, jax.tree.map(jnp.array, start), own, case.jit)

    run, wrappers = new_run(), model_wrappers(case, rounding)
    optimizer, count, old = model.Optimizer(*ALL_RECIPES[case.recipe]), 0, stored(run)
    for step, events in enumerate(case.events):
        if step == 3:  # In the middle of a window.
            through = {"ours": through_ours, "orbax": through_orbax, "flax": through_flax}
            run.state = through[case.checkpoint](run.state, new_run().state, tmp_path)
        run.step(jax.tree.map(jnp.asarray, batch := batch_for(events, rng, dtype)))
        new, given = stored(run), model_gradients(batch, rounding)
        for wrapper in wrappers:
            given = given and wrapper(given)
        count += given is not None
        for name in SHAPES:
            slots = {field: x for field, (x, _, _) in old[name].items()}
            if not (given and given[name]):
                np.testing.assert_equal({f: x for f, (x, _, _) in new[name].items()}, slots)
                continue
            dtypes = [own.name for field, (_, own, _) in old[name].items() if field != "p"]
            resolution = max((RESOLUTIONS.get(own, 0) for own in dtypes), default=0)
            p, rate = slots.pop("p"), rate_at(case, count - 1)
            bounds = optimizer.bounds(rate, count, given[name], p, slots, resolution)
            check_leaf(old[name], new[name], bounds, rounding)
        old = new
