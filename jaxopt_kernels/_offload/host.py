"""The tier that keeps a state in host memory."""

import dataclasses

from jaxopt_kernels._common.types import State, Tree
from jaxopt_kernels._offload.host_step import HostStep, on_host
from jaxopt_kernels._offload.offloaded_step import check_one_device
from jaxopt_kernels._optimizer import calls, initial, planning, request, results
from jaxopt_kernels._optimizer.definition import Definition, Rows
from jaxopt_kernels._optimizer.transformation import Tier


@dataclasses.dataclass(frozen=True)
class Host(Tier):
    budget: int

    def init(self, definition: Definition, params: Tree) -> State:
        check_one_device(params)
        return initial.filled(initial.blank_state(definition, params), lambda x: on_host(x.array()))

    def update(
        self, definition: Definition, gradients: Tree, state: State, params: Tree
    ) -> tuple[Tree, State]:
        asked = request.checked(definition, gradients, state, params)
        plan = planning.plan(asked, Rows.DENSE)
        outputs = calls.run(map(self._from_host, calls.of(asked, plan)))
        return results.noted(asked, outputs)

    def _from_host(self, call: calls.Call) -> calls.Call:
        step = call.step
        return call._replace(
            step=HostStep(
                step.backend,
                step.rule,
                step.slots,
                step.leaves,
                self.budget,
                scaled_later=step.scaled_later,
            ),
            inputs={
                i: x._replace(state=tuple(map(on_host, x.state))) for i, x in call.inputs.items()
            },
        )
