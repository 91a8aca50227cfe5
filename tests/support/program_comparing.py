"""Holds the outcome of a drawn program to Optax's, as closely as its precision mode allows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from program_optimizers import MODES
from program_running import STEPS
from program_statements import Add, Overwrite

import jaxopt_kernels as jk

FLOAT32_PLACE = 2.0**-23
ARITHMETIC_ERROR = 5e-5  # Of a float32 step or moment, as a part of its leaf's largest.
MUON_ERROR = 2e-3  # Its iteration magnifies rounding some 500 times.
LARGEST_GAIN = 32  # No drawn scalings together magnify a whole step more.


def _named(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _pairs(got, want):
    got, want = _named(got), _named(want)
    assert got.keys() == want.keys()
    return [(name, np.asarray(got[name]), np.asarray(want[name])) for name in want]


def _largest(array):
    return np.nanmax(np.abs(array.astype(np.float64)), initial=0)


def _assert_within(what, got, want, slack):
    assert got.shape == want.shape, what
    got, want = got.astype(np.float64), want.astype(np.float64)
    wrong = ~((np.abs(got - want) <= slack) | (np.isnan(got) & np.isnan(want)))
    assert not wrong.any(), f"{what}: {got[wrong][:4]} should be {want[wrong][:4]}"


class Comparison:
    """`want` is Optax's outcome: in float32 for that mode, and in float64 for the others."""

    def __init__(self, program, got, want):
        self.program, self.mode, self.got, self.want = program, MODES[program.mode], got, want
        self.is_float32 = program.mode == "float32"
        self.last_place = float(jnp.finfo(self.mode.dtype).eps)  # As a part of the value, at most.
        (add,) = (own for own in program.statements if isinstance(own, Add))
        self.sums = STEPS * add.times * math.prod(own.repeats for own in program.enclosures)
        # A clipped 16-bit gradient may be rounded on its way to the optimizer.
        is_rounded = "clip" in program.optimizer.wrappers
        self.moment_error = ARITHMETIC_ERROR + self.mode.state_error
        self.moment_error += 2 * self.last_place * is_rounded
        self.step_error = self.moment_error + MUON_ERROR * (program.optimizer.recipe == "muon")

        history = jax.tree.map(lambda *own: np.stack(own), *want.params)
        self.sizes = _named(jax.tree.map(lambda x: np.abs(x).max(0), history))
        self.distances = _named(jax.tree.map(lambda x: np.abs(np.diff(x, axis=0)).sum(0), history))
        # How far a parameter may be from Optax's, leaving out any master behind it.
        roundings = 2 if self.mode.has_masters else self.sums + 1
        self.param_error = roundings * self.last_place * max(map(_largest, self.sizes.values()))
        self.param_error += self.step_error * max(map(_largest, self.distances.values()))

    def check(self):
        self.check_dtypes()
        self.check_weights()
        self.check_state()
        self.check_logs()
        self.check_events()

    def check_dtypes(self):
        # As the manual says, float32 zeros in place of an update widen the weight where we cannot see.
        statements = self.program.statements
        is_zeroed = any(isinstance(x, Overwrite) and x.container == "updates" for x in statements)
        is_uncast = any(isinstance(x, Add) and not x.casts_back for x in statements)
        allowed = [self.mode.dtype, *[np.float32] * (is_zeroed and is_uncast)]
        for name, param in _named(self.got.params).items():
            assert param.dtype in allowed, f"the parameter {name} became {param.dtype}"
        if self.is_float32:
            got, want = ((own.state, own.logs) for own in (self.got, self.want))
            for name, ours, theirs in _pairs(got, want):
                assert ours.dtype == theirs.dtype, name

    def check_weights(self):
        weights = jk.master_params(self.got.state, self.got.params[-1])
        is_stochastic = self.mode.has_whole_steps and not self.mode.has_masters
        place = self.last_place if is_stochastic else FLOAT32_PLACE
        for name, got, want in _pairs(weights, self.want.params[-1]):
            distance = self.distances[name]
            rounding = place * (self.sizes[name] + distance.max())
            slack = self.sums * rounding + self.step_error * distance.max()
            _assert_within(f"the weight {name}", got, want, slack)
            if is_stochastic:
                # Random roundings cancel, but lost steps all lag. By Hoeffding's inequality,
                # chance passes this bound once in 10^13 times.
                lag = np.sum((want - got) * np.sign(want - _named(self.want.params[0])[name]))
                chance = 4 * np.sqrt(self.sums * np.sum(rounding**2))
                bound = chance + self.step_error * distance.sum()
                assert abs(lag) <= bound, f"the weights {name} lag by {lag}"

    def check_state(self):
        state = self.got.state
        if not self.is_float32:
            like = jax.tree.map(
                lambda x: x.astype(np.float32) if x.dtype == np.float64 else x, self.want.state
            )
            state = jk.convert_state(jax.tree.map(np.asarray, state), like)
        for name, got, want in _pairs(state, self.want.state):
            slack = self.moment_error * _largest(want) * (want.dtype.kind not in "biu")
            if ".ema" in name:  # It has the parameters' dtype, and is rounded in every step.
                slack = self.param_error + self.sums * self.last_place * 2 * _largest(want)
            _assert_within(f"the state {name}", got, want, slack)

    def check_logs(self):
        for name, got, want in _pairs(*map(self._comparable, (self.got.logs, self.want.logs))):
            # A norm may be summed in its leaves' dtype.
            slack = (self.step_error + 4 * self.last_place) * _largest(want)
            elements = sum(x.size for x in self.sizes.values()) if want.ndim == 0 else 1
            if "params'" in name:
                slack += self.param_error * math.sqrt(elements)
            elif "updates'" in name and self.mode.has_whole_steps:
                slack += LARGEST_GAIN * self.param_error * math.sqrt(elements)
            _assert_within(f"the step and log {name}", got, want, slack)

    def _comparable(self, logs):
        """A state in a precision mode has codes and remainders, where Optax's has none."""
        return [
            {k: v for k, v in own.items() if self.is_float32 or not k.endswith("state")}
            for own in logs
        ]

    def check_events(self):
        got, want = dict(self.got.events), dict(self.want.events)
        if "MultiSteps" in self.program.optimizer.wrappers:
            # Optax's traces its inner optimizer once more, to learn the shapes of the updates.
            want |= {k: got[k] for k in want if "traced" in k and want[k] == 2 * got.get(k, 0)}
        if any(x.dtype != self.mode.dtype for x in jax.tree.leaves(self.got.params)):
            # JAX traces the step again for the widened weight that `check_dtypes` let pass.
            want |= {k: got[k] for k in want if "traced" in k and got.get(k, 0) == 2 * want[k]}
        assert got == want, f"Python ran {got}, but with Optax {want}"
