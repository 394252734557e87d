"""Splitting a grouped matmul, as in a mixture of experts, into one matmul for each group.

The fault `UNSIGNED` turns A @ B into |A| @ B. So the oracle is torch's own kernel, run on |A|.
"""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

import stuckat
from rigs import UNSIGNED, Calling, whole_numbers


@given(
    sizes=st.lists(st.sampled_from([0, 4, 8, 12]), min_size=1, max_size=4).filter(any),
    split=st.sampled_from(["rows", "columns", "inner"]),
)
def test_each_group_with_work_is_one_matmul_whichever_axis_is_split(sizes, split):
    """`sizes` gives each group's length along the axis that is split. Empty groups do no work."""
    groups, total = len(sizes), sum(sizes)
    shapes = {  # the shapes of A and B
        "rows": [(total, 8), (groups, 8, 4)],
        "columns": [(groups, 4, 8), (8, total)],
        "inner": [(4, total), (total, 8)],
    }
    a, b = (whole_numbers(*shape, seed=seed) for seed, shape in enumerate(shapes[split]))
    ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32)
    model = Calling(lambda a: torch._grouped_mm(a, b, ends))
    with stuckat.inject(model, **UNSIGNED) as run:
        faulty = model(a)
    assert torch.equal(faulty, model(a.abs()))
    assert len(run.events) == sum(size > 0 for size in sizes)
