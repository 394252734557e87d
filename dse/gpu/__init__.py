"""An analytical model of a GPU: its die area, and its time for one transformer layer.

- `hardware`: a GPU's sizes, the fixed rates, and the constants fitted to measured A100s.
- `workload`: a transformer layer, as a list of operators.
- `operators`: the time for which one operator needs each resource.
- `layer`: the sum over a layer's operators.
- `area`: the die area of each part.

Every size may be a NumPy array, so one call can evaluate millions of designs. For that reason, and
because `design.dependency_map` runs this code on stand-ins for numbers, no `if` here may depend on
a size. `lumina.advice` sends the source of `Gpu`, `operators` and `area` to a language model,
comments included, so keep those short.
"""
