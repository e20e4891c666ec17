"""Tells a format's data from whatever else lies in its folders, by name alone."""

import re
from dataclasses import dataclass

_COMPRESSED = re.compile(r"\.(gz|gzip|zlib|zst|zstd|bz2|xz|lz4)$")
_NEVER_DATA = re.compile(
    r"\..*|.*~|.*_\$folder\$|.*:zone\.identifier|thumbs\.db"
    r"|readme|licen[cs]e(-\w+)?|notice|makefile|metadata|manifest|(commit_)?success|done|checksums|\w*(md5|sha\d+)sums?"
    r"|(dataset_infos?|dataset_dict|state|features|_?metadata|_?manifest|config|schema|sizes)\.json"
    r"|(.*[._-])?(index|stats)\.json|.*[._-](tf|xd)?(index|idx)\.np[yz]"
    r"|cache-[0-9a-f]{16}.*\.arrow",  # What Hugging Face's `map` leaves beside a dataset.
    re.DOTALL,
)
_SIDE_SUFFIX = re.compile(
    r"([._-](tf|xd)?(index|idx)"
    r"|\.(json|jsonl|pbtxt|textproto|proto|spec|schema|meta|metadata|info|stats|vocab|labels"
    r"|txt|md|rst|html|pdf|csv|tsv|log|yaml|yml|toml|ini|cfg|xml|py|sh|ipynb|pkl|pickle|npy|npz|dvc"
    r"|crc|crc32c?|md5|sha\d+|lock|done|success|tmp|gstmp|tempstate\d*|_copying_|inprogress|bak|orig"
    r"|swp|aria2|sig|asc|out|png|jpe?g|model|count|offsets|sqlite3?))$"
)
_RECORD_NAME = re.compile(r"\.tfrec|\.record|-of-\d")
_TOOL_FOLDER = re.compile(
    r"\..*|_temporary.*|_te?mp([._-].*)?|_delta_log|_spark_metadata|_logs|__magic.*"
    r"|(beam-temp|temp-beam)-.*|incomplete\..*|.*\.incomplete.*"
    r"|__MACOSX|__pycache__|@eaDir|lost\+found",
    re.DOTALL,
)


@dataclass(frozen=True)
class DataFiles:
    """Which files of a folder or a glob a format reads. A file named in full is always read."""

    name: str = "record"
    """The kind of file, for messages."""
    suffixes: tuple[str, ...] = ()
    """Lower-case endings that mark data, even if other formats keep metadata in such files."""
    only: bool = False
    """Whether files with other endings are left out."""
    recursive: bool = False
    """Whether a folder stands for its files at any depth."""

    def accepts(self, name: str) -> bool:
        name = name.lower()
        plain = without_compression(name)
        if _NEVER_DATA.fullmatch(name):
            return False
        if name.endswith(self.suffixes) or plain.endswith(self.suffixes):
            return True
        is_marker = name.startswith("_") and not _RECORD_NAME.search(name)
        return not (self.only or is_marker or _SIDE_SUFFIX.search(plain))


RECORD_FILES = DataFiles()


def without_compression(name: str) -> str:
    return _COMPRESSED.sub("", name)


def is_tool_folder(name: str) -> bool:
    """True for hidden folders, and for those where Spark, Beam or TFDS keep unfinished output."""
    return _TOOL_FOLDER.fullmatch(name) is not None
