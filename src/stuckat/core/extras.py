"""Checking for the optional packages that only some commands need.

A command calls `require_extra` before it imports such a package. A user who lacks the package then
gets the `pip install` line that adds it, in place of an `ImportError`.
"""

import importlib.util
import json
import shlex
import urllib.parse

from stuckat.core.errors import ToolError


def install_command(extra: str, origin: str | None) -> str:
    """Give the pip command, in backquotes, that adds an extra to this installation.

    stuckat is on no package index, so the command names the source that it was installed from.

    Args:
        extra: The name of the extra, such as "study".
        origin: The text of `direct_url.json`, in which pip records that source, if there is one.
    """
    source = json.loads(origin or "{}")
    url = source.get("url")
    if not url:
        return f'`pip install ".[{extra}]"` in a clone of stuckat'
    if "dir_info" in source:
        folder = urllib.parse.unquote(urllib.parse.urlsplit(url).path)
        words = [f"{folder}[{extra}]"]
        if source["dir_info"].get("editable"):
            words.insert(0, "-e")
        return f"`pip install {shlex.join(words)}`"
    if vcs := source.get("vcs_info"):
        # Before version 23.3, pip rejects a file URL of a repository unless it names a host.
        url = f"{vcs['vcs']}+{url.replace('file:///', 'file://localhost/')}@{vcs['commit_id']}"
    return f"`pip install {shlex.quote(f'stuckat[{extra}] @ {url}')}`"


def require_extra(extra: str, *modules: str) -> None:
    """Raise `ToolError`, with the command that installs `extra`, if any of `modules` is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            from importlib.metadata import distributions  # Imported late, to keep `--help` quick.

            origins = (
                package.read_text("direct_url.json") for package in distributions(name="stuckat")
            )
            command = install_command(extra, next(filter(None, origins), None))
            raise ToolError(f"this needs the package {module}; run {command}")
