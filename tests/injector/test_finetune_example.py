"""examples/finetune_llama.py, which puts a stuck gate under a pretrained and compiled Llama."""

import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.slow
def test_the_default_detectors_catch_the_fault_in_its_first_step(tmp_path):
    """The example downloads its model, and exits with 1 unless the alarm comes in that step."""
    command = [sys.executable, ROOT / "examples" / "finetune_llama.py", "--layers", "3"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ALARM" in result.stdout
