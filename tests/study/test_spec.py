"""Reading a spec: each mistake gets one message that says where it is, and how to mend it."""

import pytest

from stuckat.study.spec.reading import read_spec
from studies import NEGATING
from support import ROOT, run

SAMPLE = '[[sweep]]\nsample = 4\nunits = ["fma"]\n'
GRID = f'[[sweep]]\nfaults = ["{NEGATING}"]\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"titel = 'x'\n{SAMPLE}", ["unknown key 'titel'", "the nearest is title"]),
        (f"[training]\nlearningrate = 1\n{SAMPLE}", ["[training]", "nearest are learning_rate"]),
        (f"[training]\nmodel = 'smal'\n{SAMPLE}", ["unknown model 'smal'", "nearest is small"]),
        (f"[training]\ntext = 'wikitext2'\n{SAMPLE}", ["no file", "the nearest is wikitext-2"]),
        (f"[training]\nsteps = '9'\n{SAMPLE}", ["steps must be a whole", "leave out the quotes"]),
        (f"[training]\nformat = 'fp8'\n{SAMPLE}", ["'format' belongs in a [[sweep]]"]),
        (f"[training]\nfunction = 'f.py:f'\nbatch = 2\n{SAMPLE}", ["batch is for the built-in"]),
        (f"[training]\nfunction = 'mine.py:trian'\n{SAMPLE}", ["'trian'", "nearest is train"]),
        (f"{SAMPLE}{SAMPLE}rates = [1]", ["[[sweep]] 2", "'rates'", "the nearest are rate,"]),
        (f"{SAMPLE}format = ['bf16', 'fp61']", ["unknown format 'fp61'", "the nearest is fp16"]),
        (f"{SAMPLE}phase = 'fwd_output'", ["the nearest is fwd_outputs"]),
        (f"{SAMPLE}mode = 'replay:masks'", ["the nearest is replay:mask"]),
        (f"{SAMPLE}layer = 'atention'", ["unknown layer 'atention'", "the nearest are attention"]),
        (f"{SAMPLE}oversample = {{catastrofic = 2}}", ["the nearest is catastrophic"]),
        (f"{SAMPLE}rate = [1]\npaired = ['rat']", ["unknown paired axis 'rat'", "rate"]),
        (f"{SAMPLE}oversample = {{minor = 0}}", ["oversample.minor must be a number from 0.001"]),
        (f"{SAMPLE}oversample = 3", ["oversample must be a table"]),
        ("[[sweep]]\nsample = 4\nunits = {fma = '2'}", ["units.fma must", "leave out the quotes"]),
        ("[[sweep]]\nsample = 4\nunits = []", ["units is an empty list"]),
        ("[[sweep]]\nsample = true\nunits = 'fma'", ["sample must be a whole number", "not true"]),
        (f"{SAMPLE}name = 'a'\n{SAMPLE}name = ' a'", ["two sweeps are named 'a'"]),
        (f"[detect]\nfalse_alarms = 0.1\n{SAMPLE}", ["[detect]", "the nearest is false_alarm"]),
        (f"{SAMPLE}rate = 5", ["rate must be a number from 0 to 1, not 5"]),
        (f"{SAMPLE}rate = nan", ["rate must be a number"]),
        (f"{SAMPLE}rate = [1, 1.0]", ["rate lists 1.0 twice"]),
        (f"{SAMPLE}nan_check = 1", ["nan_check must be true or false"]),
        (f"{SAMPLE}start = [0, 200]", ["start is 200, and the last of 200 steps is 199"]),
        (f"{SAMPLE}start = 9\nstop = 9", ["stop (9) must come after"]),
        (f"{SAMPLE}density = 0.5", ["density has a meaning only where mode is replay"]),
        (f"{SAMPLE}place = [0, 16, 0]", ["has no place (0, 16, 0)"]),
        (f"{SAMPLE}chip = 'h1000'", ["the nearest is h100"]),
        (f"{SAMPLE}format = ['fp16', 'bf16']\npaired = 'format'", ["format cannot be paired"]),
        (SAMPLE.replace("fma", "sistolic"), ["unknown unit 'sistolic'", "nearest are systolic,"]),
        (SAMPLE.replace("fma", "systolic") + "format = 'fp32'", ["systolic has no unit for fp32"]),
        (SAMPLE.replace("4", "60000") * 2, ["120,000 runs; the limit is 100,000"]),
        (GRID.replace(".sa1", ".sa2"), ["unknown signature", "the nearest signatures are"]),
        (f"{GRID}sample = 3", ["sample is for a sample"]),
        ('[[sweep]]\nfaults = ["bit_flip"]', ["has no gates to simulate"]),
        (f"version = 2\n{SAMPLE}", ["upgrade stuckat"]),
        (f"[training]\nsteps = 20\n[detect]\n{SAMPLE}", ["need more than 20 steps"]),
        ("title = 'x'", ["no [[sweep]]"]),
        ("[[sweep]]\nsample = 4,", ["not valid TOML", "line 2"]),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, text, said):
    (tmp_path / "spec.toml").write_text(text)
    (tmp_path / "mine.py").write_text("raise SystemExit\ndef train(run): ...\ndef other(): ...")
    result = run("study", "run", tmp_path / "spec.toml", "--out", tmp_path / "out")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert [text for text in ["spec.toml", *said] if text not in result.stderr] == [], result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_reads_the_same_when_saved_on_windows_with_capital_letters(tmp_path, encoding):
    clean = ROOT / "examples" / "smoke.toml"
    text = clean.read_text().replace("bf16", "BF16").replace("steps", "Steps")
    (tmp_path / "smoke.toml").write_text(text, encoding=encoding, newline="\r\n")
    ours, theirs = read_spec(clean), read_spec(tmp_path / "smoke.toml")
    assert (ours.training, ours.sweeps) == (theirs.training, theirs.sweeps)
