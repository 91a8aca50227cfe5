"""Finds the copies of whole arrays in the text of a compiled program."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_ARRAY = re.compile(r"\w+\[([\d,]*)\](\{[\d,]*)?")
_VIEWS = ("bitcast", "get-tuple-element", "copy-done")


class Copy(NamedTuple):
    shape: tuple[int, ...]
    argument: str | None  # If it is a copy of one of the program's.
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


def copies_in(text: str) -> Iterator[Copy]:
    """Those of an argument, of a loop's or branch's operand, or of a kernel's operand or result.

    A copy into another layout or memory is work that the model or an offload asked for.
    """
    entry, bodies = "", {}
    for match in _COMPUTATION.finditer(text):
        bodies[match[2]] = [_Instruction(*parts) for parts in _INSTRUCTION.findall(match[0])]
        entry = match[2] if match[1] else entry
    fused = {own.fuses for body in bodies.values() for own in body}
    donated = set(re.findall(r"\((\d+), \{\}, \w+-alias\)", text.partition("\n")[0]))

    def is_copy(own: _Instruction) -> bool:
        opcodes = {x.opcode for x in bodies[own.fuses]} if own.fuses else {own.opcode}
        return opcodes - {"parameter"} == {"copy"}

    for name, body in bodies.items():
        if name in fused:
            continue
        by_name = {own.name: own for own in body}
        taken = {source for own in body if own.is_ours for source in own.sources}
        for own in filter(is_copy, body):
            array, source = _ARRAY.match(own.type), by_name[own.sources[0]]
            if array is None or array[0] not in source.type:
                continue
            while source.opcode in _VIEWS:
                source = by_name[source.sources[0]]
            feeds = own.name in taken
            if not (feeds or source.is_ours or source.opcode in ("parameter", "conditional")):
                continue
            shape = tuple(int(size) for size in array[1].split(",") if size)
            if name == entry and source.opcode == "parameter":
                label = re.findall(r'op_name="(.*?)"', source.rest) or [source.name]
                yield Copy(shape, label[0].replace("\\'", "'"), source.operands in donated, feeds)
            else:
                yield Copy(shape, None, True, feeds)
