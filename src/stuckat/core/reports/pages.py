"""Reports as one HTML file, with no script, that needs nothing beside it."""

import base64
import importlib.resources
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from stuckat.core.files.outputs import Kind, Output, head
from stuckat.core.reports.spelling import percent

_OPENING = '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
_FIRST_STYLE = "<style>\nbody { font: 15px/1.5 system-ui, sans-serif; color: #1d2329;"


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """A kind of report. Each page names its command in a generator tag, and is known by that."""

    package: str  # which holds `report.html.jinja`
    command: str
    landmark: str  # text by which to know a page from the first release, which wrote no tag

    @property
    def tag(self) -> str:
        return f'<meta name="generator" content="{self.command}">\n'

    def _recognises(self, path: Path) -> bool:
        start = head(path)
        if start.startswith((_OPENING + self.tag).encode()):
            return True
        untagged = start.startswith(f'{_OPENING}<meta name="viewport"'.encode())
        return untagged and all(text.encode() in start for text in (_FIRST_STYLE, self.landmark))

    def output(self, path: Path, *, named_by_user: bool = False) -> Output:
        kind = Kind(f"a report from `{self.command}`", self._recognises)
        return Output(path, kind, named_by_user)


def embedded(figure: Figure) -> str:
    """Give a picture as SVG in base 64, the same each time."""
    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "stuckat"}):
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return base64.b64encode(stream.getvalue()).decode()


def _text(package: str, name: str) -> str:
    return importlib.resources.files(package).joinpath(name).read_text(encoding="utf-8")


def write_page(
    output: Output,
    report: Report,
    filters: Mapping[str, Callable[..., str]],
    contents: Mapping[str, Any],
) -> None:
    """Fill a report's template. Every value is escaped."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "count": "{:,}".format, **filters}
    template = environment.from_string(_text(report.package, "report.html.jinja"))
    page = template.render(contents, style=_text("stuckat.core.reports", "page.css"))
    assert page.startswith(_OPENING)
    with output.draft() as draft:
        tagged = _OPENING + report.tag + page.removeprefix(_OPENING)
        draft.write_text(tagged, encoding="utf-8", errors="replace")
