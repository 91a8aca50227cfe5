"""The tier that keeps a state in host memory."""

import dataclasses

import jax

from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._offload.host_step import HostStep, on_host
from jaxopt_kernels._optimizer.calls import Call
from jaxopt_kernels._optimizer.definition import Definition
from jaxopt_kernels._optimizer.initial import Blank
from jaxopt_kernels._optimizer.transformation import Access, Tier


@dataclasses.dataclass(frozen=True)
class Host(Tier):
    budget: int

    def made(self, blank: Blank) -> jax.Array:
        return on_host(blank.array())

    def access(self, definition: Definition, gradients: Tree, state: State, params: Tree) -> Access:
        return _HostAccess(state, self.budget)


class _HostAccess(Access):
    is_offloaded = True

    def __init__(self, state: State, budget: int) -> None:
        self.state, self._budget = state, budget

    def moved(self, call: Call) -> list[Call]:
        old = call.step
        step = HostStep(old.backend, old.rule, old.slots, old.leaves, self._budget)
        inputs = {i: x._replace(state=tuple(map(on_host, x.state))) for i, x in call.inputs.items()}
        return [call._replace(step=step, inputs=inputs)]
