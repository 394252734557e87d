"""Save what a device computed when a check raised an alarm, and examine it later on any machine.

`watch(evidence=FOLDER)` writes the files, and `stuckat screen FOLDER` reads them. In the order in
which data flows:

- `judging.py`: finds the outputs that are wrong, by computing them again in FP64.
- `saving.py`: `save_evidence`, which a monitor calls for an alarm.
- `header.py`: what a file says about its contents, and the limits on them.
- `files.py`: writes and reads the files.
- `operands.py`: finds the narrow formats, such as FP8, that stored operands really have.
- `replay.py`: runs a recorded matmul again on a device of this machine.
- `positions.py`: says what the wrong outputs' positions have in common.
- `dot_products.py`: picks the outputs to simulate, and predicts their values under a fault.
- `stages.py`: tries a unit's faults on those, and ranks the RTL stages.
- `verdict.py`: puts the result for each recorded device together.
"""
