"""The `stuckat` command line, built with click.

A command reads its options, calls the package that does the work, and prints the result. It imports
that package only when it runs, so that `--help` is quick.

`main.py` gathers the commands and turns errors into exit statuses, and `startup.py` tunes the
interpreter for them. The commands are in these modules, listed in the order in which data flows
through the project:

- `rtl.py`: `stuckat units` and `stuckat verify`, for the built-in hardware units.
- `simulate.py`, `extract.py`: run a design, and record each fault's errors as a signature.
- `atpg.py`: generate test vectors for a design.
- `db.py`, `db_export.py`, `db_report.py`, `db_safety.py`: look into a signature database.
- `train.py`, `study.py`: train a model with one fault, or with many.
- `detect.py`, `screen.py`: look for a fault in a training log, or in a device.
- `dse.py`, `dse_research.py`: explore GPU designs, and compare the methods of search.

Options that several commands share are in `options.py`, `designs.py`, `db_selection.py` and
`dse_options.py`. Results become text in `output.py` (tables and JSON), `report.py` (a design's
coverage), `show.py` (one signature) and `screen_output.py` (a screening's verdict).
"""
