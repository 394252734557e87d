"""Lets `python -m stuckat` run the command line, as the `stuckat` program does."""

from stuckat.cli.main import main

main(prog_name="stuckat")
