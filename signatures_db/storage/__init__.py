"""How a database is stored on disk.

- `schema`: the Arrow schemas and the file names.
- `record`: `UnitRecord`, which holds one revision of one unit in memory.
- `encoding`: netlists and stimuli as Arrow tables, and back.
- `folder`: reading a database's folder with its checksums, and replacing it atomically.
- `merging`: adding newly extracted units to an existing database.
"""
