"""`stuckat detect` on event files, folders, printed logs, resumed runs and unfinished files.

The values are known, since each log is written here. Event files come from torch's `SummaryWriter`,
and one test runs a real `Trainer`. The lines of Megatron-LM and torchtitan follow the format
strings in their source.
"""

import contextlib
import importlib.util
import io
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import TableError
from stuckat.core.files.tables import all_rows_under, guess_header
from stuckat.detect.logs import console, files
from stuckat.detect.logs.folders import find_clean_logs, find_log
from stuckat.detect.logs.series import LogOptions, read_log
from support import run

NAN = math.nan


def loss_at(step, attempt=0):
    """A loss that differs between steps and attempts, and that every tool prints exactly."""
    return round(2 + step * 37 % 101 / 100 + attempt / 1000, 3)


def history(steps, attempt=0):
    return {step: loss_at(step, attempt) for step in steps}


def series_of(path, name=None):
    (series, *_) = read_log(path, LogOptions(columns=[name] if name else ()))
    return series


def assert_holds(series, expected):
    assert series.steps.tolist() == list(expected)
    np.testing.assert_allclose(series.values, list(expected.values()), rtol=1e-6)


def saved(folder, text, name="log.txt"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def csv_of(*attempts):
    rows = (f"{step},{loss}\n" for attempt in attempts for step, loss in attempt.items())
    return "step,loss\n" + "".join(rows)


# Resumed runs


@given(st.lists(st.tuples(st.floats(0.3, 0.99), st.integers(30, 90)), max_size=2), st.booleans())
@settings(max_examples=40, derandomize=True, deadline=None)
def test_a_resumed_run_holds_what_a_replay_of_its_rows_leaves(tmp_path_factory, resumes, reverse):
    attempts = [history(range(100))]
    expected = dict(attempts[0])
    for number, (share, length) in enumerate(resumes, 1):
        start = int(share * max(expected))
        attempts.append(history(range(start, start + length), number))
        expected = {step: loss for step, loss in expected.items() if step < start} | attempts[-1]
    header, *lines = csv_of(*attempts).splitlines(keepends=True)
    text = header + "".join(lines[::-1] if reverse else lines)
    series = series_of(saved(tmp_path_factory.getbasetemp(), text, "resumed.csv"))
    assert_holds(series, expected)
    assert (series.last_step, bool(series.notes)) == (max(expected), bool(resumes))


@pytest.mark.parametrize(("cell", "words"), [("nan", "not finite"), ("", "empty, perhaps NaN,")])
def test_an_abandoned_nan_that_the_run_has_passed_is_only_a_note(tmp_path, cell, words):
    diverged = history(range(120)) | dict.fromkeys(range(120, 130), cell)
    path = saved(tmp_path, csv_of(diverged, history(range(100, 110), 1)), "log.csv")
    assert run("detect", path).exit_code == 1
    path = saved(tmp_path, csv_of(diverged, history(range(100, 125), 1)), "log.csv")
    result = run("detect", path, "--json", "--detector", "nan")
    (row,) = json.loads(result.stdout)
    assert (result.exit_code, row["values"]) == (0, 125)
    assert row["note"].startswith("resumed at step 100")
    assert row["note"].endswith(f"an abandoned attempt was {words} at step 120")


def test_a_job_that_failed_before_its_first_checkpoint_is_one_run(tmp_path):
    path = saved(tmp_path, csv_of(history(range(20)), history(range(100), 1)))
    assert_holds(series_of(path), history(range(100), 1))


def in_turns(block, steps=range(120), other=1):
    blocks = [steps[start : start + block] for start in range(0, len(steps), block)]
    return [history(part, rank) for part in blocks for rank in (0, other)]


MIXED_LOGS = {
    "ranks by line": csv_of(*in_turns(1)),
    "ranks by block": csv_of(*in_turns(25)),
    "a second rank joins late": csv_of(history(range(100)), *in_turns(1, range(100, 120))),
    "ranks differ once": csv_of(*in_turns(1, other=0)).replace(f"\n70,{loss_at(70)}", "\n70,9", 1),
    "two runs": csv_of(history(range(100)), history(range(100), 1)),
    "a shorter second run": csv_of(history(range(100)), history(range(60), 1)),
    "a second run logged less often": csv_of(history(range(1, 99)), history(range(5, 99, 5), 1)),
    "a column of runs": "step,loss,run\n0,1,a\n1,2,a\n" + "".join(f"{s},3,b\n" for s in range(50)),
}


@pytest.mark.parametrize("name", MIXED_LOGS)
def test_a_log_of_several_ranks_or_runs_is_refused(tmp_path, name):
    with pytest.raises(TableError, match=r"several (ranks or runs|runs or ranks)"):
        series_of(saved(tmp_path, MIXED_LOGS[name]))


def test_ranks_that_agree_may_be_resumed(tmp_path):
    again = [history(range(start, start + 5), 1) for start in range(100, 150, 5) for _ in "ab"]
    path = saved(tmp_path, csv_of(*in_turns(5, other=0), *again))
    assert_holds(series_of(path), history(range(100)) | history(range(100, 150), 1))


# CSV files


@pytest.mark.parametrize("template", ["{0},{1:.4e}", "{1:.4e},{0}", '"{0}","{1:.4e}"'])
def test_a_csv_file_that_is_cut_anywhere_in_its_last_row_gives_no_wrong_value(tmp_path, template):
    expected = {step: loss_at(step) * 1e-5 for step in range(101)}
    header = "step,loss" if template.index("0") < template.index("1") else "loss,step"
    *lines, last = [header, *(template.format(*item) for item in expected.items())]
    for end in range(1, len(last) + 1):
        series = series_of(saved(tmp_path, "\n".join([*lines, last[:end]]), "log.csv"))
        is_known_whole = end == len(last) and not last.endswith(",100")
        assert_holds(series, {step: expected[step] for step in range(100 + is_known_whole)})


@pytest.mark.parametrize(("cell", "kept"), [("nan", {29: NAN}), ("25.12", {29: 25.12}), ("2.", {})])
def test_a_last_cell_without_a_line_end_counts_if_it_has_its_digits(tmp_path, cell, kept):
    losses = history(range(29))
    assert_holds(
        series_of(saved(tmp_path, csv_of(losses) + f"29,{cell}", "log.csv")), losses | kept
    )


def test_the_export_of_tensorboard_has_one_column_to_watch(tmp_path):
    rows = "".join(f"{1.7e9 + step},{step},{loss_at(step)}\n" for step in range(9))
    series = series_of(saved(tmp_path, f"Wall time,Step,Value\n{rows}Total,36,20\n", "run.csv"))
    assert series.name == "Value"
    assert_holds(series, history(range(9)))


CELLS = st.sampled_from(["1", " 2.5 ", "", '""', '"3"', ' "x y" ', '"4,5"', '"a\nb"', "# c", ";"])


@given(st.lists(st.lists(CELLS, max_size=3), max_size=6))
@settings(max_examples=150, derandomize=True, deadline=None)
def test_splitting_with_arrow_gives_the_cells_of_the_full_parser(tmp_path_factory, rows):
    text = "a,b,c\n" + "1,2,3\n" * 9 + "".join(",".join(row) + "\n" for row in rows)
    path = saved(tmp_path_factory.getbasetemp(), text, "cells.csv")
    try:
        expected = list(all_rows_under(path, guess_header(path), ["a", "b", "c"]))
    except TableError:
        return
    file = files.open_log(path)
    columns = [file.column(name).cells.fill_null("").to_pylist() for name in "abc"]
    cells = map(list, zip(*columns, strict=True))
    assert list(zip(file.row_numbers.tolist(), cells, strict=True)) == expected


# Printed logs


def megatron(step, loss, skipped=0, nans=0, stamp=" [2026-01-02 03:04:05.678901]"):
    """Return a line of Megatron-LM's `training_log`. A loss of None is left out."""
    return (
        f"{stamp} iteration {step:8d}/{500:8d} | consumed samples: {4 * step:12d} |"
        " elapsed time per iteration (ms): 100.1 | learning rate: 1.000000E-03 |"
        f" global batch size: {4:5d} |{'' if loss is None else f' lm loss: {loss:.6E} |'}"
        f" loss scale: 1.0 |{'' if skipped else ' grad norm: 0.942 |'}"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |\n"
    )


def torchtitan(step, loss, rank=0, colours=True):
    """Return a line of torchtitan's `MetricsProcessor.log`, as torchrun passes it on."""
    red, green, orange, blue, reset = (
        f"\x1b[{code}m" if colours else "" for code in (31, 32, "38;2;180;60;0", 34, 39)
    )
    return (
        f"[rank{rank}]:[titan] 2026-01-02 03:04:05,678 - root - INFO - {red}step: {step:2}  "
        f"{green}loss: {loss:8.5f}  {orange}grad_norm:  0.9420  memory:  1.20GiB(1.50%)  "
        f"{blue}tps: 12,345  tflops: 1,234.56  mfu: N/A{reset}\n"
    )


def trainer(step, loss, spell=float):
    logs = {"loss": loss, "grad_norm": 0.942, "learning_rate": 1e-3 - step * 1e-6}
    logs["epoch"] = round(step / 400, 2)
    return f"{ {name: spell(value) for name, value in logs.items()} }\n"


def bar(step):
    return f"\r{step // 5:3}%|\u2588\u258c   | {step}/500 [00:01<00:04, 17.90it/s]"


LOSSES = history(range(10, 400, 10)) | {400: math.inf}
COUNTED = dict(enumerate(LOSSES.values()))
OTHER_OUTPUT = (
    " validation loss at iteration 10 | lm loss value: 9.0E+00 | lm loss PPL: 8.1E+03 | \n"
    "[titan] - INFO - \x1b[33mvalidate step: 10  \x1b[32mloss:  9.0000  memory: 1.2GiB(1.5%)\n"
    "{'eval_loss': 9.0, 'epoch': 0.1}\n{'train_runtime': 1.5, 'train_loss': 9.0, 'epoch': 1.0}\n"
)
# For each kind of log: what it prints in a step, and the losses that must be read from it.
PRINTED = {
    "megatron": (megatron, LOSSES),
    "megatron 2.5 under slurm": (lambda *row: megatron(*row, stamp="63: "), LOSSES),
    "torchtitan": (torchtitan, LOSSES),
    "torchtitan without colours": (lambda *row: torchtitan(*row, colours=False), LOSSES),
    "torchtitan on two ranks": (lambda *row: torchtitan(*row) + torchtitan(*row, 1), LOSSES),
    "torchtitan's pipeline": (lambda *row: torchtitan(row[0], -1) + torchtitan(*row, 1), LOSSES),
    "trainer 4": (trainer, COUNTED),
    "trainer 5": (lambda *row: trainer(*row, "{:.4g}".format), COUNTED),
    "trainer with mixed line ends": (lambda *row: trainer(*row).replace("\n", "\r"), COUNTED),
    "trainer with numpy": (lambda *row: trainer(*row, np.float64), COUNTED),
    "trainer on two nodes": (lambda *row: f"0: {trainer(*row)}8: {trainer(*row)}", COUNTED),
    "trainer with a bar": (lambda *row: f"\r  \r{trainer(*row)}{bar(row[0])}\n", LOSSES),
    "trainer with a late bar": (lambda *row: f"{trainer(*row)}{bar(row[0] // 90)}\n", COUNTED),
}


@pytest.mark.parametrize("name", PRINTED)
def test_a_printed_log_gives_its_training_losses_and_nothing_else(tmp_path, monkeypatch, name):
    monkeypatch.setattr(console, "_CHUNK_BYTES", 701)  # Lines then straddle the blocks.
    line, expected = PRINTED[name]
    text = "".join(OTHER_OUTPUT + line(*row) for row in LOSSES.items())
    loss, norm = read_log(saved(tmp_path, b"\xe2\x96 \0\n" + text.encode()), LogOptions())
    assert_holds(loss, expected)
    assert_holds(norm, dict.fromkeys(expected, 0.942))


@pytest.mark.parametrize("line", [megatron, torchtitan, trainer])
def test_a_printed_line_that_is_cut_anywhere_gives_no_wrong_value(tmp_path, line):
    expected = history(range(12))
    *lines, last = (line(*row) for row in expected.items())
    for end in range(0, len(last), 2):
        series = series_of(saved(tmp_path, "".join(lines) + last[:end]))
        assert_holds(series, history(range(max(len(series.steps), 11))))


def test_a_thousands_separator_in_torchtitan_is_no_decimal_mark(tmp_path):
    path = saved(tmp_path, torchtitan(1, 2.0))
    assert [series_of(path, name).values[0] for name in ("tps", "tflops")] == [12345, 1234.56]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"loss": None}, {20: NAN}),
        ({"loss": None, "skipped": 1}, {20: NAN}),
        ({"loss": 2.5, "skipped": 1, "nans": 1}, {20: NAN}),
        ({"loss": 2.5, "skipped": 1}, {20: 2.5}),
        ({"loss": None, "skipped": 10}, {}),
        ({"loss": 0.0, "skipped": 10}, {}),
    ],
)
def test_a_loss_that_megatron_omits_is_nan_unless_every_step_was_skipped(
    tmp_path, fields, expected
):
    path = saved(tmp_path, megatron(10, 3.0) + megatron(20, **fields) + megatron(30, 2.0))
    assert_holds(series_of(path), {10: 3.0, **expected, 30: 2.0})


def test_a_resumed_trainer_without_steps_is_joined_by_its_epoch_and_learning_rate(tmp_path):
    first, second = history(range(130)), history(range(101, 160), 1)
    text = "".join(trainer(*row) for attempt in (first, second) for row in attempt.items())
    assert_holds(series_of(saved(tmp_path, text)), first | second)


def test_text_without_training_lines_is_refused_with_the_names_of_the_tools(tmp_path):
    with pytest.raises(TableError, match="Megatron-LM, torchtitan or Trainer"):
        series_of(saved(tmp_path, "1 2\n3 4\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.csv", '"\n' * 10),
        ("log.jsonl", '{"broken\n' * 10),
        ("trainer_state.json", '{\n"log_history": [' + "{" * 10),
        ("slurm.out", megatron(1, 2.0) * 10),
    ],
)
def test_too_many_rows_are_refused_before_they_are_parsed(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(files, "MAX_ROWS", 9)
    with pytest.raises(TableError, match="over 9 rows"):
        series_of(saved(tmp_path, text, name))


@pytest.mark.parametrize(
    ("skipped", "first_nan"),
    [(range(1, 20), None), (range(290, 301), 290), (range(100, 200), 125), (range(3, 300, 3), 78)],
)
def test_megatron_may_skip_only_as_a_healthy_scaler_does(tmp_path, skipped, first_nan):
    lines = (
        megatron(step, None, skipped=1) if step in skipped else megatron(step, loss_at(step))
        for step in range(1, 301)
    )
    series = series_of(saved(tmp_path, "".join(2 * line for line in lines)))
    assert next(iter(series.steps[np.isnan(series.values)]), None) == first_nan


@pytest.mark.parametrize("end", ["\n", "\r\n", ", lr: 0.1\n", " lr: 0.1\n"])
def test_lines_like_torchtitans_may_spell_numbers_in_other_ways(tmp_path, end):
    cells = ["2.1E+06", "NaN", "-Inf", "nan", "1,234.5", "3e-05", "7"]
    text = "".join(f"step: {i} loss: {cell} grad_norm: {cell}{end}" for i, cell in enumerate(cells))
    expected = {step: float(cell.replace(",", "")) for step, cell in enumerate(cells)}
    path = saved(tmp_path, text + "step: 7 loss: 2.1E")
    assert_holds(series_of(path, "loss"), expected)
    assert_holds(series_of(path, "grad_norm"), expected)


def test_two_values_in_a_row_for_one_step_are_refused(tmp_path):
    text = csv_of(history(range(200)), {200: NAN}, history(range(200, 300)))
    with pytest.raises(TableError, match="step 200 has another loss"):
        series_of(saved(tmp_path, text, "log.csv"))


def test_steps_that_start_again_in_a_new_epoch_are_refused(tmp_path):
    rows = [(0, step) for step in range(100)] + [(1, step) for step in range(250)]
    text = "".join(f"{epoch},{step},{loss_at(step, epoch)}\n" for epoch, step in rows)
    with pytest.raises(TableError, match="line 102: the steps start again in a new epoch"):
        series_of(saved(tmp_path, "epoch,step,loss\n" + text, "log.csv"))


@pytest.mark.parametrize(("reached", "nans"), [(100, [200]), (199, [200]), (200, []), (210, [])])
def test_an_abandoned_nan_counts_until_the_run_gets_there_again(tmp_path, reached, nans):
    first = history(range(200)) | dict.fromkeys(range(200, 230), NAN)
    series = series_of(saved(tmp_path, csv_of(first, history(range(100, reached + 1), 1)), "l.csv"))
    assert series.steps[np.isnan(series.values)].tolist() == nans


@pytest.mark.parametrize(
    ("later", "empty_from"), [([260], 200), ([230, 245, 299], 200), ([225, 250, 275], None)]
)
def test_stray_values_do_not_excuse_a_loss_that_turned_empty(tmp_path, later, empty_from):
    losses = history([*range(200), *later])
    text = "".join(f"{step},{losses.get(step, '')},0.1\n" for step in range(300))
    series = series_of(saved(tmp_path, "step,loss,lr\n" + text, "log.csv"))
    assert series.empty_from == empty_from
    assert series.steps[np.isfinite(series.values)].tolist() == list(losses)


def test_a_loss_that_is_empty_in_every_row_does_not_pass(tmp_path):
    text = "".join(f"{step},,{loss_at(step)}\n" for step in range(100))
    path = saved(tmp_path, "step,loss,grad_norm\n" + text, "log.csv")
    result = run("detect", path)
    assert (result.exit_code, "loss is empty in every row" in result.stderr) == (2, True)
    assert run("detect", path, "--nan", "gap").exit_code == 0


@pytest.mark.parametrize("text", ["step,loss{}\n1,zz\n2,3\n", "a{},b\n1,2\n"])
def test_an_error_escapes_a_columns_name(tmp_path, text):
    result = run("detect", saved(tmp_path, text.format("\x1b]0;x\x07"), "log.csv"))
    assert r"\x1b]0;x\x07" in result.stderr
    assert "\x1b" not in result.stderr


# Event files and folders


def write_events(folder, losses, tag="loss", **options):
    from torch.utils.tensorboard import SummaryWriter

    before = set(folder.glob("*"))
    with SummaryWriter(folder) as writer:
        writer.add_text("args", "{}")
        for step, loss in losses.items():
            writer.add_scalar(tag, loss, step, **options)
            writer.add_scalar(f"{tag} vs samples", loss, 64 * step, **options)
    (file,) = set(folder.glob("*")) - before
    return file


@pytest.mark.parametrize("new_style", [False, True], ids=["simple values", "tensors"])
def test_an_event_file_gives_each_scalar_by_step_and_keeps_nan(tmp_path, new_style):
    losses = history(range(50)) | {50: NAN}
    file = write_events(tmp_path, losses, "lm loss", new_style=new_style)
    for path in (file, tmp_path):
        (series,) = read_log(path, LogOptions())
        assert_holds(series, losses)
        assert series.last_step == 50


@pytest.mark.slow
def test_a_long_event_file_is_not_sampled(tmp_path):
    losses = history(range(10_050))  # TensorBoard's `EventAccumulator` keeps 10,000.
    assert_holds(series_of(write_events(tmp_path, losses)), losses)


def test_a_cut_event_file_is_read_and_a_damaged_one_is_refused(tmp_path):
    file = write_events(tmp_path, history(range(50)))
    data = file.read_bytes()
    for cut in (1, 20, 45):
        file.write_bytes(data[:-cut])
        assert_holds(series_of(file), history(range(50)))
    for place in range(2000, 2100, 7):
        file.write_bytes(data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :])
        with pytest.raises(TableError, match="is damaged from byte"):
            series_of(file)


@pytest.mark.parametrize("folders", [("a", "a"), ("20260102-0304", "20260102-0405")])
def test_the_event_files_of_a_resumed_run_are_joined(tmp_path, folders):
    first, second = history(range(1, 80)), history(range(50, 99), 1)
    write_events(tmp_path / folders[0], first)
    write_events(tmp_path / folders[1], second)
    assert_holds(series_of(tmp_path), first | second)


@pytest.mark.parametrize(
    ("folders", "steps"),
    [
        (("rank_0", "rank_1"), range(1, 50)),
        (("base", "branch"), range(30, 50)),
        (("20260102-0304", "20260102-0405"), range(1, 50)),
        (("20260102-0304", "20260102-0405"), range(10, 50, 10)),
    ],
)
def test_a_folder_of_several_runs_is_refused_with_their_names(tmp_path, folders, steps):
    write_events(tmp_path / folders[0], history(range(1, 50)))
    write_events(tmp_path / folders[1], history(steps, 1))
    with pytest.raises(TableError, match=f"holds 2 runs or ranks: {', '.join(folders)};"):
        series_of(tmp_path)


def test_a_missing_tensorboard_is_named_with_its_extra(tmp_path, monkeypatch):
    write_events(tmp_path, history(range(9)))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = run("detect", tmp_path)
    assert (result.exit_code, "[tensorboard]" in result.stderr) == (2, True)


def write_state(folder, last_step):
    records = [{"step": step, "loss": loss} for step, loss in history(range(last_step + 1)).items()]
    state = {"best_global_step": 999, "global_step": last_step, "log_history": records}
    return saved(folder, json.dumps(state, indent=2), "trainer_state.json")


@pytest.mark.parametrize(("own_step", "newest"), [(None, 100), (95, 100), (104, 104)])
def test_the_newest_state_in_a_trainer_folder_is_read(tmp_path, own_step, newest):
    write_state(tmp_path / "checkpoint-90", 90)
    write_state(tmp_path / "checkpoint-100", 100)
    (tmp_path / "checkpoint-110").mkdir()
    if own_step:
        write_state(tmp_path, own_step)
    assert series_of(tmp_path).last_step == newest


@pytest.mark.parametrize("last_step", [100, 130])
def test_a_trainers_events_are_read_if_they_go_past_its_state(tmp_path, last_step):
    state = write_state(tmp_path / "checkpoint-100", 100)
    losses = history(range(last_step + 1)) | dict.fromkeys(range(120, last_step + 1), NAN)
    write_events(tmp_path / "runs" / "Jan02_03-04-05_host", losses, "train/loss")
    assert (find_log(tmp_path).files == [state]) == (last_step == 100)
    assert_holds(series_of(tmp_path), losses)


def test_only_an_unfinished_trainer_run_needs_tensorboard(tmp_path, monkeypatch):
    state = write_state(tmp_path / "checkpoint-100", 100)
    saved(tmp_path / "runs" / "Jan02_03-04-05_host", "", "events.out.tfevents.1")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = run("detect", tmp_path)
    assert (result.exit_code, "[tensorboard]" in result.stderr) == (2, True)
    assert str(state) in result.stderr
    state.write_text(json.dumps(json.loads(state.read_text()) | {"max_steps": 100}))
    assert find_log(tmp_path).files == [state]


def test_clean_folders_give_one_log_for_each_run(tmp_path):
    for name in "abc":
        write_state(tmp_path / name / "checkpoint-5", 5)
        write_state(tmp_path / name / "checkpoint-10", 10)
        saved(tmp_path / name, "{}", "config.json")
        saved(tmp_path / name, trainer(1, 2.0), f"slurm-{name}.out")
    write_events(tmp_path / "d" / "runs" / "Jan02_03-04-05_host", history(range(9)), "train/loss")

    def found(watched):
        logs = find_clean_logs([tmp_path], find_log(watched))
        return [str(log.files[0].parent.relative_to(tmp_path)) for log in logs]

    others = ["b/checkpoint-10", "c/checkpoint-10", "d/runs/Jan02_03-04-05_host"]
    assert found(tmp_path / "a") == found(tmp_path / "a/checkpoint-5/trainer_state.json") == others
    assert found(tmp_path / "a" / "slurm-a.out") == ["b", "c"]
    assert series_of(tmp_path / "d", "loss").name == "train/loss"
    assert series_of(tmp_path / "a", "train/loss").name == "loss"


@pytest.mark.slow
def test_the_output_events_and_folder_of_a_real_resumed_trainer_agree_with_its_history(tmp_path):
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}

    class Crash(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 31:
                raise InterruptedError

    torch.manual_seed(0)
    data = [{"x": torch.randn(4), "labels": torch.randn(())} for _ in range(80)]
    arguments = TrainingArguments(
        tmp_path / "out",
        max_steps=50,
        logging_steps=2,
        save_steps=20,
        eval_strategy="steps",
        eval_steps=15,
        report_to="tensorboard",
        use_cpu=True,
        disable_tqdm=False,
    )

    def start(*callbacks):
        datasets = {"train_dataset": data, "eval_dataset": data}
        return Trainer(Model(4, 1), arguments, callbacks=list(callbacks), **datasets)

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        with pytest.raises(InterruptedError):
            start(Crash()).train()
        resumed = start()
        resumed.train(resume_from_checkpoint=True)
    losses = {row["step"]: row["loss"] for row in resumed.state.log_history if "loss" in row}
    assert_holds(series_of(tmp_path / "out", "loss"), losses)
    assert_holds(series_of(tmp_path / "out" / "runs", "loss"), losses)
    printed = {step: float(f"{loss:.4g}") for step, loss in losses.items()}
    assert_holds(series_of(saved(tmp_path, output.getvalue())), printed)
