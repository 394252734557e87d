"""Puts faults into PyTorch models, and records the operands of their matmuls.

A fault comes from `signatures_db`, and `intercept` supplies the model's matmuls. In the order in
which data flows:

- `baselines`: `BitFlip` and `GradientBias`, the software fault models to compare signatures with.
- `hardware`: compiles a unit's gates with one fault in them.
- `site`: `FaultSite`, a fault with the options that say where and when it acts.
- `site_file`: the JSON file in which a site is saved.
- `injection`: `inject`, which hands each site to one of the next two folders.
- `exact/`: runs every matmul's real operands through the faulty gates.
- `replay/`: puts a signature's errors into one tile of one layer in each active step.
- `events`: the log of what the faults did.

`emulation/` rounds a model's matmuls to a narrow number format, `recording/` samples their operands
into a trace for the extractor, and `integrations/` has callbacks for other libraries' trainers.
`rounding` and `parallel` hold shared code for number formats and for distributed training.
"""
