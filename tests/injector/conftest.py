import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_torch():
    """A test draws the same numbers whatever ran before it."""
    torch.manual_seed(0)
