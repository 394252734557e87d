"""Injection into distributed training. This starts two ranks, which run `on_two_ranks.py`."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import ROOT, torchrun


@pytest.mark.slow
def test_only_the_faulty_rank_corrupts_under_every_kind_of_parallelism(tmp_path):
    command, environment = torchrun(tmp_path)
    command.append(Path(__file__).with_name("on_two_ranks.py"))
    environment["PYTHONPATH"] = str(ROOT / "examples" / "distributed")
    environment["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its activation functions
    ranks = subprocess.run(
        [*command, tmp_path],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    results = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*.json"))]
    failures = [text for result in results for text in result.values() if text != "passed"]
    assert ranks.returncode == 0, "\n".join(failures) or ranks.stderr[-3000:]
    # Each of the two ranks runs 11 checks.
    assert [list(result.values()) for result in results] == [["passed"] * 11] * 2
    # Each of the four examples prints how many elements changed on each rank.
    changed = re.findall(r"rank (\d): last loss \S+ (\d+) elements", ranks.stdout)
    assert (
        sorted((rank, count != "0") for rank, count in changed)
        == [("0", False)] * 4 + [("1", True)] * 4
    )
