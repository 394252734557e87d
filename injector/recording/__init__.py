"""Records a sample of a model's matmul operands in a file, called a trace.

`stuckat extract` can then simulate faults on those operands.

- `recorder.py`: `record`, which receives each matmul of a `with` block, and then writes the trace.
- `trace_sample.py`: keeps a fair sample of small pieces of those matmuls, in bounded memory.
"""
