"""Valid flags as a user gives them: which output bits each one qualifies, and what is refused."""

import pytest

from stuckat.core.errors import StuckatError
from stuckat.gates.atpg.scan import scan_view
from stuckat.gates.netlist.graph import Port
from stuckat.gates.netlist.port_settings import read_settings
from stuckat.gates.netlist.valid import valid_bits
from stuckat.gates.netlist.wiring import apply_port_settings
from support import make_netlist

WIDTHS = {"Sum": 16, "tag": 2, "in_ready_o": 1, "go": 1, "lanes": 2, "four": 4, "err": 1}


def wired(*roles, formats=(), file=None):
    """Apply roles to a design with the outputs `WIDTHS`, of which the last four are not data."""
    ports = tuple(Port(name=name, nets=(1,) * width) for name, width in WIDTHS.items())
    netlist = make_netlist(1, [("dff", 0)], [], output_ports=ports)
    given = {role.partition("=")[0] for role in roles}
    unused = [f"{name}=status" for name in list(WIDTHS)[3:] if name not in given and not file]
    return apply_port_settings(netlist, read_settings(file, role=[*roles, *unused], format=formats))


def test_a_flag_qualifies_all_data_but_a_handshake():
    assert valid_bits(wired("go=valid")) == [("go", 19, 1, list(range(18)))]


def test_a_flag_qualifies_the_outputs_that_it_names_even_a_handshake():
    assert valid_bits(wired("go= Valid_N : in_ready_o, Sum")) == [("go", 19, 0, [*range(16), 18])]


def test_each_bit_of_a_wide_flag_qualifies_one_lane_of_each_output():
    assert valid_bits(wired("lanes=valid", formats=["Sum=int8"])) == [
        ("lanes[0]", 20, 1, [*range(8), 16]),
        ("lanes[1]", 21, 1, [*range(8, 16), 17]),
    ]


def test_a_port_file_names_the_outputs_in_the_same_way(tmp_path):
    (tmp_path / "ports.toml").write_text('[ports]\ngo = { role = "valid:tag" }\n')
    assert valid_bits(wired(file=tmp_path / "ports.toml")) == [("go", 19, 1, [16, 17])]


def test_the_same_flag_gives_the_same_revision_however_it_is_written():
    assert wired("go=valid").revision == wired("go=valid:tag,Sum").revision
    assert wired("go=valid").revision != wired("go=valid:Sum").revision


def test_a_flag_does_not_qualify_the_state_of_a_scan_view():
    assert valid_bits(scan_view(wired("go=valid"))) == valid_bits(wired("go=valid"))


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (["x=valid"], "port x is an input"),
        (["go=valid:summ"], "unknown data output for go 'summ'; choose from Sum, tag, in_ready_o"),
        (["go=valid:err", "err=alarm"], "cannot qualify err, which has the role alarm"),
        (["go=valid:tag", "tag=ignore"], "cannot qualify tag, which has the role ignore"),
        (["go=valid:go"], "cannot qualify go, which has the role valid;"),
        (["go=valid:"], "as in valid:PORT,PORT"),
        (["go=alarm:tag"], "only a valid flag's role names outputs"),
        (["go=valid", "lanes=valid:tag"], "go, lanes are all valid flags, so each must name"),
        (["four=valid"], "tag has 2 bits, which do not make 4 equal lanes"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(roles, message):
    with pytest.raises(StuckatError, match=message):
        wired(*roles)


def test_a_lane_may_not_split_a_number():
    with pytest.raises(StuckatError, match="Sum has 1 bf16 values, which do not make 2 equal"):
        wired("lanes=valid", formats=["Sum=bf16"])
