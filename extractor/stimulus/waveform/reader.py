"""Read the samples of a waveform, with pywellen running in a process of its own.

On a damaged file, pywellen may print a warning to stdout and skip some changes, print a Rust panic
to stderr, or abort its process. In a process of its own, each of those becomes one error.
"""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from stuckat.core.errors import StuckatError
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import scratch_folder
from stuckat.core.workers.progress import progress
from stuckat.extractor.stimulus.waveform.interface import Interface
from stuckat.extractor.stimulus.waveform.pieces import WaveformError, damaged_error, pieces
from stuckat.extractor.stimulus.waveform.sampling import EnoughSamples, Sampler, Samples
from stuckat.extractor.stimulus.waveform.scopes import find_scopes

_PRINTED = "printed"  # the file in the scratch folder that takes what the library prints


@dataclass(frozen=True, slots=True, kw_only=True)
class Header:
    """What a waveform's declarations say.

    Attributes:
        scope: The path of the scope that is the design.
        recorded: The names of the ports that it has.
        tick: The length of the waveform's tick, as a number and a unit.
    """

    scope: str
    recorded: frozenset[str]
    tick: tuple[int, str]

    def spell_time(self, ticks: int) -> str:
        """Give a time as a waveform viewer would show it, such as `1,500 ps`."""
        return f"{ticks * self.tick[0]:,} {self.tick[1]}"


def _first_line(text: str) -> str:
    """Shorten what the library says, which may quote any amount of the file."""
    line = re.sub(r"^failed to load \w+:\s*(\[vcd\] )?", "", text).strip().partition("\n")[0]
    return ascii(line.removesuffix(" Skipping!")[:120])


def _read(
    path: Path,
    interface: Interface,
    scope: str | None,
    most: int | None,
    folder: Path,
    send: Callable[[Header | Samples | int], None],
) -> None:
    """Send a waveform's header and then its samples, with the count of bytes done now and then."""
    import pywellen

    sampler = None
    with contextlib.suppress(EnoughSamples):
        for piece, done in pieces(path, folder):
            waveform = pywellen.Waveform(str(piece), multi_threaded=False, stream_only=True)
            if sampler is None:
                matches, scale = find_scopes(path, waveform, interface, scope), waveform.timescale
                header = Header(
                    scope=matches[0].scope,
                    recorded=frozenset(matches[0].recorded_bits),
                    tick=(scale.factor, str(scale.unit)) if scale else (1, "ticks"),
                )
                send(header)
                sampler = Sampler(
                    path, interface, matches, spell_time=header.spell_time, emit=send, most=most
                )
            # A variable is an index into the declarations, which are the same in every piece.
            waveform.stream_changes(sampler.change, list(sampler.signals.values()))
            send(done)
        if sampler is not None:
            sampler.finish()
    if sampler is None or not sampler.count:
        edge = "falling" if interface.falling_edge else "rising"
        what = f"{edge} edge of {interface.clocks[0]}" if interface.clocks else "value of an input"
        raise WaveformError(
            f"{path} records no {what}, so it gives no vectors; record a longer run"
        )


def _serve(
    read: Callable[..., None], path: Path, folder: Path, parent: Connection, parents_end: Connection
) -> None:
    """Run in the child: send all that `read` does, and then None or the error that stopped it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and stops us.
    parents_end.close()  # Otherwise sending would block for ever if the parent were killed.
    os.environ["RUST_BACKTRACE"] = "0"
    faulthandler.disable()  # If it is on, it reports an abort on a copy of stderr of its own.
    printed = os.open(folder / _PRINTED, os.O_WRONLY | os.O_CREAT)
    os.dup2(printed, 1)
    os.dup2(printed, 2)
    outcome: BaseException | None = None
    try:
        read(folder, parent.send)
        # The library also prints remarks that do no harm, but each warning means lost changes.
        if warning := (folder / _PRINTED).read_text(errors="replace").partition("WARN: ")[2]:
            outcome = damaged_error(path, _first_line(warning))
    except (StuckatError, OSError) as error:
        outcome = error
    except BaseException as error:  # A Rust panic arrives as a BaseException of a hidden class.
        from_library = type(error).__name__ in ("RuntimeError", "PanicException")
        outcome = damaged_error(path, _first_line(str(error))) if from_library else error
    with contextlib.suppress(ConnectionError):
        parent.send(outcome)


def read_waveform(
    path: Path, interface: Interface, *, scope: str | None = None, most: int | None = None
) -> Generator[Header | Samples, None, None]:
    """Yield a waveform's header, and then the samples of a design's ports.

    Args:
        path: A VCD or FST file.
        interface: The design's ports.
        scope: The path of the design's instance, or None to infer it.
        most: How many samples to take at most, or None for all.

    Raises:
        WaveformError: The file cannot be read, or is not a recording of the design.
    """
    require_extra("rtl", "pywellen")
    read = functools.partial(_read, path, interface, scope, most)
    # Forking is quicker, but is safe only on Linux.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    with scratch_folder() as folder, ours:
        child = context.Process(target=_serve, args=(read, path, folder, theirs, ours))  # type: ignore[attr-defined]
        child.start()
        theirs.close()
        try:
            with progress(f"reading {path.name}", path.stat().st_size) as advance:
                done = 0
                while (message := ours.recv()) is not None:
                    if isinstance(message, BaseException):
                        raise message
                    if isinstance(message, int):
                        advance(message - done)
                        done = message
                    else:
                        yield message
        except EOFError:
            raise WaveformError(
                f"the library that reads {path} crashed. The file may be damaged, or this machine "
                "may have run out of memory"
            ) from None
        finally:
            child.kill()
            child.join()
