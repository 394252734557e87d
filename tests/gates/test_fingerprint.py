"""The hash that names a kernel in the cache must change whenever the kernel's code could."""

import os
import subprocess
import sys

import pytest

from stuckat.extractor.distil import reduction, subsample
from stuckat.gates.jit import language
from stuckat.gates.jit.fingerprint import fingerprint

MODULE = """
import contextlib, dataclasses, functools, operator
LIMIT, TABLE = 11, {"key": (12, [13]), "set": {"left", "right"}}
def helper(x, y=14, *, z=15):
    return operator.add(x, 16) if x else helper(x)
@contextlib.contextmanager
def decorated():
    yield 17
def enclosing(value):
    return lambda: value
closed, bound = enclosing(18), functools.partial(helper, y=19)
class Base:
    SIZE = 20
    def __call__(self): return 21
@dataclasses.dataclass(frozen=True, slots=True)
class Writer(Base):
    field: int = 22
    @property
    def width(self): return 23
    @staticmethod
    def static(): return 24
    @classmethod
    def make(cls): return 25
def body():
    def nested():
        return LIMIT - 26
    return nested, TABLE, decorated, closed, bound, Writer().width
"""


def fingerprint_of(source):
    scope = {"__name__": __name__}
    exec(source, scope)
    return fingerprint(scope["body"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in range(11, 27)),
        ("= 11", "= 11.0"),
        ('"left"', '"other"'),
        ("operator.add", "operator.sub"),
        ("LIMIT - ", "LIMIT + "),
        ("Writer().width", "Writer().field"),
        ("(12, [13])", "(12, 13, [])"),
    ],
)
def test_a_change_in_anything_that_a_body_can_reach_changes_its_fingerprint(old, new):
    before, after = fingerprint_of(MODULE), fingerprint_of(MODULE.replace(old, new))
    assert None not in (before, after)
    assert before != after


def test_comments_and_unused_code_leave_a_fingerprint_as_it_is():
    assert fingerprint_of(f"# A comment.\nimport os\n{MODULE}") == fingerprint_of(MODULE)


@pytest.mark.parametrize(
    "source",
    [
        "import os\ndef body(): return os.environ['SIZE']",
        "from time import time\ndef body(): return time()",
        "def body():\n    from settings import SIZE\n    return SIZE",
        "def body(): return open('size').read()",
        "class Settings: pass\nSETTINGS = Settings()\ndef body(): return SETTINGS.size",
        "size_of = {'bf16': 16}.get\ndef body(): return size_of('bf16')",
        "LOOP = []\nLOOP.append(LOOP)\ndef body(): return LOOP",
    ],
)
def test_a_body_that_depends_on_unknown_state_has_no_fingerprint(source):
    assert fingerprint_of(source) is None


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(subsample, "SUBSAMPLE", 64), (language.Value, "total", language.Value.any)],
)
def test_patching_another_module_changes_a_real_kernels_fingerprint(
    monkeypatch, owner, name, value
):
    before = fingerprint(reduction.reduce_block._body)
    monkeypatch.setattr(owner, name, value)
    assert fingerprint(reduction.reduce_block._body) not in (before, None)


def test_a_fingerprint_is_the_same_in_another_process():
    code = (
        "from stuckat.extractor.distil.reduction import Layout, reduce_block\n"
        "from stuckat.gates.jit.fingerprint import fingerprint\n"
        "print(fingerprint(reduce_block._body, Layout))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == fingerprint(reduction.reduce_block._body, reduction.Layout)
