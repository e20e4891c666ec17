"""The stall warning's threshold, and the timeout error."""

import math
import os
import threading

from xla_data._errors import BatchTimeoutError, UsageError

_SETTING = "XLA_DATA_STALL_SECONDS"


def stall_seconds() -> float:
    """Seconds without a batch before a warning. Infinite if warnings are off."""
    text = os.environ.get(_SETTING, "30")
    try:
        seconds = float(text)
    except ValueError:
        raise UsageError(f"{_SETTING} is {text!r}. Set it to seconds, or 0 for never.") from None
    return seconds if 0 < seconds < threading.TIMEOUT_MAX else math.inf


def timeout_error(seconds: float, where: str) -> BatchTimeoutError:
    return BatchTimeoutError(
        f"DataLoader timed out after {seconds:g} seconds: the next batch is {where}. Look "
        "for what blocks there, or raise timeout."
    )
