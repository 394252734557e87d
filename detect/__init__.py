"""Notice silent data corruption, in a running model, in a training log, or on a device.

There are two kinds of detector. A *check* verifies a matmul's arithmetic or the weights. A
*statistic* gets one number in each step, such as the loss, and alarms when its behaviour changes.
`watch` attaches both kinds to a model. The names in `__all__` are public; the modules are not:

- `checks/`: checks on matmuls, with tolerances that rounding cannot exceed.
- `statistics/`: `Detector`, its statistics, and `calibrate`.
- `watching.py`, `monitor.py` and `alarm.py`: `watch`, whose `Monitor` runs checks and statistics on
  a model and raises `Alarm`s.
- `evidence/`: the file in which an alarm saves what the device computed.
- `integrations/`: callbacks that call `watch` from a training library.
- `logs/`: `stuckat detect`, which runs the statistics on an existing training log.
- `screening/`: `stuckat screen`, which tests a device with chosen operands, or replays evidence.
"""

from typing import TYPE_CHECKING

from stuckat.core.lazy import import_public_name

if TYPE_CHECKING:
    from stuckat.detect.alarm import Alarm
    from stuckat.detect.integrations.huggingface import WatchCallback
    from stuckat.detect.integrations.lightning import LightningWatchCallback
    from stuckat.detect.monitor import Monitor
    from stuckat.detect.statistics.calibration import calibrate
    from stuckat.detect.statistics.detector import Detector
    from stuckat.detect.watching import watch

__all__ = [
    "Alarm",
    "Detector",
    "LightningWatchCallback",
    "Monitor",
    "WatchCallback",
    "calibrate",
    "watch",
]

# The module that defines each public name. It is imported on first use, so that importing this
# package loads neither torch nor a training library.
_MODULE_OF = {
    "Alarm": "alarm",
    "Detector": "statistics.detector",
    "LightningWatchCallback": "integrations.lightning",
    "Monitor": "monitor",
    "WatchCallback": "integrations.huggingface",
    "calibrate": "statistics.calibration",
    "watch": "watching",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> object:
        return import_public_name(__name__, _MODULE_OF, name)
