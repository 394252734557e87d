"""A study's folder on disk, which lets a study be stopped, resumed and reported at any time.

- `destination.py` checks, before a study starts, that it will replace none of the user's files.
- `folder.py` names every path in the folder, reads and writes `study.json`, and locks the folder.
- `store.py` finds the runs that are still to do, and adds each new result.
"""
