"""`Alarm`, which is what a detector reports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Alarm:
    """A report that one detector's score was above its threshold in one step.

    `watch` passes each alarm to `on_alarm`, and `Monitor.alarms` lists them. `str(alarm)` is one
    line for a log.

    Attributes:
        step: The number of the step.
        rank: The process that raised the alarm, or 0 outside distributed training. A check on the
            arithmetic alarms only on the faulty rank. The check of the weights and the statistics
            alarm on every rank that shares the gradients, and so does `"rerun"`.
        detector: The name of the check or statistic, such as `"checksum"` or `"cusum"`.
        layer: For `"checksum"` and `"recompute"`, the layer whose matmul was being checked. A stuck
            gate errs in every layer, so this only says where it was seen. For `"checkpointing"`,
            the last layer of the block whose two passes differed. For `"rerun"`, the last layer
            whose gradient differed, or None if the loss did. For `"weights"`, the first layer that
            holds a NaN or an infinity. For `"probe"` and the statistics, None.
        score: For a check on the arithmetic, the largest error divided by its tolerance. For
            `"weights"`, and where no difference is tolerated, infinity. For a statistic, its
            `Detector.score`.
        threshold: The value that `score` exceeded. It is 1 for every check.
        evidence: The path of the file that holds the operands and the wrong values, for
            `stuckat screen`. It is None if no file was written; see `watch`'s option `evidence`.
    """

    step: int
    rank: int
    detector: str
    layer: str | None
    score: float
    threshold: float
    evidence: str | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f", layer {self.layer!r}"
        evidence = "" if self.evidence is None else f"; the evidence is in {self.evidence}"
        return (
            f"{self.detector} at step {self.step}, rank {self.rank}{layer}: "
            f"{self.score:.3g} against a limit of {self.threshold:.3g}{evidence}"
        )
