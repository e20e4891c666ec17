"""TFRecords as a stream, with no index and no disk.

shares -> interleave -> windows -> epoch: a reader takes its share of the files, reads several at
once, shuffles a window of their records at a time, and cuts the windows into groups. Threads only
read ahead; the order is a function of the files and the settings alone, so resuming is exact.
"""

from xla_data._formats.tfrecord.stream.dataset import TFRecordStream

__all__ = ["TFRecordStream"]
