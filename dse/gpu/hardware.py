"""The hardware that the GPU model describes.

`Gpu` holds the sizes that differ between designs. The module's constants are the same in every
design, and `Fitted` holds those that were fitted to measurements. `operators` and `area` compute
from these.
"""

from dataclasses import dataclass
from typing import Any

Numbers = Any  # One number, or a NumPy array with a number for each design.

CLOCK_HZ = 1.41e9
WORD = 2  # The bytes in an FP16 number.
CHANNEL_BYTES_PER_S = 1024 * 3.2e9 / 8  # One channel of main memory: 1,024 pins at 3.2 Gbit/s.
BUFFER_BYTES_PER_S = 5120 * CLOCK_HZ  # The global buffer, whatever its size.
LINK_BYTES_PER_S = 25e9 * 256 / (256 + 16)  # One link in one direction, less the packets' headers.
LANE_FLOPS = 4  # In each cycle, a vector lane does a multiply-add on a pair of FP16 numbers.
RETICLE_MM2 = 858.0  # The largest die that can be made.


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    """The sizes of one GPU, or arrays of the sizes of many.

    Attributes:
        links: The links to other devices.
        cores: The cores, which NVIDIA calls streaming multiprocessors.
        sublanes: The partitions of a core. Each has one systolic array and one vector unit.
        systolic_dim: The side of each square systolic array.
        vector_width: The lanes of each vector unit.
        sram_kb: The SRAM of each core.
        global_buffer_mb: The on-chip memory that all cores share, like an L2 cache.
        mem_channels: The channels to main memory.
    """

    links: Numbers
    cores: Numbers
    sublanes: Numbers
    systolic_dim: Numbers
    vector_width: Numbers
    sram_kb: Numbers
    global_buffer_mb: Numbers
    mem_channels: Numbers

    @property
    def lanes(self) -> Numbers:
        """The vector lanes in one core."""
        return self.sublanes * self.vector_width

    @property
    def elements(self) -> Numbers:
        """The multiply-add elements in all the systolic arrays."""
        return self.cores * self.sublanes * self.systolic_dim**2


@dataclass(frozen=True, slots=True, kw_only=True)
class Fitted:
    """The constants that `tools/fit_gpu.py` fitted to the times of single operators on A100s.

    A search's log stores a hash of this object's `repr`. If a name or a value here changes, earlier
    searches can no longer resume.

    Attributes:
        array_efficiency: The share of their peak rate that the systolic arrays reach.
        memory_efficiency: The same for main memory.
        overlap: Work that runs in parallel takes the p-norm of its times, and this is p. Infinity
            would be perfect overlap, in which only the longest time counts.
        matmul_launch_s: The fixed time to launch a matmul.
        softmax_launch_s: The same for a softmax.
        layernorm_launch_s: The same for a LayerNorm.
        gelu_launch_s: The same for a GELU.
        softmax_cycles: The cycles that a vector lane spends on one element of a softmax.
        layernorm_cycles: The same for a LayerNorm.
        gelu_cycles: The same for a GELU.
        rows_in_flight: The number of rows of a softmax or a LayerNorm that share a core's SRAM.
        softmax_rereads: How often a softmax reads again the part of a row that does not fit there.
        layernorm_rereads: The same for a LayerNorm.
        link_efficiency: The share of their peak rate that the links reach.
        hop_s: The latency from one device to the next, for a short message.
        ramp_s: The extra latency for a very long message.
        ramp_bytes: The size of the message that pays half of that extra latency.
    """

    array_efficiency: float = 0.967
    memory_efficiency: float = 0.917
    overlap: float = 6.64
    matmul_launch_s: float = 2.85e-05
    softmax_launch_s: float = 1.29e-05
    layernorm_launch_s: float = 4.88e-05
    gelu_launch_s: float = 4.6e-05
    softmax_cycles: float = 35.6
    layernorm_cycles: float = 1.0
    gelu_cycles: float = 4.33
    rows_in_flight: float = 15.9
    softmax_rereads: float = 0.104
    layernorm_rereads: float = 2.0
    link_efficiency: float = 0.993
    hop_s: float = 4.45e-06
    ramp_s: float = 1.64e-05
    ramp_bytes: float = 286000.0
