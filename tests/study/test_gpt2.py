"""`stuckat train` with the built-in GPT-2: its log, its options, its texts and its checkpoints.

A faulty run's *twin* is the same training without the fault. The faults are from `studies.py`:
`NEGATING` makes every sum of the faulty unit negative, and `EXPLODING` makes it huge or NaN.
"""

import csv
import importlib.machinery
import json
import math
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import stuckat
from stuckat.study.spec.settings import training_from
from stuckat.study.training import checkpoints
from stuckat.study.training.gpt2 import build_model
from stuckat.study.training.text import read_windows, write_windows
from studies import EXPLODING, NEGATING, in_process, rows_of
from support import ROOT, run, torchrun

TEXT = ROOT / "LICENSE"
SMALL = {"text": str(TEXT), "steps": 8, "batch": 2, "context": 16, "twins": 1, "evaluations": 2}
FLAGS = [word for key, value in SMALL.items() for word in (f"--{key}", str(value))]


def trained(tmp_path, *options):
    """Run `stuckat train` on a small GPT-2. Return its verdict, and the rows of its log.csv."""
    result = run("train", *FLAGS, *options, "--out", tmp_path, "--json")
    assert result.exit_code == 0, result.stderr
    with (tmp_path / "log.csv").open() as file:
        return json.loads(result.stdout), list(csv.DictReader(file))


def test_the_presets_have_the_sizes_of_gpt2():
    with torch.device("meta"):
        models = [
            build_model(training_from({"model": name})) for name in ("tiny", "small", "medium")
        ]
    sizes = [sum(weight.numel() for weight in model.parameters()) for model in models]
    assert sizes == [120_576, 124_439_808, 354_823_168]


def test_a_clean_run_learns_the_default_text():
    verdict = json.loads(run("train", "--steps", 40, "--format", "fp32", "--json").stdout)
    assert 10 < verdict["perplexity"] < 40  # an untrained model's is 256


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["fp32", "fp16", "bf16", "fp8"])
def test_a_faulty_run_logs_every_column_and_equals_its_twin_until_the_fault_starts(tmp_path, fmt):
    verdict, log = trained(tmp_path, "--fault", NEGATING, "--format", fmt, "--start", 3)
    assert [row["loss"] == row["clean_loss"] for row in log] == [True] * 3 + [False] * 5
    assert [int(row["injections"]) > 0 for row in log] == [False] * 3 + [True] * 5
    assert {row["loss_scale"] for row in log} == {"1024.0" if fmt == "fp16" else "1.0"}
    assert all(0.1 < float(row["grad_norm"]) < 100 for row in log)
    assert [bool(row["perplexity"]) for row in log] == [False, False, False, True] * 2
    assert float(log[-1]["distance"]) == verdict["distance"] > 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_nan_check_skips_the_update_and_halves_the_scale(tmp_path):
    options = "--fault", EXPLODING, "--format", "fp16", "--start", 4
    verdict, log = trained(tmp_path, *options, "--nan-check", "--stop", 7)
    assert [row["skipped"] == "True" for row in log] == [False] * 4 + [True] * 3 + [False]
    assert [float(row["loss_scale"]) for row in log[4:]] == [1024, 512, 256, 128]
    assert verdict["failure_mode"].startswith("spike")
    verdict, log = trained(tmp_path, *options)
    assert (verdict["outcome"], verdict["perplexity"], len(log)) == ("crashed", "nan", 5)


@pytest.mark.slow
def test_a_study_gives_the_results_of_train_even_for_runs_that_it_reuses(tmp_path, monkeypatch):
    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in SMALL.items())
    sweep = f'faults = ["{NEGATING}", "{EXPLODING}"]\nstart = 2\nnan_check = [false, true]'
    (tmp_path / "spec.toml").write_text(f"[training]\n{settings}\n[[sweep]]\n{sweep}")
    with in_process(monkeypatch):
        assert run("study", "run", tmp_path / "spec.toml", "--out", tmp_path / "out").exit_code == 0
    for row in rows_of(tmp_path / "out"):
        nan_check = "--nan-check" if row["nan_check"] else "--no-nan-check"
        options = "--fault", row["fault"], "--start", 2, nan_check
        verdict = json.loads(run("train", *FLAGS, *options, "--json").stdout)
        assert all(verdict[key] == row[key] for key in verdict.keys() & row.keys())


def test_the_example_of_a_users_function_runs_under_a_fault():
    function = f"{ROOT}/examples/own_function/characters.py:train"
    options = "--fault", NEGATING, "--steps", 6, "--start", 3, "--twins", 1, "--evaluations", 1
    verdict = json.loads(run("train", "--function", function, *options, "--json").stdout)
    assert (verdict["activations"], verdict["unreachable"], verdict["identical"]) == (3, 0, False)


def test_a_saved_site_can_be_given_as_the_fault(tmp_path):
    stuckat.FaultSite(stuckat.BitFlip([3]), start=6).save(site := tmp_path / "site.json")
    assert trained(tmp_path, "--fault", site)[0]["activations"] == 2
    assert "the .json file already sets it" in run("train", "--fault", site, "--rate", 1).stderr


@pytest.mark.slow
def test_two_ranks_average_their_losses_and_either_may_be_faulty(tmp_path):
    command, environment = torchrun(tmp_path)
    command += ["-m", "--", "stuckat", "train", *FLAGS, "--format", "fp32", "--fault", NEGATING]
    command += ["--rank", "1", "--start", "5", "--out", tmp_path / "two", "--json"]
    verdict = json.loads(subprocess.check_output(command, env=environment, timeout=600))
    assert (verdict["activations"], verdict["identical"]) == (3, False)
    with (tmp_path / "two" / "log.csv").open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    # One rank with a double batch holds out more text, so its batches and losses differ a little.
    _, alone = trained(tmp_path, "--format", "fp32", "--batch", 4)
    assert losses[:5] == pytest.approx([float(row["loss"]) for row in alone[:5]], rel=0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["exact", "replay", "matched:flip"])
def test_a_gpu_trains_as_the_cpu_does(tmp_path, mode):
    options = "--fault", stuckat.open_db().sample("fma_bf16").id, "--mode", mode, "--start", 3
    (gpu, _), (cpu, _) = (trained(tmp_path, *options, "--device", name) for name in ("cuda", "cpu"))
    assert "CUDA" in gpu["machine"]
    assert gpu["activations"] > 0
    assert gpu["clean_perplexity"] == pytest.approx(cpu["clean_perplexity"], rel=0.01)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--rate", 0.5], "give --fault too"),
        (["--fault", NEGATING, "--start", 8], "the last step is 7"),
        (["--fault", NEGATING, "--rank", 1], "start more with torchrun"),
        (["--fault", NEGATING, "--layer", "mpl"], "unknown layer 'mpl'"),
        (["--format", "fp16", "--loss-scale", 1e9], "lower learning_rate or loss_scale"),
        (["--context", 4000], "is too short"),
        (["--text", ROOT / "docs" / "images" / "faults_by_unit.png"], "is not valid UTF-8"),
    ],
)
def test_bad_options_get_one_message(options, said):
    result = run("train", *FLAGS, *options)
    assert result.exit_code == 2
    assert said in result.stderr.splitlines()[-1]


def windows_of(tmp_path, text):
    """Cut a text into windows of five bytes. Return the held-out windows, and the training ones."""
    training = training_from({"text": str(text), "batch": 1, "context": 4})
    write_windows(training, tmp_path / "text.npy")
    parts = read_windows(training, tmp_path / "text.npy")
    return [[bytes(window.astype(np.uint8)) for window in part] for part in parts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_held_out_text_is_never_trained_on_however_it_was_saved(tmp_path, encoding):
    lines = [f"{number:04}\n" for number in range(80)]
    (tmp_path / "a.txt").write_text("".join(lines), encoding=encoding, newline="\r\n")
    held_out, rest = windows_of(tmp_path, tmp_path / "a.txt")
    assert held_out == [line.encode() for line in lines[::10]]
    assert sorted(held_out + rest) == [line.encode() for line in lines]


def test_wikitext_holds_out_its_own_validation_text(tmp_path, monkeypatch):
    hub = types.ModuleType("datasets")
    hub.__spec__ = importlib.machinery.ModuleSpec("datasets", None)
    parts = {"train": {"text": ["seen\n"] * 30}, "validation": {"text": ["held\n"] * 9}}
    hub.load_dataset = lambda *names: {("Salesforce/wikitext", "wikitext-2-raw-v1"): parts}[names]
    monkeypatch.setitem(sys.modules, "datasets", hub)
    assert windows_of(tmp_path, "wikitext-2") == [[b"held\n"] * 8, [b"seen\n"] * 30]


def test_a_checkpoint_keeps_types_and_refuses_what_it_would_have_to_pickle(tmp_path):
    state = {1: (0.9, None), "1": [math.inf, True, "x"], "tensor": {}}
    checkpoints.save(tmp_path / "a", state)
    assert checkpoints.load(tmp_path / "a") == state
    with pytest.raises(stuckat.StuckatError, match="holds a builtin_function"):
        checkpoints.save(tmp_path / "a", {"code": print})
