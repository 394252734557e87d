"""Save what a device computed when a check raised an alarm, and examine it later on any machine.

`watch(evidence=FOLDER)` writes the files, and `stuckat screen FOLDER` reads them. In the order in
which data flows:

- `judging.py`: finds the outputs that are wrong, by computing them again in FP64.
- `saving.py`: `save_evidence`, which a monitor calls for an alarm.
- `files.py`: the stored format, which is written and read only here.
"""
