"""A GPU's die area at 7 nm, scaled from the simulator LLMCompass's figures for an A100's parts."""

from stuckat.dse.gpu.hardware import Gpu, Numbers


def area_parts(gpu: Gpu) -> dict[str, Numbers]:
    """Give the area of each part of a GPU, in mm².

    This assumes the A100's protection: SECDED on all storage, and none on arithmetic.
    """
    # One core of an A100 has 128 vector lanes, 1,024 array elements and 192 KB of SRAM.
    lane_groups = gpu.cores * gpu.lanes / 128
    return {
        "control": 1.324 * lane_groups,
        "alus": 0.435 * lane_groups,
        "registers": 1.565 * lane_groups,
        "arrays": 0.269 * gpu.elements / 1024,
        "sram": 0.508 * gpu.cores * gpu.sram_kb / 192,
        "crossbar": 0.460 * gpu.cores,
        "buffer": 2.369 * gpu.global_buffer_mb,
        "channels": 16.19 * gpu.mem_channels,
        "links": 2.663 * gpu.links,
    }
