"""The extractor: simulates a unit's stuck-at faults, and distils a signature for each.

It takes netlists and simulators from `gates/`, and makes the records that `signatures_db/` stores.

- `revisions`: finds the netlist for a built-in unit. `user_design/` does so for a user's RTL.
- `stimulus/`: makes the input vectors.
- `campaign`: simulates the faults, on this machine or on a cluster.
- `distil/`: reduces their responses to the columns of a signature.
- `confirm`: checks each signature in Verilator.
- `extract`: runs the last three for one unit, as `stuckat extract` does.
- `bundle`: regenerates the bundled database.
- `audit`: checks a stored unit by simulating it again.
"""
