"""A study's folder on disk, which lets a study be stopped, resumed and reported at any time.

- `destination` checks, before a study starts, that it will replace none of the user's files.
- `folder` names every path in the folder, reads and writes `study.json`, and locks the folder.
- `store` finds the runs that are still to do, and adds each new result.
"""
