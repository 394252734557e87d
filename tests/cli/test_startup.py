"""What a command loads and sets before it does its work."""

import gc
import subprocess
import sys

import pytest

from support import run

BENCH = "INPUT(a)\nINPUT(b)\nOUTPUT(y)\ny = AND(a, b)\n"


def run_as_program(arguments, afterwards, before=""):
    """Run a command as the program does, between some code, and return the last line printed."""
    start = "import sys\nfrom stuckat.cli.main import main\nmain(standalone_mode=False)"
    code = f"{before}\n{start}\n{afterwards}"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, text=True).splitlines()[-1]


@pytest.fixture
def extraction(tmp_path):
    (tmp_path / "gate.bench").write_text(BENCH)
    return ["extract", tmp_path / "gate.bench", "--no-confirm", "--out", tmp_path / "db"]


@pytest.mark.slow
def test_an_unconfirmed_extraction_imports_no_slow_library_that_it_does_not_use(extraction):
    assert run(*extraction).exit_code == 0  # fills the cache
    modules = set(run_as_program(extraction, "print(*sys.modules)").split())
    assert "pyarrow" in modules
    assert not modules & {"asyncio", "filelock", "pandas", "pydantic", "rich", "stuckat.cocotb_tb"}
    assert "stuckat.cli.train" not in modules


@pytest.mark.slow
def test_an_extraction_finds_all_its_cached_kernels_without_writing_their_ir(extraction):
    assert run(*extraction).exit_code == 0
    without_ir = "import llvmlite.ir; del llvmlite.ir.Module"
    assert run_as_program(extraction, "print('done')", before=without_ir) == "done"


@pytest.mark.slow
def test_pandas_can_still_be_used_after_it_was_hidden_from_pyarrow(extraction):
    pytest.importorskip("pandas")
    afterwards = "import pandas, pyarrow; print(pyarrow.table({'x': [1, 2]}).to_pandas().x.sum())"
    assert run_as_program(extraction, afterwards) == "3"


def test_a_command_that_another_program_calls_leaves_the_interpreter_alone(extraction, monkeypatch):
    monkeypatch.setattr(gc, "set_threshold", lambda *_: pytest.fail("the collector was tuned"))
    assert run(*extraction).exit_code == 0
