"""Records a sample of a model's matmul operands as a trace, which the extractor uses as stimulus.

- `recorder`: `record`, which receives each matmul of the block and writes the trace at its end.
- `trace_sample`: keeps a fair sample of tiles from those matmuls, in a fixed amount of memory.
"""
