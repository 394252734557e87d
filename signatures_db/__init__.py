"""The signature database, which records what each gate-level fault does to a unit's results.

A unit is a hardware design, such as `fma_bf16`, and a signature is the record of one of its faults.
`extractor/` writes a database; the injector, screening, studies and the design explorer read it. A
database is a folder of Arrow files, and docs/reference/database.md describes every column.

In the order in which data flows:

- `storage/`: the stored format, and reading and writing a database's folder.
- `bundled/`: the database that ships with the package.
- `database.py`: `open_db` and `Database`, which look signatures up and draw them at random.
- `suggestions.py`: the nearest signatures to an ID that has none.
- `signature.py`: `Signature`, one row of the database, and the classes of severity.
- `shape.py`: which rows and columns of a unit's results a fault corrupts.
- `masks.py`: the bit flips that a fault causes, which the injector's replay mode copies into
  tensors.
- `analysis/`: filters, summaries and estimates over many signatures.
- `export/`: tables for other programs, and a database that is safe to share.
- `report/`: the HTML page of `stuckat db report`.
"""
