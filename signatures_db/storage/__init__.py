"""How a database is stored on disk.

- `schema.py`: the Arrow schemas.
- `layout.py`: which files belong to which unit and fault model.
- `record.py`: `UnitRecord`, which holds one fault model's data on one netlist in memory.
- `encoding.py`: converting netlists and input vectors to Arrow tables, and back.
- `folder.py`: reading a database's folder with its checksums.
- `writing.py`: replacing that folder atomically.
- `merging.py`: adding newly extracted units to an existing database.
"""
