"""How many instructions a thread executes, read from a kernel's machine code. It needs no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lfrt.core.errors import require

INSTRUCTION_BYTES = 16
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?\s*([\w.]+)(.*?);")


class Instruction(NamedTuple):
    name: str
    is_conditional: bool
    target: int | None  # of a branch: the index that it jumps to


class MachineCode(NamedTuple):
    instructions: list[Instruction]  # without the subroutines, which serve rare cases
    registers: int
    stack_bytes: int  # where registers spill

    def executed(self, trips: Sequence[int] = ()) -> int:
        """If every optional block runs. `trips` are those of its loops, from the outermost."""
        repeats = [1] * len(self.instructions)
        depths = [0] * len(self.instructions)
        for start, end in sorted(self._loops(), key=lambda loop: loop[0] - loop[1]):
            depth = depths[start]
            for index in range(start, end + 1):
                repeats[index] *= trips[depth] if depth < len(trips) else 1
                depths[index] += 1
        return sum(repeats)

    def _loops(self) -> list[tuple[int, int]]:
        return [
            (instruction.target, index)
            for index, instruction in enumerate(self.instructions)
            if instruction.target is not None and instruction.target < index
        ]

    def optional_blocks(self) -> list[int]:
        """The lengths of the stretches that a condition may skip, from the longest."""
        lengths = [
            instruction.target - index - 1
            for index, instruction in enumerate(self.instructions)
            if instruction.is_conditional and instruction.target and instruction.target > index
        ]
        return sorted(lengths, reverse=True)


def disassembled(cubin: bytes, symbol: str) -> MachineCode:
    """By NVIDIA's own tool, which comes with Triton."""
    tool = Path(require("triton", "estimate", "Reading machine code").knobs.nvidia.cuobjdump.path)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        command = [str(tool), "--dump-sass", "--dump-resource-usage", "-fun", symbol, str(file)]
        # It runs nvdisasm, which lies beside it.
        listing = subprocess.check_output(command, text=True, env={"PATH": str(tool.parent)})
    instructions = [
        Instruction(name, bool(condition), _target(operands) if name.startswith("BRA") else None)
        for condition, name, operands in INSTRUCTION.findall(listing)
    ]
    end = max(index for index, instruction in enumerate(instructions) if instruction.name == "EXIT")
    usage = re.search(rf"{symbol}:\s+REG:(\d+) STACK:(\d+)", listing)
    assert usage, listing
    return MachineCode(instructions[: end + 1], int(usage[1]), int(usage[2]))


def _target(operands: str) -> int:
    return int(operands.split()[-1], 16) // INSTRUCTION_BYTES
