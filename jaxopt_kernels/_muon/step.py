"""One step of Muon on many leaves."""

import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._common.types import ArrayType
from jaxopt_kernels._dense.dense_step import DenseStep
from jaxopt_kernels._dense.step import flat
from jaxopt_kernels._muon import rounds
from jaxopt_kernels._muon.directions import Directions
from jaxopt_kernels._muon.elementwise import Elementwise, Results
from jaxopt_kernels._muon.forms import Settings
from jaxopt_kernels._muon.matrices import Matrices
from jaxopt_kernels._offload.offloaded_step import OffloadedStep
from jaxopt_kernels._xla import native, shards
from jaxopt_kernels._xla.operation import Batch, Derivative, Lowering, Operation, Run, Tangents
from jaxopt_kernels._xla.surroundings import Surroundings

# One device needs several float32 copies of a matrix, so a larger one stays in its shards.
_MOST_ELEMENTS_ON_ONE_DEVICE = 2**28


@dataclasses.dataclass(frozen=True, repr=False)
class MuonStep(DenseStep):
    """After a `Step`'s operands come the coefficients, then the number of steps if it is traced.

    It works in rounds. In each, an ordinary step with the rule `Momentum` advances `mu`, XLA
    orthogonalises the matrices, and one with the rule `Average` adds them to the weights. The
    leaves that are not matrices have rounds of their own, and rows of scalars with Adam's rule.
    """

    # A step without leaves. Its class suits where the state is kept, such as `HostStep` for host
    # memory.
    template: DenseStep
    settings: Settings
    matrices: tuple[tuple[str, Matrices], ...]  # By the name of each leaf that has any.
    mesh: tuple[tuple[str, int], ...] = ()  # The axes' sizes, if the step runs on shards.

    ends_with_state: ClassVar = False

    @functools.cached_property
    def _matrices(self) -> dict[int, Matrices]:
        """By the leaf's place in the step."""
        names, found = (leaf.about.name for leaf in self.leaves), dict(self.matrices)
        return {i: found[name] for i, name in enumerate(names) if name in found}

    @property
    def _plain(self) -> DenseStep:
        """The template with this step's leaves. It answers what depends on where the state is."""
        return dataclasses.replace(self.template, leaves=self.leaves, measures=self.measures)

    @property
    def traits(self) -> dict[str, Any]:  # type: ignore[override]
        return self.template.traits

    @property
    def can_measure(self) -> bool:
        return self.template.can_measure

    def check_devices(self, count: int) -> None:
        self.template.check_devices(count)

    def batched(self, batch: Batch) -> Sequence[jax.Array] | None:
        return self.template.batched(batch)

    def jvp(self, primals: Sequence[jax.Array], tangents: Tangents) -> Derivative | None:
        return self.template.jvp(primals, tangents)

    def ordered(
        self, platform: str, around: Surroundings, *operands: jax.Array
    ) -> Sequence[jax.Array]:
        return self._plain.ordered(platform, around, *operands)

    def loses_to_reference(
        self, platform: str, types: Sequence[ArrayType], around: Surroundings
    ) -> None:
        return None  # XLA cannot fuse across the matrix products either.

    def on_platform(self, platform: str) -> Self:
        return dataclasses.replace(self, settings=self.settings._replace(platform=platform))

    def scheduled(
        self, types: Sequence[ArrayType], around: Surroundings, runs_kernel: bool
    ) -> Operation:
        plain = self._plain.scheduled(types, around, native.takes_shortcuts(self.backend))
        assert isinstance(plain, DenseStep)
        template = dataclasses.replace(plain, leaves=())
        return dataclasses.replace(self, leaves=plain.leaves, template=template)

    @property
    def needs_shards(self) -> bool:
        return True

    def _splitting_leaves(self, types: Sequence[ArrayType]) -> list[bool]:
        splits, inputs = super()._splitting_leaves(types), list(self.inputs(types[1:]))
        for i, view in self._matrices.items():
            whole = view._replace(spec=shards.spec_of(inputs[i].gradient)).stack(
                inputs[i].gradient.shape
            )
            splits[i] &= (
                not whole.piece_axes or whole.kind.piece_size <= _MOST_ELEMENTS_ON_ONE_DEVICE
            )
        return splits

    def on_shards(
        self, run: Run, types: Sequence[ArrayType], *operands: jax.Array
    ) -> Sequence[jax.Array]:
        mesh = shards.explicit_mesh(types)
        axes = [x for x in mesh.axis_names if x not in mesh.manual_axes and mesh.shape[x] > 1]
        matrices, inputs = [], list(self.inputs(types[1:]))
        for i, view in self._matrices.items():
            spec = (
                tuple(x for x in names if x in axes) for names in shards.spec_of(inputs[i].gradient)
            )
            matrices.append((self.leaves[i].about.name, view._replace(spec=tuple(spec))))
        sizes = tuple((axis, mesh.shape[axis]) for axis in axes)
        settings = self.settings._replace(on_mesh=bool(axes))
        step = dataclasses.replace(self, matrices=tuple(matrices), mesh=sizes, settings=settings)
        return DenseStep.on_shards(step, run, types, *operands)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return self._in_rounds(None, operands)

    def kernel(self, lowering: Lowering, *operands: jax.Array) -> list[jax.Array]:
        return self._in_rounds(lowering, operands)

    def _in_rounds(
        self, lowering: Lowering | None, operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """Without a `lowering`, the ordinary steps run their reference."""
        scalars, inputs = operands[0], dict(enumerate(self.inputs(operands[1:])))
        extra, mesh = operands[1 + len(flat(inputs.values())) :], dict(self.mesh)
        steps = Elementwise(self._plain, lowering)
        directions = Directions(self.settings, self.leaves, self._matrices, mesh, *extra)
        stacks = {i: view.stack(inputs[i].gradient.shape) for i, view in self._matrices.items()}
        parts = list(rounds.of([leaf.turn for leaf in self.leaves], stacks, mesh))
        outputs: Results = {}
        norms = []
        # A round waits for an earlier one, or XLA would hold the matrices of many at once. A CPU
        # runs two at a time, so that one's products fill the cores while the other does small sums.
        lag = 2 if self.settings.platform == "cpu" and not mesh else 1
        has_turns = any(leaf.turn for leaf in self.leaves)
        for part, earlier in zip(parts, [*[list[int]()] * lag, *parts], strict=False):
            if earlier or has_turns:
                awaited = self._awaited(part, outputs)
                gradients = jax.lax.optimization_barrier([inputs[i].gradient for i in awaited])
                for i, gradient in zip(awaited, gradients, strict=True):
                    inputs[i] = inputs[i]._replace(gradient=gradient)
                done = {i: outputs[i] for i in earlier}
                # A kernel cannot take results in host memory, so only the barrier waits for those.
                if lowering and not isinstance(self.template, OffloadedStep):
                    scalars = self.after(lowering, operands[0], [*flat(done.values()), *gradients])
                    awaited, done = part, {}
                scalars, waiting, done = jax.lax.optimization_barrier(
                    (scalars, {i: inputs[i] for i in awaited}, done)
                )
                inputs, outputs = inputs | waiting, outputs | done
            arrays = {i: inputs[i] for i in part}
            new, measured = (
                steps.around(directions.of, scalars, arrays)
                if part[0] in stacks
                else steps.adam(scalars, arrays)
            )
            outputs |= new
            norms.append(measured)
        places = np.argsort(list(outputs))
        return flat(outputs[i] for i in sorted(outputs)) + [
            jnp.concatenate(vectors)[places] for vectors in zip(*norms, strict=True)
        ]

    def _awaited(self, part: Sequence[int], done: Container[int]) -> list[int]:
        """The leaves whose gradients a round must wait for.

        They are the unfinished leaves whose gradients are computed from the round's weights,
        followed by the round's own leaves.
        """
        names = {name for i in part for name in self.leaves[i].awaits}
        others = (i for i, leaf in enumerate(self.leaves) if leaf.about.name in names)
        return [*(i for i in others if i not in done and i not in part), *part]
