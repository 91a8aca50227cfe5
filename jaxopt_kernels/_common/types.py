"""Names for the values that Python's types cannot describe, so that signatures still can."""

from typing import Any, TypeAlias

Tree: TypeAlias = Any  # A pytree: parameters, gradients, updates, or something shaped like them.
State: TypeAlias = Any  # What a transformation's `init` or `update` returned, or a part of that.
StateClass: TypeAlias = Any  # A named tuple's class, such as `optax.ScaleByAdamState`.
Prefix: TypeAlias = Any  # A prefix of the parameters' tree, or a function that returns one.
KeyPath: TypeAlias = tuple[Any, ...]  # The keys that lead from a tree's root to one leaf.
Key: TypeAlias = tuple[str, ...]  # Those keys as text, the same with or without Flax's variables.
Shaped: TypeAlias = Any  # Anything with a `shape` and a `dtype`, whether or not it has values.
ArrayType: TypeAlias = Any  # What `jax.typeof` returns: a shape, a dtype and a sharding.
Integers: TypeAlias = Any  # Ids or lengths as a user gives them: a JAX or NumPy array, or a list.
Rate: TypeAlias = Any  # A number, or a schedule: a function from the step count to a number.
