"""Words an error for a device's server, without any of the error's own text.

That text may name a file, a path or a class, whichever library raised it. So a reason is put
together from the error's type and the place in fedweave where it arose.
"""

import builtins
import errno
import os
import sys
import traceback
from contextlib import suppress

from fedweave.client_app.runtime import LostDeviceError
from fedweave.client_app.state import StateError
from fedweave.core.files import append_private
from fedweave.errors import DamagedFileError, FedweaveError, RefusalError, system_fault
from fedweave.federation.refusals import STORAGE_FAILED, WORKER_FAILED
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.fleet_records import timestamp
from fedweave.training.accelerators import is_accelerator_fault

SEE_LOG = "; errors.log on the device says more"

# By the module that raised the error. The first that matches counts.
CAUSES = {
    "fedweave.datasets.decoding": "it cannot read one of its images",
    "fedweave.datasets.cache": "it cannot write its cache",
    "fedweave.datasets": "it cannot read its data",
    "fedweave.store.device_folder": "its device.toml is not valid",
    "fedweave.store": "it cannot use the files that it stored",
    "fedweave.models": "it cannot build the run's model",
    "fedweave.training.accelerators": "it cannot use the processor that its device.toml names",
    "fedweave.training": "it cannot train with the run's settings",
    "fedweave.strategies.loading": "it cannot load the run's strategy",
    "fedweave.strategies": "it cannot follow the run's strategy",
    "fedweave.federation.codecs.checked": "it cannot encode with the run's codec",
    "fedweave.federation": "it cannot read or answer the request",
    "fedweave": "it cannot take part",
}


def reason_to_tell(error: Exception) -> str:
    if isinstance(error, RefusalError):
        return error.reason
    return _kind_of(error) + SEE_LOG


def log_error(folder: DeviceFolder, reason: str, error: Exception) -> None:
    """Give the device's owner the whole message, on the terminal and in errors.log."""
    is_expected = isinstance(error, FedweaveError)
    whole = f"{error}\n" if is_expected else "".join(traceback.format_exception(error))
    entry = (
        f"{timestamp()} The server is told: {reason}\n{'' if whole.strip() == reason else whole}"
    )
    with suppress(OSError, ValueError):
        print(entry, end="", file=sys.stderr, flush=True)
    with suppress(OSError):  # a full disk may be what went wrong
        append_private(folder.error_log, entry)


def _kind_of(error: Exception) -> str:
    if isinstance(error, StateError):
        return STORAGE_FAILED + (_system_cause(error) or "a file is missing, damaged or changed")
    if isinstance(error, LostDeviceError):
        return f"{WORKER_FAILED}it no longer computes on the processor that it joined on"
    if isinstance(error, DamagedFileError):
        return "a file that it stored is missing or damaged"
    module, line = _place_of(error)
    if isinstance(error, FedweaveError):
        cause = next(text for start, text in CAUSES.items() if module.startswith(start))
        return f"{cause} ({system})" if (system := _system_cause(error)) else cause
    if is_accelerator_fault(error):
        is_full = "out of memory" in str(error)
        return f"{WORKER_FAILED}its GPU {'is out of memory' if is_full else 'reported an error'}"
    if system_fault(error):
        return WORKER_FAILED + (_system_cause(error) or "out of memory")
    kind = next(each for each in type(error).__mro__ if vars(builtins).get(each.__name__) is each)
    system = _system_cause(error)
    return f"{kind.__name__}{f' ({system})' if system else ''} in {module}, line {line}"


def _system_cause(error: BaseException | None) -> str | None:
    """Return the system's standard words for the error number behind this error, if it has one."""
    while error:
        if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
            return os.strerror(error.errno)
        error = error.__cause__
    return None


def _place_of(error: Exception) -> tuple[str, int]:
    """Find the innermost of fedweave's own lines that the error passed through."""
    places = [
        (str(frame.f_globals.get("__name__")), line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    ours = [place for place in places if place[0].startswith("fedweave.")]
    return ours[-1] if ours else ("fedweave", 0)
