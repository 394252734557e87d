"""How a database is stored on disk.

- `schema.py`: the Arrow schemas and the file names.
- `record.py`: `UnitRecord`, which holds the data on one netlist of one hardware unit in memory.
- `encoding.py`: converting netlists and input vectors to Arrow tables, and back.
- `folder.py`: reading a database's folder with its checksums, and replacing it atomically.
- `merging.py`: adding newly extracted units to an existing database.
"""
