"""A whole run of PPO on CartPole in one `scan`: thousands of steps of a very small policy.

The environment is that of Barto, Sutton and Anderson (1983), and PPO that of Schulman et al. (2017).
"""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks.timing import OURS, Contender, Elapsed, Result, race

CARTS, HORIZON, EPOCHS, MINIBATCHES, ITERATIONS = 4, 128, 4, 4, 50
DISCOUNT, TRACE_DECAY, TRUST = 0.99, 0.95, 0.2
RATE = optax.linear_schedule(2.5e-4, 0.0, ITERATIONS * EPOCHS * MINIBATCHES)

Layers = list[tuple[jax.Array, jax.Array]]
Policy = dict[str, Layers]


class Experience(NamedTuple):
    seen: jax.Array
    action: jax.Array
    log_probability: jax.Array
    value: jax.Array
    has_fallen: jax.Array


def first_policy(key: jax.Array) -> Policy:
    """An actor and a critic, with 9,155 parameters together."""

    def layers(key: jax.Array, *widths: int) -> Layers:
        return [
            (jax.random.normal(jax.random.fold_in(key, i), (n, m)) / n**0.5, jnp.zeros(m))
            for i, (n, m) in enumerate(itertools.pairwise(widths))
        ]

    actor, critic = jax.random.split(key)
    return {"actor": layers(actor, 4, 64, 64, 2), "critic": layers(critic, 4, 64, 64, 1)}


def _judge(policy: Policy, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each action's log-probability, and the state's value."""

    def network(layers: Layers) -> jax.Array:
        x = seen
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    return jax.nn.log_softmax(network(policy["actor"])), network(policy["critic"])[:, 0]


def _upright(key: jax.Array) -> jax.Array:
    return jax.random.uniform(key, (CARTS, 4), minval=-0.05, maxval=0.05)


def _pushed(carts: jax.Array, action: jax.Array) -> jax.Array:
    _, speed, angle, spin = carts.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (20.0 * action - 10.0 + 0.05 * spin**2 * sin) / 1.1
    turning = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return carts + 0.02 * jnp.stack([speed, push - 0.05 * turning * cos / 1.1, spin, turning], 1)


def _played(policy: Policy, carts: jax.Array, key: jax.Array) -> tuple[jax.Array, Experience]:
    def move(carts: jax.Array, key: jax.Array) -> tuple[jax.Array, Experience]:
        choosing, resetting = jax.random.split(key)
        logs, value = _judge(policy, carts)
        action = jax.random.categorical(choosing, logs)
        moved = _pushed(carts, action)
        has_fallen = (abs(moved[:, 0]) > 2.4) | (abs(moved[:, 2]) > 0.2095)
        experience = Experience(carts, action, logs[jnp.arange(CARTS), action], value, has_fallen)
        return jnp.where(has_fallen[:, None], _upright(resetting), moved), experience

    return jax.lax.scan(move, carts, jax.random.split(key, HORIZON))


def _advantages(played: Experience, last_value: jax.Array) -> jax.Array:
    def earlier(later: Any, now: Experience) -> Any:
        advantage, value = later
        discount = DISCOUNT * ~now.has_fallen
        advantage = 1.0 + discount * (value + TRACE_DECAY * advantage) - now.value
        return (advantage, now.value), advantage

    return jax.lax.scan(earlier, (jnp.zeros(CARTS), last_value), played, reverse=True)[1]


def _loss(policy: Policy, played: Experience, advantage: jax.Array) -> jax.Array:
    logs, value = _judge(policy, played.seen)
    ratio = jnp.exp(jnp.where(played.action, logs[:, 1], logs[:, 0]) - played.log_probability)
    gain = jax.nn.standardize(advantage)
    surrogate = jnp.minimum(ratio * gain, ratio.clip(1 - TRUST, 1 + TRUST) * gain)
    error, entropy = value - played.value - advantage, -(jnp.exp(logs) * logs).sum(1)
    return (0.25 * error**2 - surrogate - 0.01 * entropy).mean()


def training(tx: optax.GradientTransformation) -> Callable[[jax.Array], jax.Array]:
    """From a key to the number of poles that fell in each iteration."""

    def learn(learner: Any, minibatch: Any) -> Any:
        policy, state = learner
        updates, state = tx.update(jax.grad(_loss)(policy, *minibatch), state, policy)
        return (optax.apply_updates(policy, updates), state), None

    def iteration(carry: Any, key: jax.Array) -> Any:
        learner, carts = carry
        playing, shuffling = jax.random.split(key)
        carts, played = _played(learner[0], carts, playing)
        batch = played, _advantages(played, _judge(learner[0], carts)[1])

        def epoch(learner: Any, key: jax.Array) -> Any:
            order = jax.random.permutation(key, CARTS * HORIZON).reshape(MINIBATCHES, -1)
            minibatches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], batch)
            return jax.lax.scan(learn, learner, minibatches)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(shuffling, EPOCHS))
        return (learner, carts), played.has_fallen.sum()

    def train(key: jax.Array) -> jax.Array:
        policy = first_policy(key)
        carry = (policy, tx.init(policy)), _upright(key)
        return jax.lax.scan(iteration, carry, jax.random.split(key, ITERATIONS))[1]

    return jax.jit(train)


def _timed(train: Callable[[jax.Array], jax.Array], clock: Callable[[], float]) -> Contender:
    key = jax.random.key(0)

    def run() -> Elapsed:
        start = clock()
        train(key).block_until_ready()
        return Elapsed(clock() - start)

    return run


def ppo(rounds: int) -> Iterator[Result]:
    libraries = {OURS: (jk, jk), "Optax": (optax, optax), "ours with Optax's clip": (optax, jk)}
    runs = {
        name: training(optax.chain(first.clip_by_global_norm(0.5), second.adam(RATE, eps=1e-5)))
        for name, (first, second) in libraries.items()
    }
    for kind, clock in {"elapsed": time.perf_counter, "processor": time.process_time}.items():
        contenders = {name: _timed(train, clock) for name, train in runs.items()}
        yield race(f"PPO, {kind} time", contenders, rounds)
