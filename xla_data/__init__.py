"""Fast, exact data loading for PyTorch on XLA devices.

These names are the public interface, with `xla_data.vision`, `xla_data.compat` and
`xla_data.integrations`. Whatever has a leading underscore in its path or name may change.
"""

from xla_data._bench.run import benchmark
from xla_data._blocks.dataset import FileDataset
from xla_data._blocks.format import (
    BlockIndex,
    BlockInfo,
    Format,
    RecordFormat,
    RecordIndex,
    RowError,
)
from xla_data._cache import CachedDataset
from xla_data._checkpoint import load, save
from xla_data._errors import XlaDataError, XlaDataWarning
from xla_data._formats.datasets import (
    ArrayRecordDataset,
    ArrowDataset,
    JsonlDataset,
    ParquetDataset,
    TarDataset,
    TokenDataset,
)
from xla_data._formats.tfds import from_tfds
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._formats.tfrecord.features import Bytes, Float, Int64, Ragged, Sequence
from xla_data._formats.tfrecord.reader import read_records
from xla_data._formats.tfrecord.stream import TFRecordStream
from xla_data._formats.tfrecord.writer import TFRecordWriter
from xla_data._formats.writing import write
from xla_data._loader.loader import DataLoader
from xla_data._ops.concat import concat
from xla_data._ops.dataset import Dataset
from xla_data._ops.foreign import as_dataset
from xla_data._ops.mixed import mix
from xla_data._ops.tokens.bucketed import bucket
from xla_data._ops.tokens.packed import pack
from xla_data._storage.data_files import DataFiles
from xla_data._storage.file_cache import FileCache
from xla_data._torch_compat.parallel_loader import MpDeviceLoader, ParallelLoader
from xla_data.integrations import _hooks

_hooks.install()

__all__ = [
    "ArrayRecordDataset",
    "ArrowDataset",
    "BlockIndex",
    "BlockInfo",
    "Bytes",
    "CachedDataset",
    "DataFiles",
    "DataLoader",
    "Dataset",
    "FileCache",
    "FileDataset",
    "Float",
    "Format",
    "Int64",
    "JsonlDataset",
    "MpDeviceLoader",
    "ParallelLoader",
    "ParquetDataset",
    "Ragged",
    "RecordFormat",
    "RecordIndex",
    "RowError",
    "Sequence",
    "TFRecordDataset",
    "TFRecordStream",
    "TFRecordWriter",
    "TarDataset",
    "TokenDataset",
    "XlaDataError",
    "XlaDataWarning",
    "as_dataset",
    "benchmark",
    "bucket",
    "concat",
    "from_tfds",
    "load",
    "mix",
    "pack",
    "read_records",
    "save",
    "write",
]
