"""`stuckat screen EVIDENCE`: the verdict, the replay and the ranking of stages.

The wrong values come from `inject` in exact mode, which simulates the faulty gates with other code
than the ranking does.
"""

import dataclasses
from contextlib import nullcontext

import pyarrow.compute as pc
import pytest
import torch

import stuckat
from evidence_rigs import CPU, Multiplier, on_faulty_chip, product_of, saved, screen
from stuckat.core.dtypes import DTYPES
from stuckat.detect.checks import schedule
from stuckat.detect.checks.attention_window import GRADIENTS, AttentionWindow
from stuckat.detect.checks.products import Product
from stuckat.detect.checks.tolerance import attention_rounding, rounding_of
from stuckat.detect.evidence import stages
from stuckat.detect.evidence.files import EvidenceError, read_evidence, write_evidence
from stuckat.detect.evidence.judging import part_of
from stuckat.detect.evidence.operands import formats_of, fp8_scales
from stuckat.signatures_db.database import current_units
from support import run

FAULT = "fma_bf16.9ee4f1.n258.sa1"
BF16 = torch.bfloat16


def fault_in(unit, stage, index):
    faults = current_units(stuckat.open_db())[unit].faults
    return faults.filter(pc.field("stage") == stage)["id"][index].as_py()


def from_elsewhere(path, **fields):
    """Make a file look as if another machine had recorded it."""
    evidence = read_evidence(path)
    recording = dataclasses.replace(evidence.recording, **{"host": "elsewhere"} | fields)
    write_evidence(path, dataclasses.replace(evidence, recording=recording))
    return path


def faulty_product(seed=0, fault=FAULT, **options):
    product = product_of(BF16, (64, 32, 64), seed=seed)
    return on_faulty_chip(product, fault, **{"place": (0, 3, 5)} | options)


def test_healthy_evidence_is_not_wrong(tmp_path):
    for dtype in (torch.float64, torch.float32, BF16, torch.float16):
        saved(tmp_path, product_of(dtype, has_bias=True), product_of(dtype))
    code, (verdict,) = screen(tmp_path)
    assert (code, verdict["result"], verdict["replay"]) == (0, "not wrong", "right")
    assert (len(verdict["files"]), verdict["pattern"], verdict["ranking"]) == (4, None, None)


def test_evidence_that_cannot_be_judged_does_not_pass(tmp_path):
    product = product_of(torch.float32)
    saved(tmp_path, product._replace(a=product.a * torch.nan), product)
    code, (verdict,) = screen(tmp_path)
    assert (code, verdict["result"]) == (2, "not judged")


def test_evidence_in_subfolders_is_examined(tmp_path):
    product = product_of(torch.float64)
    saved(tmp_path, product)
    saved(tmp_path / "node1", product._replace(result=product.result + 1), rank=1)
    code, verdicts = screen(tmp_path)
    assert code == 1
    assert {(item["rank"], item["result"]) for item in verdicts} == {(0, "not wrong"), (1, "wrong")}


def train(folder, detectors, **options):
    """Train a small model with attention for a few steps under `watch`, and return the alarms."""
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0, batch_first=True).bfloat16()
    optimizer, alarms = torch.optim.SGD(model.parameters(), lr=0.01), []
    watching = {"evidence": folder, "on_alarm": alarms.append, "units": 1024}
    with (
        stuckat.inject(model, optimizer=optimizer, **options) if options else nullcontext(),
        stuckat.detect.watch(model, optimizer, detectors, **watching),
    ):
        for _ in range(6):
            model(torch.randn(2, 32, 32).bfloat16()).square().mean().backward()
            optimizer.step()
    return alarms


@pytest.mark.slow
def test_the_evidence_of_forced_false_alarms_is_not_wrong(tmp_path, monkeypatch):
    take, probe = schedule.Checks.take, schedule.probe
    monkeypatch.setattr(schedule, "probe", lambda *of: probe(*of)._replace(score=torch.tensor(2)))
    monkeypatch.setattr(
        schedule.Checks, "take", lambda self: [(found, 2.0) for found, _ in take(self)]
    )
    train(tmp_path, ["probe", "checksum", "recompute"])
    code, (verdict,) = screen(tmp_path)
    assert (code, verdict["result"], verdict["replay"]) == (0, "not wrong", "right")
    assert {file["check"] for file in verdict["files"]} == {"probe", "checksum", "recompute"}
    kinds = {window["kind"].split()[0] for file in verdict["files"] for window in file["windows"]}
    assert kinds == {"matmul", "attention"}


@pytest.mark.slow
def test_every_alarm_of_a_faulty_run_is_confirmed_and_together_they_name_the_fault(tmp_path):
    alarms = train(tmp_path, ["probe", "checksum", "recompute"], fault=FAULT, place=(0, 3, 5))
    code, (verdict,) = screen(tmp_path, "--unit", "fma_bf16")
    assert {file["path"] for file in verdict["files"]} == {alarm.evidence for alarm in alarms}
    assert len({file["check"] for file in verdict["files"]}) == 3
    assert all(file["wrong_outputs"] for file in verdict["files"])
    assert (code, verdict["ranking"]["signatures"][0]["id"]) == (1, FAULT)


def test_the_verdict_does_not_trust_the_stored_positions(tmp_path):
    path = saved(tmp_path, product_of(BF16))
    claims = [torch.tensor([[0, 1, 2]])]
    write_evidence(path, dataclasses.replace(read_evidence(path), positions=claims))
    assert screen(path)[0] == 0


def test_the_command_names_the_positions_the_stage_and_the_fault(tmp_path):
    path = from_elsewhere(saved(tmp_path, faulty_product()))
    result = run("screen", path, "--device", "cpu", "--unit", "fma_bf16")
    assert result.exit_code == 1
    assert (
        "wrong. In the replay cpu is right, which points at the recorded hardware" in result.stdout
    )
    assert "one element of each tile (rows 3 + 16n, columns 5 + 16n)" in result.stdout
    assert "Stage: clear." in result.stdout
    assert [FAULT, "multiply", "1"] in [line.split() for line in result.stdout.splitlines()]


def test_a_chip_with_the_same_fault_at_the_same_place_repeats_the_errors(tmp_path):
    options = {"chip": stuckat.Chip(3, 8, 8), "place": (2, 3, 5)}
    window = part_of(faulty_product(**options), slice(9, 60), slice(10, 64))
    path, chip = saved(tmp_path, window), ("--fault", FAULT, "--chip", "3x8x8")
    _, (same,) = screen(path, *chip, "--place", "2,3,5", "--unit", "fma_bf16")
    assert same["replay"] == "same errors"
    assert "such as their software" in same["conclusion"]
    _, (other,) = screen(path, *chip, "--place", "1,3,5", "--unit", "fma_bf16")
    assert other["replay"] == "other errors"


def test_a_wrong_replay_of_healthy_evidence_exits_1(tmp_path):
    code, (verdict,) = screen(saved(tmp_path, product_of(BF16)), "--fault", FAULT)
    assert (code, verdict["result"], verdict["replay"]) == (1, "not wrong", "other errors")


def test_each_device_gets_its_own_verdict_and_pools_its_files(tmp_path):
    for seed in (0, 1, 1):
        saved(tmp_path, faulty_product(seed), rank=1)
    saved(tmp_path, product_of(BF16), rank=0)
    code, (healthy, faulty) = screen(tmp_path, "--unit", "fma_bf16")
    assert (code, healthy["result"], faulty["result"], faulty["rank"]) == (
        1,
        "not wrong",
        "wrong",
        1,
    )
    counts = sorted(file["wrong_outputs"] for file in faulty["files"])
    ranking = faulty["ranking"]
    # The unit computed 16 outputs of each matmul, and the repeated file adds nothing.
    assert ranking["wrong_dot_products"] + ranking["right_dot_products"] == 32
    assert ranking["wrong_dot_products"] < sum(counts)


def test_values_that_no_gate_gives_match_no_fault(tmp_path):
    product = product_of(BF16, (64, 32, 64))
    product.result[3::16, 5::16] = torch.linspace(-900, 1300, 16).view(4, 4)
    code, (verdict,) = screen(saved(tmp_path, product), "--unit", "fma_bf16")
    assert (code, verdict["ranking"]["confidence"]) == (1, "no match")
    assert verdict["ranking"]["stages"] == []


def test_one_wrong_value_is_too_little_to_be_clear(tmp_path):
    product = product_of(BF16)
    product.result[3, 5] *= -1
    _, (verdict,) = screen(saved(tmp_path, product), "--unit", "fma_bf16")
    assert verdict["ranking"]["confidence"] == "unclear"
    assert verdict["files"][0]["windows"][0]["positions"] == [
        {
            "matrix": 0,
            "row": 3,
            "column": 5,
            "value": product.result[3, 5].item(),
            "expected": pytest.approx(-product.result[3, 5].item(), rel=0.01),
        }
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "dtype", "k"),
    [
        ("systolic_bf16.2c1f46.n2334.sa1", BF16, 100),
        ("tensor_h100_bf16.6a0328.n11974.sa1", torch.float32, 40),
    ],
)
def test_a_fault_outside_the_database_is_found_in_a_matmul_with_a_bias(fault, dtype, k, tmp_path):
    assert fault not in stuckat.open_db().signatures["id"].to_pylist()
    product = product_of(BF16, (96, k, 96), has_bias=True)
    a, b, bias = (tensor.to(dtype) for tensor in product[:3])
    product = product._replace(a=a, b=b, bias=bias, rounding=rounding_of(dtype, CPU))
    path = saved(tmp_path, on_faulty_chip(product, fault))
    _, (verdict,) = screen(path)
    ranking = verdict["ranking"]
    assert ("fma_fp32" in ranking["units"]) == (dtype == torch.float32)
    assert ranking["stages"][0]["stage"] == "align"
    assert fault in [suspect["id"] for suspect in ranking["signatures"]]
    assert ranking["stages"][0]["match"] > 0.9


@pytest.mark.slow
def test_a_stuck_operand_wire_shows_as_a_row_and_is_traced_to_the_array(tmp_path):
    fault = fault_in("systolic_bf16", "skew_a", index=10)
    units = "--unit", "fma_bf16", "--unit", "systolic_bf16"
    _, (verdict,) = screen(saved(tmp_path, faulty_product(fault=fault)), *units)
    assert verdict["pattern"]["summary"] == "one row of each tile (rows 3 + 16n)"
    assert verdict["ranking"]["signatures"][0]["id"].startswith("systolic_bf16")
    assert verdict["ranking"]["signatures"][0]["match"] == 1


def fp8_rows(fmt, count, seed):
    """Quantise random rows as FP8 training does, so that each row's peak is the largest number."""
    values = torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    scales = values.abs().amax(1, keepdim=True) / torch.finfo(DTYPES[fmt]).max
    return (values / scales).to(DTYPES[fmt]), scales


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
def test_fp8_scales_are_recovered_from_scaled_values(fmt):
    rows, scales = fp8_rows(fmt, 20, seed=0)
    torch.testing.assert_close(fp8_scales(rows.float() * scales, fmt), scales)
    rows[1:] = (rows[1:].float() / 4).to(rows.dtype)
    torch.testing.assert_close(fp8_scales(rows.float() * 0.37, fmt), torch.full((20, 1), 0.37))
    assert fp8_scales(product_of(BF16).a, fmt) is None


def test_a_window_has_its_own_format_and_the_narrowest_that_holds_its_values():
    for narrow, formats in ((BF16, {"bf16"}), (torch.float16, {"fp16"}), (torch.float32, set())):
        product = product_of(narrow)
        widened = product._replace(a=product.a.float(), b=product.b.float())
        assert formats_of(widened) == {"fp32"} | formats


@pytest.mark.slow
def test_a_scaled_fp8_matmul_is_replayed_in_fp8_and_traced_to_an_fp8_unit(tmp_path):
    (a, a_scales), (b, b_scales) = (fp8_rows("e4m3", 96, seed) for seed in (0, 1))
    scales, fault = (
        (a_scales[0, 0], b_scales[0, 0]),
        fault_in("tensor_h100_e4m3", "add", index=2000),
    )
    with stuckat.inject(multiplier := Multiplier(), fault, mode="exact"):
        result = multiplier(a, b.T, scales=scales)
    rounding = rounding_of(BF16, CPU)._replace(once=2.0**-21)
    a, b = a.float() * scales[0], b.T.float() * scales[1]
    path = saved(tmp_path, Product(a, b, None, result, rounding, (1, 96, 96)))
    _, (verdict,) = screen(path, "--fault", fault, "--unit", "tensor_h100_e4m3")
    assert verdict["replay"] == "same errors"
    assert formats_of(read_evidence(path).windows[0]) == {"fp32", "e4m3"}
    assert verdict["ranking"]["stages"][0]["stage"] == "add"
    assert verdict["ranking"]["stages"][0]["match"] > 0.9


def test_long_dot_products_leave_time_for_fewer_faults_or_are_not_ranked(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "_MOST_GATES", 500_000)
    _, (verdict,) = screen(saved(tmp_path, faulty_product()), "--unit", "fma_bf16")
    assert "time for only" in verdict["ranking"]["note"]
    product = product_of(BF16, (2, 9000, 2))
    product.result[0, 0] = 1e9
    code, (verdict,) = screen(saved(tmp_path, product))
    assert (code, verdict["ranking"]["confidence"]) == (1, "not ranked")


def attention_window(target):
    """Run torch's attention, and return the window of one of its results."""
    generator = torch.Generator().manual_seed(0)
    query, key, value, gradient = torch.randn(4, 1, 1, 24, 16, generator=generator)
    operands = [tensor.requires_grad_() for tensor in (query, key, value)]
    output = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)
    results = output, *torch.autograd.grad(output, operands, gradient)
    logits = (query @ key.mT / 4 + torch.full((24, 24), -torch.inf).triu(1))[0]
    saved_for_backward = output[0], gradient[0], logits.logsumexp(-1)
    return AttentionWindow(
        target,
        *(query[0], key[0, 0], value[0, 0], torch.zeros(()).expand(1, 24, 24), 0.25, 0),
        *((None,) * 3 if target == "output" else saved_for_backward),
        result=results[["output", *GRADIENTS].index(target)][0, 0].detach(),
        rounding=attention_rounding(torch.float32, CPU),
        origin=(1, 2, 100),
    )


@pytest.mark.parametrize("target", ["output", *GRADIENTS])
def test_attention_gets_a_verdict_but_no_stage(target, tmp_path):
    window = attention_window(target)
    assert screen(saved(tmp_path, window))[0] == 0
    window.result[5, 7] += 0.01
    # A right replay of the healthy matmul must not be taken for a replay of the wrong outputs.
    code, (verdict,) = screen(saved(tmp_path, window, product_of(BF16)))
    assert (code, verdict["replay"], verdict["ranking"]["stages"]) == (1, "skipped", [])
    (wrong,) = verdict["files"][0]["windows"][0]["positions"]
    assert (wrong["matrix"], wrong["row"], wrong["column"]) == (2, 105, 7)
    with pytest.raises(EvidenceError, match="do not fit together"):
        write_evidence(
            tmp_path / "bad.arrow",
            dataclasses.replace(
                read_evidence(saved(tmp_path, window)),
                windows=[window._replace(key=window.key[1:])],
            ),
        )


def test_a_files_text_cannot_act_on_the_terminal(tmp_path):
    text = "\x1b]0;title\x07\n{rank}"
    path = saved(tmp_path / text, product_of(BF16), layer=text, check=text)
    from_elsewhere(path, host=text, device=text, device_name=text)
    result = run("screen", path.parent, "--device", "cpu")
    assert result.exit_code == 0
    assert result.stdout.count(r"\x1b]0;title\x07\n{rank}") == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", 32], "leave out --size"),
        (["--unit", "cache"], "it stores values"),
        (["missing.arrow"], "does not exist"),
        (["empty"], "holds no evidence"),
        (["notes.txt"], "is not an alarm's evidence"),
    ],
)
def test_bad_input_exits_2(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    result = run("screen", saved(tmp_path, product_of(BF16)), *options)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.cuda
def test_a_healthy_gpu_is_right_when_it_records_and_when_it_replays(tmp_path):
    a, b = (tensor.cuda() for tensor in product_of(BF16)[:2])
    path = saved(tmp_path, Product(a, b, None, a @ b, rounding_of(BF16, a.device), (1, 40, 48)))
    assert read_evidence(path).recording.device_name == torch.cuda.get_device_name()
    assert run("screen", path, "--device", "cuda").exit_code == 0
