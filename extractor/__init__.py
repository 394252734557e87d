"""The extractor: simulates a unit's faults, and distils a signature for each.

A *signature* is the measured record of what one fault did to the unit's outputs. The extractor
takes netlists and simulators from `gates/`, and makes the records that `signatures_db/` stores.

- `revisions.py`: finds the netlist for a built-in unit. `user_design/` does so for a user's RTL.
- `stimulus/`: makes the input vectors.
- `preparation.py`: gives a design its stimulus, and checks the two together.
- `observation.py`: checks the alarm window, and writes notes on valid flags and on races.
- `campaign.py`: simulates the faults, on this machine or on a cluster.
- `measurement.py`: runs one batch of them, through the stimulus or through its strikes.
- `distil/`: reduces their responses to the columns of a signature.
- `confirm.py`: checks each signature in Verilator.
- `extract.py`: simulates, distils and confirms one unit's faults, as `stuckat extract` does.
- `proofs.py`: decides which of the faults that the vectors left masked are testable at all.
- `bundle.py`: regenerates the bundled database, and its proofs.
- `audit.py`: checks a stored unit by simulating it again.
"""
