"""Names of files and objects, and what a listing knows about each."""

import os
import re
from dataclasses import dataclass, field
from typing import TypeAlias

from xla_data._errors import UsageError

PathLike: TypeAlias = str | os.PathLike[str]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# The fsspec file systems that open another URL, given after "::". Elsewhere it is part of a name.
_CHAIN = re.compile(
    r"(zip|tar|libarchive|gzip|bz2|xz|lz4|zstd|reference|dir)://.*?(?=::)"
    r"|(zip|tar|(simple|file|block)cache|cached)(://.*?)?(?=::(/|.*://))"
)
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
_SIGNATURE = re.compile(r"(https?://[^?]*)\?.*=.*")


@dataclass(frozen=True)
class StoredFile:
    """One version of one file. Reads through it give that version's bytes, or fail."""

    url: str
    """An absolute path, or a URL that is safe to show and to save."""
    size: int
    """Bytes as stored."""
    version: str
    """The generation on GCS; elsewhere an etag or the time of the last change."""
    mtime: float = field(default=0.0, compare=False)
    crc32c: int | None = field(default=None, compare=False)
    gzip_encoded: bool = field(default=False, compare=False)
    """The object has `Content-Encoding: gzip`, so its stored bytes are a gzip stream."""
    secret_url: str | None = field(default=None, compare=False, repr=False)
    """The URL as given, where that holds a password or a signature."""
    sha256: str | None = field(default=None, compare=False, repr=False)
    """Of the contents, where the Hugging Face Hub lists it."""

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/")


def normalize(path: PathLike) -> str:
    """An absolute local path, or a URL with `gcs://` spelled `gs://`."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise UsageError(f"Expected a path or URL, but got a {type(path).__name__}.")
    # The str() of a universal_pathlib path is its URL, and its __fspath__ may refuse.
    text = str(path) if "://" in str(path)[:16] and not isinstance(path, bytes) else None
    text = text or os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path. Name a file, a folder or a pattern.")
    # pathlib.Path("gs://bucket") folds the two slashes into one.
    text = re.sub(r"^(gs|gcs|s3a?|az|abfss?|oss|hf|https?):/(?!/)", r"\1://", text)
    text = re.sub(r"^gcs://", "gs://", text)
    text = re.sub(r"^(file|local)://", "", text)
    if _SCHEME.match(text) or _CHAIN.match(text):
        return text
    text = os.path.expanduser(text)
    # abspath would fold "link/.." without following the link.
    return os.path.join(os.getcwd(), text) if ".." in text.split("/") else os.path.abspath(text)


def split_chain(url: str) -> tuple[str, str]:
    """("zip://a", "::b.zip") for a chain of fsspec URLs; for any other, itself and ""."""
    match = _CHAIN.match(url)
    # A cache has no paths of its own: "simplecache::s3://b/*" is a pattern in s3.
    if match is None or "://" not in match[0]:
        return url, ""
    return match[0], url[match.end() :]


def is_chain(url: str) -> bool:
    return _CHAIN.match(url) is not None


def is_local(url: PathLike) -> bool:
    return normalize(url).startswith("/")


def join(url: PathLike, *names: str) -> str:
    return "/".join([normalize(url).rstrip("/"), *names])


def basename(url: str) -> str:
    return url.rpartition("/")[2]


def redact(url: str) -> str:
    """The URL without its password or signed query."""
    if url.startswith(("/", "gs://")):
        return url
    return _SIGNATURE.sub(r"\1", _PASSWORD.sub(r"\1@", url))
