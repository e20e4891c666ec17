"""TFRecords as a stream, with no index and no disk.

shares -> lanes -> windows -> passes: a reader is dealt parts of files, reads several at once,
shuffles a window of their records at a time, and cuts the windows into groups. Threads only read
ahead; the order is a function of the files and the settings alone, which makes resuming exact.
"""

from xla_data._formats.tfrecord.stream.dataset import TFRecordStream

__all__ = ["TFRecordStream"]
