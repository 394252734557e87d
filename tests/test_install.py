"""The wheel builds, and works once it is installed away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from support import ROOT

# This injects the catastrophic fault that is active most often, from step 2, and prints its ID and
# the step of the first alarm.
INJECT_AND_DETECT = """
import json, sys, torch, stuckat

assert stuckat.__file__.startswith(sys.prefix)
torch.manual_seed(0)
db, model = stuckat.open_db(sys.argv[1]), torch.nn.Linear(64, 64)
optimizer = torch.optim.AdamW(model.parameters())
monitor = stuckat.detect.watch(model, optimizer, on_alarm=lambda alarm: None)
catastrophic = [row for row in db.signatures.to_pylist() if (row["severity"] or 0) >= 100]
fault = max(catastrophic, key=lambda row: row["activation"])["id"]
with stuckat.inject(model, fault, db=db, optimizer=optimizer, mode="exact", start=2):
    for _ in range(4):
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
print(json.dumps([fault, monitor.alarms[0].step]))
"""


def copy_of_the_source(folder):
    """Copy what a build needs, but no earlier build or results that lie in the checkout."""
    links = [path.name for path in (ROOT / "src" / "stuckat").iterdir() if path.is_symlink()]
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("src", *links):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def pip(*arguments, **options):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def build(source):
    return pip("wheel", "--no-deps", "--no-build-isolation", source, cwd=source)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_installed_wheel_extracts_injects_detects_and_explores(tmp_path):
    source = copy_of_the_source(tmp_path / "source")
    assert build(source).returncode == 0
    wheel, installed = next(source.glob("*.whl")), tmp_path / "venv"
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name.split("/")[0] for name in names} == {"stuckat"}
    assert wheel.stat().st_size < 15e6
    assert {
        "stuckat/py.typed",
        "stuckat/study/report/report.html.jinja",
        "stuckat/rtl/fma.sv",
    } <= names

    venv.create(installed, symlinks=True)
    python, stuckat = (installed / "bin" / name for name in ("python", "stuckat"))
    pip("--python", python, "install", "--compile", "--no-deps", "--no-index", wheel, check=True)
    # The new environment borrows our dependencies. Python does not follow the .pth files among
    # them, so it cannot reach the checkout.
    borrowed = next(installed.glob("lib/*/site-packages")) / "dependencies.pth"
    borrowed.write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    home, work, scratch = folders = [tmp_path / name for name in ("home", "work", "scratch")]
    for folder in folders:
        folder.mkdir()
    variables = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": scratch}
    variables |= {"OMP_NUM_THREADS": "1"}
    before = files_in(installed)

    def at_once(*commands):
        options = {"cwd": work, "env": variables, "stdout": subprocess.PIPE, "text": True}
        started = [subprocess.Popen(command, **options) for command in commands]
        printed = [process.communicate()[0] for process in started]
        assert [process.returncode for process in started] == [0] * len(commands)
        return printed

    extract = stuckat, "extract", "fma_bf16", "--sample=100", "--vectors=256", "--no-confirm"
    at_once(*([*extract, "--out", name] for name in ("first", "second")))
    found = at_once(*([python, "-c", INJECT_AND_DETECT, name] for name in ("first", "second")))
    assert found[0] == found[1]
    assert json.loads(found[0])[1] == 2
    own = "--db=first", "--unit=alus=fma_bf16"
    at_once([stuckat, "dse", "explore", "--budget=20", *own, "--out=search.jsonl"])
    at_once([stuckat, "dse", "report", "search.jsonl"])
    assert '"better": true' in (work / "search.jsonl").read_text()

    assert {path.name for path in work.iterdir()} == {
        "first",
        "second",
        "search.jsonl",
        "search.html",
    }
    assert files_in(installed) == before
    assert files_in(scratch) == {}
    kept = {path.relative_to(home).parts[:2] for path in files_in(home)}
    assert kept == {(".cache", "stuckat"), (".cache", "matplotlib")}  # Matplotlib lists fonts.


def test_a_checkout_without_its_links_does_not_build(tmp_path):
    link = copy_of_the_source(tmp_path) / "src" / "stuckat" / "gates"
    link.unlink()
    link.write_text("../../gates")
    failed = build(tmp_path)
    assert failed.returncode != 0
    assert "must be a symbolic link" in failed.stdout + failed.stderr


def test_missing_prerequisites_are_named_with_their_fixes():
    command = [shutil.which("sh"), ROOT / "tools" / "prerequisites.sh", sys.executable]
    result = subprocess.run(command, env={"PATH": "/nowhere"}, capture_output=True, text=True)
    assert result.returncode == 2
    assert re.findall(r"apt install (\S+)'", result.stderr) == ["g++", "perl"]
