"""Puts faults into PyTorch models, and records the operands of their matmuls.

A fault comes from `signatures_db/`, and `stuckat.intercept` supplies the model's matmuls. In the
order in which data flows:

- `baselines.py`: `BitFlip` and `GradientBias`, two software fault models to compare real ones with.
- `faults.py`: the faults that can be injected, and how one is found by its ID.
- `hardware.py`: compiles a unit's gates with one fault in them.
- `modes.py`: the modes and profiles of injection, and their defaults.
- `site.py`: `FaultSite`, a fault with the options that say where and when it acts.
- `site_file.py`: the JSON file in which a `FaultSite` is saved.
- `entry.py`: `inject`, which turns its arguments into sites.
- `injection.py`: `Injection`, which hands each `FaultSite` to `exact/` or `replay/`.
- `executions.py`: names each execution of a matmul, so that a marginal fault differs in a rerun.
- `exact/`: runs every matmul's real operands through the faulty gates.
- `replay/`: copies errors from a fault's signature (the record of what it did in simulation) into
  one tile of one layer, in each step in which the fault is active.
- `events.py`: the log of what the faults did. `spill.py` keeps a long log in a temporary file.

`emulation/` rounds a model's matmuls to a narrow number format, `recording/` samples their operands
into a trace file for `stuckat extract`, and `integrations/` has callbacks for other libraries'
trainers. `rounding.py` and `parallel.py` hold shared code for number formats and for distributed
training.
"""
