"""Reading port settings, and applying them to a netlist (`port_settings.py` and `wiring.py`).

A setting gives a port a number format, a role (such as "reset" or "ignore"), or a *tie* to a
constant. A netlist with ties or ignored outputs is compared with the unchanged netlist, in a naive
gate-by-gate simulator. Settings that are malformed, or do not fit, must be refused with their
cause.
"""

import numpy as np
import pytest

from stuckat.core.errors import StuckatError
from stuckat.gates.netlist.graph import Port
from stuckat.gates.netlist.port_settings import PortSetting, read_settings
from stuckat.gates.netlist.wiring import apply_port_settings
from support import make_netlist, naive_outputs, random_bits

# The netlist computes y[i] = x[i] ^ (mode[0] & ~mode[1]) for 8 bits, and flag = x[0] & mode[0].
# Each gate is (kind, input nets...). Nets 0 to 25 are the inputs, and the gates drive nets 26 to
# 36.
GATES = [("not", 25), ("and", 24, 26), *(("xor", bit, 27) for bit in range(8)), ("and", 0, 24)]
NETLIST = make_netlist(
    26,
    GATES,
    [],
    input_ports=(Port(name="x", nets=tuple(range(24))), Port(name="mode", nets=(24, 25))),
    output_ports=(Port(name="flag", nets=(36,)), Port(name="y", nets=tuple(range(28, 36)))),
)
PORT_FILE = """\
[ports]
x = { format = "e4m3", role = ["b", "a", "addend"] }
mode = { tie = 1 }
y.format = "e4m3"
"""


def wired(**options):
    """Apply options to `NETLIST`. Each holds `PORT=VALUE` arguments, with spaces between them."""
    return apply_port_settings(
        NETLIST, read_settings(**{key: text.split() for key, text in options.items()})
    )


@pytest.mark.parametrize("value", range(4))
def test_tying_an_input_gives_the_same_outputs_as_driving_it_with_that_value(value):
    netlist, bits = wired(tie=f"mode={value}"), random_bits(0, 20, 26)
    bits[:, 24:] = value & 1, value >> 1
    assert np.array_equal(naive_outputs(netlist, bits[:, :24]), naive_outputs(NETLIST, bits))
    assert netlist.gate_count == NETLIST.gate_count + 2  # Each tied bit becomes a constant gate.


def test_ignoring_an_output_removes_the_logic_that_only_it_needs():
    netlist, bits = wired(role="flag=ignore"), random_bits(0, 20, 26)
    assert np.array_equal(naive_outputs(netlist, bits), naive_outputs(NETLIST, bits)[:, 1:])
    assert netlist.gate_count == NETLIST.gate_count - 1


def test_outputs_are_data_unless_they_are_given_a_format_or_a_role():
    assert [port.role for port in wired().outputs] == ["data", "data"]
    assert [port.role for port in wired(format="y=int8").outputs] == ["data", "result"]
    assert [port.role for port in wired(role="flag=status").outputs] == [None, "data"]


@pytest.mark.parametrize(
    "content",
    [
        PORT_FILE.encode(),
        PORT_FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        PORT_FILE.encode("utf-16"),
        PORT_FILE.replace("e4m3", "E4M3")
        .replace("ports", "Ports")
        .replace("1", '"2\'b01"')
        .encode(),
    ],
)
def test_a_port_file_splits_a_packed_port_among_roles_from_its_low_end(tmp_path, content):
    (tmp_path / "ports.toml").write_bytes(content)
    settings = read_settings(tmp_path / "ports.toml")
    assert settings["mode"] == PortSetting(tie=1)
    netlist = apply_port_settings(NETLIST, settings)
    assert [netlist.ports_with(role)[0].nets[0] for role in ("a", "b", "addend")] == [8, 0, 16]
    assert [port.name for port in netlist.inputs] == ["x"]
    assert read_settings(tmp_path / "ports.toml", tie=["mode=0x2"])["mode"].tie == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tie": "mod=1"}, "unknown port of toy 'mod'; choose from x, mode, flag, y"),
        ({"tie": "mode"}, "write PORT=VALUE"),
        ({"tie": "mode=4"}, "2 bits, too few for 0x4"),
        ({"tie": "mode=ff"}, "write a number such as"),
        ({"tie": "mode=010"}, "write a number such as"),
        ({"tie": "mode=1 mode=2"}, "given twice"),
        ({"tie": "y=1"}, "only inputs can be tied"),
        ({"tie": "mode=1 x=0"}, "every input of toy is tied"),
        ({"format": "x=fp17"}, "unknown number format 'fp17'"),
        ({"format": "x=bf16"}, "24 bits, which is not a whole number of bf16"),
        ({"format": "y=int8 flag=uint1"}, "a signature describes one"),
        ({"role": "x=alarm"}, "is an input, so its role is one of"),
        ({"role": "x=a"}, "is an operand, so it needs one of the formats"),
        ({"role": "y=result"}, "needs a format"),
        ({"role": "mode=reset"}, "a reset has one"),
        ({"role": "y=alarm flag=ignore"}, "none can be wrong"),
        ({"role": "x=a", "format": "x=e4m3"}, "3 a, 0 b, 0 addend"),
        ({"role": "x=a,b,addend", "format": "x=e4m3"}, "needs one floating-point result"),
    ],
)
def test_settings_that_do_not_fit_are_refused_with_the_cause(options, message):
    with pytest.raises(StuckatError, match=message):
        wired(**options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[ports\n", "not valid TOML"),
        ("mode = { tie = 1 }", "must hold one table"),
        ("[ports]\nmode = 1", "write mode = { tie = 0 }"),
        ("[ports]\nmode = { tied = 1 }", "mode: unknown key 'tied'"),
        ("[ports]\nmode = { tie = 1.5 }", "mode: cannot tie it"),
        ("[ports]\nmode = { rol = 'a' }", "choose from format, role, tie .the nearest is role"),
        ("[ports]\nx = { role = ['a', 'alarm'] }", "x: unknown role 'alarm'"),
    ],
)
def test_a_bad_port_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "ports.toml").write_text(content)
    with pytest.raises(StuckatError, match=message):
        read_settings(tmp_path / "ports.toml")
