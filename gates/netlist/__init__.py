"""The gate-level netlist that stuckat works from, and the tools that build and analyse one.

The modules, in the order in which data flows:

- `graph.py` defines `Netlist`, with its ports and its stages (named parts of the RTL).
- `ordering.py` puts gates in order, and so gives them their numbers.
- `bench.py`, `blif.py` (with `covers.py`) and `aiger.py` read a netlist from a file of gates, and
  share `named_gates.py`. `gates.hdl` makes one from RTL.
- `port_settings.py` reads what a user says about each port: its number format, its role (such as
  "reset"), or a constant to tie it to.
- `valid.py` says which data each valid flag, an output, qualifies.
- `wiring.py` applies those settings to a netlist.
- `constant_propagation.py` finds the nets that become constant while some inputs are held.
- `clocking.py` says how time passes where there are clock gates or latches.
- `fault_models.py` says what stuck-at, transition and transient faults do.
- `faults.py` lists a model's faults, merges the equivalent ones, and formats their IDs.
- `depth.py` measures the longest path through each fault site.
- `verilog.py` writes a netlist as Verilog, so that Verilator can simulate it.
"""
