"""The signature database, which records what each gate-level fault does to a unit's results.

`extractor` writes a database; the injector, screening, studies and the design explorer read it.
A database is a folder of Arrow files, and docs/reference/database.md describes every column.

In the order in which data flows:

- `storage/`: the stored format, and reading and writing a database's folder.
- `bundled/`: the database that ships with the package.
- `database`: `open_db` and `Database`, which look signatures up and draw them at random.
- `signature`: `Signature`, one row of the database, and the classes of severity.
- `shape`: which rows and columns of a unit's results a fault corrupts.
- `masks`: the bit flips that a fault causes, which replay applies to tensors.
- `analysis/`: filters, summaries and estimates over many signatures.
- `export/`: tables for other programs, and a database that is safe to share.
- `report/`: the HTML page of `stuckat db report`.
"""
