"""Finds the copies of whole arrays in the text of a compiled program."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxopt_kernels._xla.records import Record

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_ARRAY = re.compile(r"\w+\[([\d,]*)\](\{[\d,]*)?")
_VIEWS = ("bitcast", "get-tuple-element", "copy-done")


class Copy(NamedTuple):
    shape: tuple[int, ...]
    # The argument's name, if this is a copy of one of the program's arguments.
    argument: str | None
    donated: bool  # Whether that argument's memory is reused for a result.
    feeds: bool  # Whether one of our calls takes it.


@dataclasses.dataclass
class _Instruction:
    name: str
    type: str
    opcode: str
    operands: str
    rest: str

    @property
    def sources(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.operands)

    @property
    def fuses(self) -> str | None:
        return re.findall(r"calls=%([\w.-]+)", self.rest)[0] if self.opcode == "fusion" else None

    @property
    def is_ours(self) -> bool:
        return 'custom_call_target="jaxopt_kernels_' in self.rest


class Program:
    def __init__(self, text: str) -> None:
        self._entry, self._bodies = "", {}
        for match in _COMPUTATION.finditer(text):
            self._bodies[match[2]] = [
                _Instruction(*fields) for fields in _INSTRUCTION.findall(match[0])
            ]
            self._entry = match[2] if match[1] else self._entry
        self._finds_calls = bool(self._entry) and any(
            call.is_ours and call.sources and _ARRAY.search(call.type)
            for body in self._bodies.values()
            for call in body
        )
        head = text.partition("\n")[0]
        self._donated = set(re.findall(r"\((\d+), \{\}, \w+-alias\)", head))
        self._devices = int((re.findall(r"num_partitions=(\d+)", head) or [1])[0])

    def shows(self, record: Record) -> bool:
        """Whether this module's patterns can still read the text of the compiled program.

        XLA may change its text format, and then finding no copy would prove nothing. So the
        patterns must find what is sure to be there: one of our custom calls if the record ran a
        kernel, and otherwise the entry computation.
        """
        return self._finds_calls if record.platform else bool(self._bodies.get(self._entry))

    def may_be(self, shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
        """Whether an array of `shape` can be a leaf of the shape `whole`, or a shard of one."""
        shape = shape[1:] if shape[:1] == (1,) and len(shape) == len(whole) + 1 else shape
        if len(shape) != len(whole) or any(
            not n or w % n for n, w in zip(shape, whole, strict=True)
        ):
            return False
        return self._devices % (math.prod(whole) // math.prod(shape)) == 0

    def scatters_into(self, whole: tuple[int, ...]) -> bool:
        """Whether the program scatters into a leaf of the shape `whole`, or into a shard of one.

        That is how the dense gradient of a table is made.
        """
        return any(
            (
                instruction.opcode == "scatter"
                or re.search(r'op_name="[^"]*scatter-add', instruction.rest)
            )
            and (array := _ARRAY.match(instruction.type))
            and self.may_be(_shape(array), whole)
            for body in self._bodies.values()
            for instruction in body
        )

    def copies(self) -> Iterator[Copy]:
        """Yields the copies of arguments, and of the arrays that pass through loops or kernels.

        These are the copies of an argument of the program, of an operand of a loop or branch, of a
        branch's result, and of an operand or result of a kernel. A copy into another layout or
        memory is left out, since it is work that the model or an offload asked for.
        """
        fused = {instruction.fuses for body in self._bodies.values() for instruction in body}
        for name in self._bodies:
            yield from () if name in fused else self._copies_in(name)

    def _is_copy(self, instruction: _Instruction) -> bool:
        opcodes = (
            {x.opcode for x in self._bodies[instruction.fuses]}
            if instruction.fuses
            else {instruction.opcode}
        )
        return (
            opcodes - {"parameter", "bitcast"} == {"copy"} and "transpose" not in instruction.name
        )

    def _copies_in(self, name: str) -> Iterator[Copy]:
        body = self._bodies[name]
        by_name = {instruction.name: instruction for instruction in body}
        taken = {
            source for instruction in body if instruction.is_ours for source in instruction.sources
        }
        for instruction in filter(self._is_copy, body):
            array, source = _ARRAY.match(instruction.type), by_name[instruction.sources[0]]
            before = _ARRAY.match(source.type)
            if not (array and before) or (
                _shape(array) == _shape(before) and array[0] != before[0]
            ):
                continue
            while source.opcode in _VIEWS:
                source = by_name[source.sources[0]]
            feeds = instruction.name in taken
            if not (feeds or source.is_ours or source.opcode in ("parameter", "conditional")):
                continue
            if name == self._entry and source.opcode == "parameter":
                label = re.findall(r'op_name="(.*?)"', source.rest) or [source.name]
                donated = source.operands in self._donated
                yield Copy(_shape(array), label[0].replace("\\'", "'"), donated, feeds)
            else:
                yield Copy(_shape(array), None, True, feeds)


def _shape(array: re.Match[str]) -> tuple[int, ...]:
    return tuple(int(size) for size in array[1].split(",") if size)
