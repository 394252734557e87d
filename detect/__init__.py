"""Noticing and locating corruption: statistics, checks on the arithmetic, and screening.

The names in `__all__` are public; the modules are internal.
"""

from typing import TYPE_CHECKING

from stuckat.core.lazy import imported

if TYPE_CHECKING:
    from stuckat.detect.integrations.huggingface import WatchCallback
    from stuckat.detect.integrations.lightning import LightningWatchCallback
    from stuckat.detect.monitor import Alarm, Monitor, watch
    from stuckat.detect.statistics.calibration import calibrate
    from stuckat.detect.statistics.detector import Detector

__all__ = [
    "Alarm",
    "Detector",
    "LightningWatchCallback",
    "Monitor",
    "WatchCallback",
    "calibrate",
    "watch",
]

_HOMES = {
    "Alarm": "monitor",
    "Detector": "statistics.detector",
    "LightningWatchCallback": "integrations.lightning",
    "Monitor": "monitor",
    "WatchCallback": "integrations.huggingface",
    "calibrate": "statistics.calibration",
    "watch": "monitor",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        return imported(__name__, _HOMES, name)
