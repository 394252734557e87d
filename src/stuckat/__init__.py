"""Follow a stuck-at fault from the gate to the loss curve.

`open_db` opens a database of signatures, each of which records the errors that one fault causes.
`inject` puts a fault into a PyTorch model, and `detect.watch` checks a running model for faults.
`emulate` runs a model in a narrower number format. `record` saves a model's matmul operands, for
use as the inputs of a fault simulation.

The names in `__all__` and in `detect.__all__` are the whole public interface. Everything else is
internal.
"""

from typing import TYPE_CHECKING

from stuckat.core.lazy import import_public_name

if TYPE_CHECKING:
    from stuckat import detect
    from stuckat.core.chip import Chip
    from stuckat.core.errors import StuckatError
    from stuckat.injector.baselines import BitFlip, GradientBias
    from stuckat.injector.emulation.handler import emulate
    from stuckat.injector.entry import inject
    from stuckat.injector.injection import Injection
    from stuckat.injector.integrations.huggingface import InjectionCallback
    from stuckat.injector.integrations.lightning import LightningInjectionCallback
    from stuckat.injector.recording.recorder import record
    from stuckat.injector.site import FaultSite
    from stuckat.signatures_db.database import Database, open_db
    from stuckat.signatures_db.signature import Signature
    from stuckat.study.training.training_run import TrainingRun

__all__ = [
    "BitFlip",
    "Chip",
    "Database",
    "FaultSite",
    "GradientBias",
    "Injection",
    "InjectionCallback",
    "LightningInjectionCallback",
    "Signature",
    "StuckatError",
    "TrainingRun",
    "detect",
    "emulate",
    "inject",
    "open_db",
    "record",
]

# The module that defines each name. It is imported when the name is first used, so that the command
# line starts without torch or pyarrow.
_MODULE_OF = {
    "BitFlip": "injector.baselines",
    "Chip": "core.chip",
    "Database": "signatures_db.database",
    "FaultSite": "injector.site",
    "GradientBias": "injector.baselines",
    "Injection": "injector.injection",
    "InjectionCallback": "injector.integrations.huggingface",
    "LightningInjectionCallback": "injector.integrations.lightning",
    "Signature": "signatures_db.signature",
    "StuckatError": "core.errors",
    "TrainingRun": "study.training.training_run",
    "detect": "detect",
    "emulate": "injector.emulation.handler",
    "inject": "injector.entry",
    "open_db": "signatures_db.database",
    "record": "injector.recording.recorder",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.

    def __getattr__(name: str) -> object:
        return import_public_name(__name__, _MODULE_OF, name)
