"""The settings that `runner.py` hands to a bench inside a simulator.

Every simulator imports this module as it starts, so it imports nothing else of stuckat.
"""

import json
import os
from typing import Any

SETTINGS_VARIABLE = "STUCKAT_BENCH"


def bench_settings() -> Any:
    """Return the settings that the running bench was started with. Call this only in a bench."""
    return json.loads(os.environ[SETTINGS_VARIABLE])
