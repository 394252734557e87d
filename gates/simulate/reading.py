"""Keep only the errors in data that is read, as a design's valid flags say.

`gates/netlist/valid.py` defines the flags. A flipped data bit counts where its flags are active
both with the fault and without it. Where the fault changes a flag, the flag itself is the error:
either the data is lost, or it has no right value to be compared with.

A *plane* holds one signal for a block of vectors, with one bit (a *lane*) for each.
"""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.valid import valid_bits
from stuckat.gates.simulate.bits import ALL_LANES, WORDS, Words
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.machine import new_rows

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel


class _Block(NamedTuple, Generic[A, V]):
    """The kernel's inputs. The fields without a comment are as in `Responses`."""

    first_flag: A  # for each output bit, and then the end: offsets into `flags`
    flags: A  # the output bits of the valid flags that qualify each output bit
    is_flag: A  # for each output bit, 1 if it belongs to a valid flag
    read: A  # for each output bit, the plane in which the fault-free design reads it
    groups: V  # the number of groups
    first_flip: A
    flips: A
    bit_of: A


@Kernel
def _mask_flips(flow: Flow, block: _Block[Array, Value], changed: Array, kept: Array) -> None:
    """Copy the flips that count to `kept`. `changed` has a plane of zeros for each output bit."""
    flips, read = block.flips.vectors(WORDS), block.read.vectors(WORDS)

    def toggle_flags(group: Value) -> None:
        with flow.each_in_group(block.first_flip, group) as row:
            bit = block.bit_of[row]
            with flow.when(block.is_flag[bit] > 0):
                changed.vectors(WORDS)[bit] ^= flips[row]

    with flow.each(block.groups) as group:
        toggle_flags(group)
        with flow.each_in_group(block.first_flip, group) as row:
            bit = block.bit_of[row]
            lanes = flow.variable(flips[row] & read[bit], WORDS)
            with flow.each_in_group(block.first_flag, bit) as index:
                lanes[0] &= ~changed.vectors(WORDS)[block.flags[index]]
            kept.vectors(WORDS)[row] = lanes[0]
        toggle_flags(group)


class OutputReader:
    """Applies a netlist's valid flags to its outputs. Each thread needs its own.

    Attributes:
        valid_bits: The bits of the flags. Without any, every output is always read.
    """

    def __init__(self, netlist: Netlist) -> None:
        self.valid_bits = valid_bits(netlist)
        outputs = len(netlist.output_nets)
        pairs = sorted((bit, flag.bit) for flag in self.valid_bits for bit in flag.data_bits)
        data_bits, flags = np.array(pairs, np.int64).reshape(-1, 2).T
        self._first_flag, self._flags = data_bits.searchsorted(np.arange(outputs + 1)), flags.copy()
        self._is_flag = np.bincount(flags, minlength=outputs).clip(max=1)
        self._kept = new_rows(0)

    def lanes_read(self, outputs: Words) -> Words:
        """Mark the lanes in which each bit of (output bits, WORDS) planes is read."""
        read = np.full_like(outputs, ALL_LANES)
        for flag in self.valid_bits:
            read[flag.data_bits] &= outputs[flag.bit] if flag.active else ~outputs[flag.bit]
        return read

    def as_read(self, responses: Responses) -> Responses:
        """Drop the flips of data that is not read. The next call overwrites the result."""
        if not self.valid_bits:
            return responses
        if self._kept.shape != responses.flips.shape:
            self._kept = new_rows(len(responses.flips))
        block: _Block[Any, int] = _Block(
            first_flag=self._first_flag,
            flags=self._flags,
            is_flag=self._is_flag,
            read=self.lanes_read(responses.golden),
            groups=len(responses.first_flip) - 1,
            first_flip=responses.first_flip,
            flips=responses.flips,
            bit_of=responses.bit_of,
        )
        _mask_flips(block, np.zeros_like(responses.golden), self._kept)
        return dataclasses.replace(responses, flips=self._kept)
