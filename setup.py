"""Stops a build whose package links were checked out as plain files, which would ship no code."""

from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).parent

for marker in sorted(ROOT.glob("*/__init__.py")):
    link = ROOT / "src" / "stuckat" / marker.parent.name
    if not link.is_symlink():
        raise SystemExit(
            f"src/stuckat/{link.name} must be a symbolic link to ../../{link.name}; "
            "clone again with `git clone -c core.symlinks=true`"
        )

setup()
