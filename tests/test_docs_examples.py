"""The manual's examples run, and print what the pages show.

A page's blocks run from top to bottom in one empty folder:

- A block after `<!-- file NAME -->` is saved under that name.
- In a `console` block, each line after `$ ` is a shell command, and the lines below it must be
  among those that it prints. `...` stands for lines that are left out.
- The `python` blocks share their variables. A `text` block right after one is all that it prints.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, quick_only_for

BLOCK = re.compile(
    r"^(?:<!-- file (?P<file>\S+) -->\n)?```(?P<language>\S*)\n(?P<text>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def examples_in(page):
    blocks = BLOCK.finditer(page.read_text())
    return [
        block for block in blocks if block["file"] or block["language"] in ("python", "console")
    ]


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if examples_in(page)
]


def run_commands(text):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command, shown in COMMAND.findall(text):
        printed = subprocess.check_output(
            command, shell=True, text=True, env=os.environ | {"PATH": path}
        )
        missing = [line for line in shown.splitlines() if line != "..." and line not in printed]
        assert missing == [], f"{command} printed:\n{printed}"


@pytest.mark.parametrize(
    "page",
    quick_only_for(PAGES, lambda page: page.name == "README.md" or page.parent.name == "tutorials"),
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_pages_examples_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for block in examples_in(page):
        if block["file"]:
            Path(block["file"]).write_text(block["text"])
        elif block["language"] == "console":
            run_commands(block["text"])
        else:
            exec(block["text"], variables)
            printed = capsys.readouterr().out
            if block["output"] is not None:
                assert printed == block["output"]


def test_every_tutorial_shows_output_that_is_checked():
    tutorials = sorted(ROOT.glob("docs/tutorials/*.md"))
    assert len(tutorials) == 3
    for page in tutorials:
        blocks = examples_in(page)
        checked = [block for block in blocks if block["output"] or block["language"] == "console"]
        assert len(checked) >= 4, page
