"""Writers of VCD and FST files, with which the tests record waveforms of a known content.

A waveform is given as its `signals`, which map a path such as `tb.dut.a [3:0]` to a width, and its
`steps`, a list of (time, changes). The changes map a path to an integer or to text such as `01xz`.
A `/` in a path stands for a dot within a name.
"""

import gzip
import struct

import pyarrow as pa


def _text(value, width):
    return value.rjust(width, value[0]) if isinstance(value, str) else f"{value:0{width}b}"


def _hierarchy(signals):
    """Yield ("scope", name), ("up",) and ("var", name, width) in the order of a file's header."""
    opened = []
    for path, width in signals.items():
        *scopes, name = (part.replace("/", ".") for part in path.split("."))
        shared = max(depth for depth in range(len(opened) + 1) if opened[:depth] == scopes[:depth])
        yield from [("up",)] * (len(opened) - shared)
        yield from (("scope", scope) for scope in scopes[shared:])
        yield ("var", name, width)
        opened = scopes
    yield from [("up",)] * len(opened)


def vcd(signals, steps):
    """Give the bytes of a VCD file."""
    codes = {path: chr(33 + at % 94) + "!" * (at // 94) for at, path in enumerate(signals)}
    lines, unused = ["$timescale 1ns $end"], iter(codes.values())
    for kind, *rest in _hierarchy(signals):
        if kind == "var":
            lines.append(f"$var wire {rest[1]} {next(unused)} {rest[0]} $end")
        else:
            lines.append(f"$scope module {rest[0]} $end" if rest else "$upscope $end")
    lines.append("$enddefinitions $end")
    for time, changes in steps:
        lines.append(f"#{time}")
        for path, value in changes.items():
            text = _text(value, signals[path])
            lines.append(f"b{text} {codes[path]}" if len(text) > 1 else text + codes[path])
    return "\n".join([*lines, ""]).encode()


def _varint(number):
    low, high = number & 127, number >> 7
    return bytes([low | 128]) + _varint(high) if high else bytes([low])


def _words(*numbers):
    return struct.pack(f">{len(numbers)}Q", *numbers)


def _block(kind, data):
    return bytes([kind]) + _words(8 + len(data)) + data


def _changes_block(signals, steps):
    chains, table, last_size = b"", b"", 1
    for path, width in signals.items():
        chain, previous = b"\0", 0  # The first byte says that the rest is not compressed.
        for index, (_, changes) in enumerate(steps):
            if path in changes:
                text, wait, previous = _text(changes[path], width), index - previous, index
                if width > 1:
                    chain += _varint(wait << 1 | 1) + text.encode()
                elif text in "01":
                    chain += _varint(wait << 2 | int(text) << 1)
                else:
                    chain += _varint(wait << 4 | "xzhuwl".index(text) << 1 | 1)
        if len(chain) == 1:
            table += _varint(1 << 1)
        else:
            table += _varint(last_size << 1 | 1)
            chains, last_size = chains + chain, len(chain)
    times = [time for time, _ in steps]
    waits = b"".join(_varint(time - last) for last, time in zip([0, *times], times, strict=False))
    frame, count = b"x" * sum(signals.values()), _varint(len(signals))
    start = _words(times[0], times[-1], len(chains)) + 2 * _varint(len(frame)) + count + frame
    end = _words(len(table)) + waits + _words(len(waits), len(waits), len(times))
    return _block(1, start + count + b"Z" + chains + table + end)


def _names_block(signals, compression):
    names = b""
    for kind, *rest in _hierarchy(signals):
        if kind == "var":
            names += b"\x10\0" + rest[0].encode() + b"\0" + _varint(rest[1]) + b"\0"
        else:
            names += b"\xfe\0" + rest[0].encode() + b"\0\0" if rest else b"\xff"
    if compression == "gzip":
        return _block(4, _words(len(names)) + gzip.compress(names, mtime=0))
    once = pa.compress(names, "lz4_raw", asbytes=True)
    if compression == "lz4":
        return _block(6, _words(len(names)) + once)
    twice = pa.compress(once, "lz4_raw", asbytes=True)
    return _block(7, _words(len(names)) + _varint(len(once)) + twice)


def fst(signals, steps, *, names="lz4", wrapped=False, steps_per_block=7):
    """Give the bytes of an FST file. Its `names` are compressed by gzip, lz4 or "lz4 twice"."""
    blocks = [
        _changes_block(signals, steps[start : start + steps_per_block])
        for start in range(0, len(steps), steps_per_block)
    ]
    header = _words(steps[0][0], steps[-1][0]) + struct.pack("<d", 2.7182818284590452354)
    header += _words(0, 0, len(signals), len(signals), len(blocks)) + struct.pack("b", -9)
    widths = b"".join(map(_varint, signals.values()))
    geometry = _block(3, _words(len(widths), len(signals)) + widths)
    parts = [_block(0, header.ljust(321, b"\0")), *blocks, geometry, _names_block(signals, names)]
    whole = b"".join(parts)
    return _block(254, _words(len(whole)) + gzip.compress(whole, mtime=0)) if wrapped else whole


def cycles(rows, *, clocks=("tb.clk",), idle=0):
    """Give the steps of a run in which each row of changes is made at the edge before its cycle.

    Cycle `n` ends at the time `10 * (n + 1)`.
    """
    steps = []
    for number, row in enumerate([*rows, {}]):
        steps.append((10 * number, dict.fromkeys(clocks, idle ^ (number > 0)) | row))
        steps.append((10 * number + 5, dict.fromkeys(clocks, idle)))
    return steps
