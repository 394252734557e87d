import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT


def test_every_kind_of_parallelism_on_two_gloo_ranks(tmp_path):
    # Files stand in for torchrun's TCP store, which would listen on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    command += [f"--rdzv-endpoint={tmp_path}/meeting", Path(__file__).with_name("on_two_ranks.py")]
    environment = {
        "PYTHONPATH": str(ROOT / "examples" / "distributed"),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "TORCHDYNAMO_DISABLE": "1",  # Megatron compiles its activation functions
        "CUDA_VISIBLE_DEVICES": "",
    }
    ranks = subprocess.run(
        [*command, tmp_path],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    results = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*.json"))]
    failures = [text for each in results for text in each.values() if text != "passed"]
    assert ranks.returncode == 0, "\n".join(failures) or ranks.stderr[-3000:]
    assert [list(each.values()) for each in results] == [["passed"] * 11] * 2
    changed = re.findall(r"rank (\d): last loss \S+ (\d+) elements", ranks.stdout)
    assert (
        sorted((rank, count != "0") for rank, count in changed)
        == [("0", False)] * 4 + [("1", True)] * 4
    )
