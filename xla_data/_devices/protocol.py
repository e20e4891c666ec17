"""What the prefetcher needs of a device."""

import threading
from typing import Any, Protocol

from xla_data._devices.shapes import ShapeMonitor

UPLOAD_THREAD = "xla_data-upload"


def inside_another_loader() -> bool:
    """Whether this is the thread on which our ParallelLoader, or torch_xla's, reads ahead."""
    return threading.current_thread().name.endswith((UPLOAD_THREAD, "(_loader_worker)"))


class Backend(Protocol):
    """One device. `upload` may run on any thread; the rest runs on the training loop's."""

    @property
    def device(self) -> Any:
        """A torch device with its index filled in, or JAX's. None leaves batches as they are."""

    @property
    def shapes(self) -> ShapeMonitor:
        """Lives as long as the backend, so a change of shape warns once over all epochs."""

    def upload(self, batch: Any) -> Any:
        """A batch, or its `Flat`, on the device. Its host memory may be reused on return."""

    def record_use(self, batch: Any) -> None:
        """Tells the device that this thread is about to use an uploaded batch."""

    def end_step(self) -> None:
        """Starts the work that was traced since the last call, without waiting for it."""

    def wait(self) -> None:
        """Returns when the device has finished all that was started."""
