"""Words the core's failure codes as errors that say where, why and what to do."""

from xla_data._errors import CorruptRecordError, SchemaError, StorageError, XlaDataError
from xla_data._native import _core

_COPY_AGAIN = "Copy the file again, or run `xla-data inspect --verify` to list all damage."
_REOPEN = "Leave files unchanged while they are read, and make the dataset again."

_EXPLANATIONS: dict[str, tuple[type[XlaDataError], str]] = {
    "truncated": (CorruptRecordError, f"the file is cut short (truncated). {_COPY_AGAIN}"),
    "length_crc": (CorruptRecordError, f"the length's checksum does not match. {_COPY_AGAIN}"),
    "payload_crc": (CorruptRecordError, f"the payload's checksum does not match. {_COPY_AGAIN}"),
    "misplaced": (
        CorruptRecordError,
        "the record does not match the index: {detail}. The file has changed, or its index is "
        "wrong; run `xla-data index` again.",
    ),
    "too_large": (
        CorruptRecordError,
        f"the record is larger than the limit of {_core.MAX_RECORD_BYTES:,} bytes. "
        "Split it into several records.",
    ),
    "malformed": (
        CorruptRecordError,
        "the payload is not a tf.train.Example or SequenceExample: {detail}. "
        "`read_records` gives the raw bytes of any record.",
    ),
    "too_deep": (
        CorruptRecordError,
        f"the payload nests groups deeper than the limit of {_core.MAX_NESTING}. "
        "`read_records` gives the raw bytes of any record.",
    ),
    "schema": (SchemaError, "{detail}."),
    "changed": (StorageError, f"the file changed after it was listed: {{detail}}. {_REOPEN}"),
    "gone": (StorageError, f"the file no longer exists. {_REOPEN}"),
    "io": (StorageError, "the file cannot be read: {detail}."),
    "detached": (StorageError, "the file's local copy is gone. Raise the FileCache limit."),
}
_EXPLANATIONS["partial"] = _EXPLANATIONS["truncated"]

DAMAGE = frozenset(
    {"truncated", "partial", "length_crc", "payload_crc", "too_large", "malformed", "too_deep"}
)
"""The codes that blame a record's bytes, rather than the features, the index or the storage."""


def explain(code: str, detail: str, url: str, record: int, offset: int) -> XlaDataError:
    """The error for a code from `_core.RecordError` or `_core.scan`."""
    kind, cause = _EXPLANATIONS[code]
    return kind(f"{url}, record {record} at byte {offset}: {cause.format(detail=detail)}")
