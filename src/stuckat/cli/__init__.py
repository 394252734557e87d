"""The `stuckat` command line, built with click.

A command reads its options, calls the stage that does the work, and prints the result. It imports
that stage only when it runs, so that `--help` is quick.

`main` gathers the commands and turns errors into exit statuses. The commands, in the order in which
data flows through the project, are in these modules:

- `rtl`: `stuckat units` and `stuckat verify`, for the built-in units.
- `simulate`, `extract`: run a design, and turn its faults into signatures.
- `db`: look into a signature database.
- `train`, `study`: train a model with one fault, or with many.
- `detect`, `screen`: look for a fault in a training log, or in a device.
- `dse`, `dse_research`: explore GPU designs, and compare the methods of search.

Options that several commands share are in `options`, `designs` and `dse_options`. Results become
text in `output` (tables and JSON), `report` (a design's coverage) and `show` (one signature).
"""
