"""The workload: one GPT-style transformer layer in FP16, as a list of operators.

The layer is split over several devices by tensor parallelism, and the operators are those that one
device runs. `layer.Model` times them.
"""

from dataclasses import dataclass, fields

from stuckat.core.errors import OptionError

_MAX_DIMENSION = 1 << 24


@dataclass(frozen=True, slots=True, kw_only=True)
class Matmul:
    """`batch` independent products of an (m, k) matrix and a (k, n) matrix."""

    m: int
    n: int
    k: int
    batch: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Rows:
    """An operator that the vector units apply to each row of a (rows, length) matrix."""

    kind: str  # "softmax", "layernorm" or "gelu".
    rows: int
    length: int


@dataclass(frozen=True, slots=True, kw_only=True)
class AllReduce:
    """The sum, over `devices` devices, of a tensor with `elements` numbers on each."""

    elements: int
    devices: int


Operator = Matmul | Rows | AllReduce


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """The dimensions of a layer and of its input. The defaults are those of GPT-3 175B.

    Attributes:
        width: The hidden size.
        heads: The number of attention heads. It must divide `width`.
        ffn: The inner size of the MLP.
        batch: The number of sequences.
        prompt: The tokens in each prompt.
        token: Decoding is timed after this many output tokens.
        tp: The devices that share the layer. It must divide `heads` and `ffn`.
    """

    width: int = 12288
    heads: int = 96
    ffn: int = 49152
    batch: int = 8
    prompt: int = 2048
    token: int = 1024
    tp: int = 8

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not 1 <= value <= _MAX_DIMENSION:
                raise OptionError(f"{field.name} must be from 1 to {_MAX_DIMENSION:,}, not {value}")
        for whole, divisor in (("width", "heads"), ("heads", "tp"), ("ffn", "tp")):
            if getattr(self, whole) % getattr(self, divisor):
                raise OptionError(
                    f"{whole} ({getattr(self, whole)}) must be a multiple of {divisor} "
                    f"({getattr(self, divisor)})"
                )

    def operators(self, phase: str) -> list[tuple[str, Operator, int]]:
        """List one device's operators in the phase "prefill" or "decode".

        Returns:
            Each operator's name, its dimensions, and how many times the layer runs it.
        """
        # In each sequence, `queries` new tokens attend to `keys` tokens.
        if phase == "prefill":
            queries, keys = self.prompt, self.prompt
        else:
            queries, keys = 1, self.prompt + self.token + 1
        tokens, width, head_size = self.batch * queries, self.width, self.width // self.heads
        # This device holds one `tp`-th of the heads and of the MLP.
        heads = self.batch * self.heads // self.tp
        local_width, local_ffn = self.width // self.tp, self.ffn // self.tp
        all_reduces = 2 if self.tp > 1 else 0
        return [
            ("qkv", Matmul(m=tokens, n=local_width, k=width), 3),
            ("scores", Matmul(batch=heads, m=queries, n=keys, k=head_size), 1),
            ("softmax", Rows(kind="softmax", rows=heads * queries, length=keys), 1),
            ("context", Matmul(batch=heads, m=queries, n=head_size, k=keys), 1),
            ("output", Matmul(m=tokens, n=width, k=local_width), 1),
            ("up", Matmul(m=tokens, n=local_ffn, k=width), 1),
            ("gelu", Rows(kind="gelu", rows=1, length=tokens * local_ffn), 1),
            ("down", Matmul(m=tokens, n=width, k=local_ffn), 1),
            ("layernorm", Rows(kind="layernorm", rows=tokens, length=width), 2),
            ("allreduce", AllReduce(elements=tokens * width, devices=self.tp), all_reduces),
        ]


WORKLOADS = {
    "gpt3-175b": Workload(),
    "gpt3-13b": Workload(width=5120, heads=40, ffn=20480, batch=32, prompt=512, token=256, tp=2),
    "gpt3-6.7b": Workload(width=4096, heads=32, ffn=16384, batch=4, prompt=2048, token=128, tp=1),
}
