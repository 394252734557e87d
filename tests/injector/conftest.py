"""Fixtures for all of the injector's tests."""

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_torch():
    """Seed torch, so that a test draws the same numbers whatever ran before it."""
    torch.manual_seed(0)
