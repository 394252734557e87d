"""Writing a report as one HTML file that needs no other file and no network.

A command describes its report with a `Report`, computes the contents, and calls `write_page`.
Styles, pictures and any script go into the file itself. Each template also sets a content security
policy that lets the page load nothing, and run no script but the one in the file.
"""

import base64
import hashlib
import importlib.resources
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from stuckat.core.files.outputs import FileKind, OutputFile, read_head
from stuckat.core.reports.spelling import percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OPENING = '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
# Version 0.1.0 wrote no generator tag, so its reports are recognised by their style sheet.
_UNTAGGED_STYLE = "<style>\nbody { font: 15px/1.5 system-ui, sans-serif; color: #1d2329;"


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """A kind of report. Each page names its command in a generator tag, by which we recognise it.

    Attributes:
        package: The package that holds the template, `report.html.jinja`.
        command: The command that writes the page.
        landmark: Text by which to recognise a page from stuckat 0.1.0, which had no generator tag.
            It is None if that version had no such report.
        script: A JavaScript file beside the template, if the page has one.
    """

    package: str
    command: str
    landmark: str | None = None
    script: str | None = None

    @property
    def tag(self) -> str:
        return f'<meta name="generator" content="{self.command}">\n'

    def _recognises(self, path: Path) -> bool:
        start = read_head(path)
        if start.startswith((_OPENING + self.tag).encode()):
            return True
        if self.landmark is None:
            return False
        untagged = start.startswith(f'{_OPENING}<meta name="viewport"'.encode())
        return untagged and all(text.encode() in start for text in (_UNTAGGED_STYLE, self.landmark))

    def output(self, path: Path, *, named_by_user: bool = False) -> OutputFile:
        """Give the `OutputFile` for a page. It replaces only an earlier report of this kind.

        Args:
            path: The file to write.
            named_by_user: Whether the user typed the path, in which case a symbolic link is
                followed.
        """
        kind = FileKind(f"a report from `{self.command}`", self._recognises)
        return OutputFile(path, kind, named_by_user)


def embedded(figure: "Figure") -> str:
    """Encode a figure as SVG in base 64, for an `<img>` tag. Equal figures give equal text."""
    import matplotlib  # only reports with plots need it, and it is an optional dependency

    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "stuckat"}):
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return base64.b64encode(stream.getvalue()).decode()


def _packaged_text(package: str, name: str) -> str:
    return importlib.resources.files(package).joinpath(name).read_text(encoding="utf-8")


def write_page(
    output: OutputFile,
    report: Report,
    filters: Mapping[str, Callable[..., str]],
    contents: Mapping[str, Any],
) -> None:
    """Fill a report's template, escaping every value, and write the page atomically.

    Args:
        output: The file to write.
        report: The kind of report, which names the template.
        filters: Jinja filters for the template, besides `percent` and `count`.
        contents: The template's variables, besides `style`, `script` and `script_hash`.
    """
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "count": "{:,}".format, **filters}
    template = environment.from_string(_packaged_text(report.package, "report.html.jinja"))
    script = _packaged_text(report.package, report.script) if report.script else ""
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = template.render(
        contents,
        style=_packaged_text("stuckat.core.reports", "page.css"),
        script=script,
        script_hash=f"sha256-{script_hash}",
    )
    assert page.startswith(_OPENING)
    with output.draft() as draft:
        tagged = _OPENING + report.tag + page.removeprefix(_OPENING)
        draft.write_text(tagged, encoding="utf-8", errors="replace")
