"""The time for which one operator needs each resource of a GPU.

`demand_of` gives each resource's time as if it worked alone. `critical` then overlaps the work that
runs in parallel. `layer.Model` calls both for each operator of a layer.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stuckat.dse.gpu import hardware
from stuckat.dse.gpu.hardware import CLOCK_HZ, LANE_FLOPS, WORD, Fitted, Gpu, Numbers
from stuckat.dse.gpu.workload import AllReduce, Matmul, Operator, Rows

# The benchmark's questions quote these descriptions, so they must not change.
RESOURCES = {
    "arrays": "useful work in the systolic arrays",
    "idle": "arrays that wait: padding, and part-filled waves",
    "fill": "filling and draining the arrays",
    "vectors": "the vector units",
    "buffer": "reading the global buffer",
    "memory": "main memory",
    "links": "moving data between devices",
    "latency": "kernel launches and link latency",
}
Seconds = dict[str, Numbers]  # The time of each resource.

# There are eight ways to map a matmul to the cores. A mapping sets the side of a core's square tile
# of outputs, and whether spare arrays in the core share the work on one block of that tile.
_TILE_SIDES = np.array([32, 32, 64, 64, 128, 128, 256, 256])
_SHARES_BLOCKS = np.array([0, 1, 0, 1, 0, 1, 0, 1])
_MIN_DEPTH = 4  # A mapping needs room in the SRAM for this much of `k`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """The time that an operator needs from each resource, before any overlap.

    Attributes:
        overlapped: Groups that run in parallel. The times within a group add up.
        serial: Times that overlap with nothing.
    """

    overlapped: list[Seconds] = field(default_factory=list)
    serial: Seconds


def _p_norm(times: list[Numbers], power: float) -> Numbers:
    return sum(time**power for time in times) ** (1 / power)


def _memory_s(gpu: Gpu, fitted: Fitted, words: Numbers) -> Numbers:
    rate = gpu.mem_channels * hardware.CHANNEL_BYTES_PER_S * fitted.memory_efficiency
    return words * WORD / rate


def _useful_s(gpu: Gpu, fitted: Fitted, op: Matmul) -> Numbers:
    """Give a matmul's time if every element of every array were busy."""
    return float(op.batch * op.m * op.n * op.k) / gpu.elements / CLOCK_HZ / fitted.array_efficiency


def _add_mapping_axis(number: Numbers) -> Numbers:
    return np.expand_dims(number, -1)


def _take_mapping(values: Numbers, like: Numbers, index: Any) -> Numbers:
    """Broadcast `values` to the shape of `like`, and take each design's mapping at `index`."""
    return np.squeeze(np.take_along_axis(values + 0 * like, index, axis=-1), -1)


def _on_chip(gpu: Gpu, fitted: Fitted, op: Matmul) -> Seconds:
    """Time a matmul's work in the cores and the global buffer, with its fastest mapping.

    A core keeps one tile of outputs in its SRAM. It steps through `k` as deeply as the rest of the
    SRAM allows, with double buffering. The tiles that the cores work on at one time are a wave.
    """
    cores, arrays, side = map(_add_mapping_axis, (gpu.cores, gpu.sublanes, gpu.systolic_dim))
    rows, columns = np.minimum(_TILE_SIDES, op.m), np.minimum(_TILE_SIDES, op.n)
    sram_words = _add_mapping_axis(gpu.sram_kb) * 1024 / WORD / 2
    max_depth = (sram_words - _TILE_SIDES**2) / (2 * _TILE_SIDES)
    k_steps = np.ceil(op.k / 2 ** np.floor(np.log2(np.maximum(max_depth, 1))))
    tiles_down, tiles_across = np.ceil(op.m / rows), np.ceil(op.n / columns)
    tiles = op.batch * tiles_down * tiles_across
    k_splits = np.clip(np.floor(cores / tiles), 1, k_steps)  # Spare cores take a part of `k`.
    # The total time, if a core took one cycle for each step.
    step_cycle_s = np.ceil(tiles * k_splits / cores) * np.ceil(k_steps / k_splits) / CLOCK_HZ

    # A tile is cut into blocks of an array's size, which take turns on the core's arrays.
    blocks = np.ceil(rows / side) * np.ceil(columns / side)
    arrays_per_block = np.maximum(np.floor(arrays / blocks) * _SHARES_BLOCKS, 1)
    block_cycle_s = step_cycle_s * np.ceil(blocks / arrays)
    # One read of the global buffer serves all the cores of a wave that need it.
    wave_height = np.minimum(tiles_down, np.maximum(np.sqrt(cores), cores / tiles_across))
    reads_of_a = op.m * np.maximum(tiles_across * wave_height / cores, 1)
    reads = reads_of_a + op.n * tiles_down / wave_height
    vector_rate = _add_mapping_axis(gpu.lanes) * LANE_FLOPS
    seconds = {
        "multiply": block_cycle_s * op.k / k_steps / arrays_per_block / fitted.array_efficiency,
        "fill": block_cycle_s * 2 * (side - 1),
        "vectors": step_cycle_s * arrays_per_block * rows * columns / vector_rate,
        "buffer": op.batch * op.k * reads * WORD / hardware.BUFFER_BYTES_PER_S,
    }
    in_cores = seconds["multiply"] + seconds["fill"] + seconds["vectors"]
    total = _p_norm([in_cores, seconds["buffer"]], fitted.overlap)
    best = _add_mapping_axis(np.argmin(np.where(max_depth < _MIN_DEPTH, np.inf, total), axis=-1))
    return {name: _take_mapping(times, total, best) for name, times in seconds.items()}


def _launch_and_write(gpu: Gpu, fitted: Fitted, op: Matmul) -> Seconds:
    outputs = float(op.batch * op.m * op.n)
    return {"memory": _memory_s(gpu, fitted, outputs), "latency": fitted.matmul_launch_s}


def _tiled_matmul(gpu: Gpu, fitted: Fitted, op: Matmul) -> Demand:
    on_chip, useful = _on_chip(gpu, fitted, op), _useful_s(gpu, fitted, op)
    idle = np.maximum(on_chip["multiply"] - useful, 0)
    # Half the global buffer holds a panel of the smaller operand, and the larger streams past each
    # panel. If `k` is so long that few rows fit, the buffer holds a block of partial sums instead.
    panel_rows = gpu.global_buffer_mb * 2**20 / WORD / 2 / op.k
    panel_rows = np.maximum(panel_rows, np.sqrt(panel_rows * op.k) / 4)
    smaller, larger = sorted((op.m, op.n))
    reads = op.batch * op.k * (smaller + larger * np.ceil(smaller / panel_rows))
    return Demand(
        overlapped=[
            {
                "arrays": useful,
                "idle": idle,
                "fill": on_chip["fill"],
                "vectors": on_chip["vectors"],
            },
            {"buffer": on_chip["buffer"]},
            {"memory": _memory_s(gpu, fitted, reads)},
        ],
        serial=_launch_and_write(gpu, fitted, op),
    )


def _roofline_matmul(gpu: Gpu, fitted: Fitted, op: Matmul) -> Demand:
    """Read each operand once, and compute at the peak rate. One row runs on the vector units."""
    if op.m == 1:
        flops = 2.0 * op.batch * op.n * op.k
        work = {"vectors": flops / (gpu.cores * gpu.lanes * LANE_FLOPS * CLOCK_HZ)}
    else:
        work = {"arrays": _useful_s(gpu, fitted, op)}
    reading = {"memory": _memory_s(gpu, fitted, float(op.batch * op.k * (op.m + op.n)))}
    return Demand(overlapped=[work, reading], serial=_launch_and_write(gpu, fitted, op))


def _rows(gpu: Gpu, fitted: Fitted, op: Rows, tiled: bool) -> Demand:
    """Time a softmax, a LayerNorm or a GELU."""
    elements = float(op.rows * op.length)
    memory_passes = 2.0  # One read and one write.
    elements_per_lane = elements / (gpu.cores * gpu.lanes)
    if tiled and op.kind != "gelu":
        # A row stays within one core. The part of it that does not fit the SRAM is read again.
        elements_per_lane = np.ceil(op.rows / gpu.cores) * np.ceil(op.length / gpu.lanes)
        share_in_sram = gpu.sram_kb * 1024 / (fitted.rows_in_flight * op.length * WORD)
        memory_passes += getattr(fitted, f"{op.kind}_rereads") * np.maximum(1 - share_in_sram, 0)
    return Demand(
        serial={
            "vectors": elements_per_lane * getattr(fitted, f"{op.kind}_cycles") / CLOCK_HZ,
            "memory": _memory_s(gpu, fitted, elements * memory_passes),
            "latency": getattr(fitted, f"{op.kind}_launch_s"),
        }
    )


def _all_reduce(gpu: Gpu, fitted: Fitted, op: AllReduce) -> Demand:
    """Time an all-reduce without a switch, so that a device's links are divided among its peers.

    Shards are summed around a ring in both directions. Each device then sends its sum to all.
    """
    size, peers = op.elements * WORD, max(op.devices - 1, 1)
    peer_rate = gpu.links / peers * hardware.LINK_BYTES_PER_S * fitted.link_efficiency
    hop_s = fitted.hop_s + fitted.ramp_s * size / (size + fitted.ramp_bytes)
    shards = max(peers / 2, 1) + 1  # Sent to each neighbour. A ring of two has only one direction.
    return Demand(
        serial={"links": size / op.devices / peer_rate * shards, "latency": peers * hop_s}
    )


def demand_of(gpu: Gpu, fitted: Fitted, op: Operator, *, tiled: bool = True) -> Demand:
    """Give the time for which the operator `op` needs each resource of `gpu`.

    If `tiled` is false the model is a roofline, which ignores capacities, waves and padding.
    """
    if isinstance(op, Rows):
        return _rows(gpu, fitted, op, tiled)
    if isinstance(op, AllReduce):
        return _all_reduce(gpu, fitted, op)
    if tiled and op.m > 1:
        return _tiled_matmul(gpu, fitted, op)
    return _roofline_matmul(gpu, fitted, op)


def critical(demand: Demand, fitted: Fitted) -> Seconds:
    """Overlap an operator's demands, and split its total time among the resources.

    A group's times count by how much the total would gain if that group were faster. So the slowest
    group gets nearly all the time, and a group that it hides gets nearly none.
    """
    seconds = dict(demand.serial)
    group_times = [sum(group.values()) for group in demand.overlapped]
    total = _p_norm(group_times, fitted.overlap)
    for group, group_time in zip(demand.overlapped, group_times, strict=True):
        exposed_share = (group_time / total) ** (fitted.overlap - 1)
        for resource, time in group.items():
            seconds[resource] = seconds.get(resource, 0) + time * exposed_share
    return seconds
