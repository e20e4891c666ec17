"""The size and time of the files that a dataset's strings name, locally or in a remote store."""

import bisect
import contextlib
import functools
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from xla_data._errors import StorageError, UsageError
from xla_data._storage.file_cache import cache_root
from xla_data._storage.files import StoredFile, normalize, redact
from xla_data._storage.store import Storage

WEB = ("http://", "https://")
_URL = re.compile(r"[a-z][a-z0-9]*://[^/\s]")
_PLACEHOLDER = re.compile(r"[{%*?\[]")
_ENDING = re.compile(r"([_-]\w+)?\.\w+")
_NEVER_DATA = re.compile(
    r"(^|/)(\.[^/]*|__pycache__|cache-[0-9a-f]{16}|lock\.mdb|xla-data-cache\.json)(/|$)"
    r"|(\.(xd\w+|lengths|filter|lock|pyc?|ipynb|swp)|-shm|-journal)$"
)
_OUTPUT = re.compile(
    r"\.(out|err|pth?|tmp)$|(^|[/_.-])(logs?|ckpts?|checkpoints?|tfevents|wandb|tensorboard|runs"
    r"|metrics|outputs?|results?|stdout|stderr)\d*([/_.-]|$)",
    re.IGNORECASE,
)
_MOST_REQUESTS = 64
_FEW_TEXTS = 256


class Stamp(NamedTuple):
    size: int
    version: int | str
    mtime: float


class NamedFiles:
    """Finds the files for strings, most of which are no paths at all.

    A string may name a file, a folder, or the start of some names, as "data/part-" and
    "data/{}.png" do. Inside a folder, logs and checkpoints count only where there is a sign that
    they are the data: their name or suffix is among the strings, or the code `lists` folders.
    """

    def __init__(self, texts: set[str], outputs: set[str], storage: Storage, lists: bool) -> None:
        lines = (text.rstrip("\r\n") for text in texts if len(text) < 1024)
        self._texts = {line for line in lines if "\n" not in line and "\0" not in line}
        self._outputs = {os.path.abspath(text) for text in outputs - texts if "\0" not in text}
        self._outputs.add(str(cache_root()))
        self._storage, self._lists = storage, lists
        self._names: dict[str, list[str]] = {}
        self._entered: set[tuple[int, int]] = set()
        self.stamps: dict[str, Stamp] = {}
        self.unknown: list[str] = []

    def add_local(self, constants: set[str], variables: set[str], bases: list[str]) -> None:
        """Relative names are tried in the working directory, and `constants` in `bases` too."""
        few = len(self._texts) <= _FEW_TEXTS
        for text in sorted(self._texts):
            path = os.path.expanduser(text.removeprefix("file://"))
            if not text or _URL.match(path):
                continue
            # A vocabulary holds "." and "data", whatever folders there are.
            word = text.strip("./~")
            if text in constants or text in variables or "/" in word or (few and word):
                self._add_path(path, text in constants)
            elif os.path.isfile(path):
                self._add_entry(path, "", named=True)
        for base in bases:
            for text in sorted(constants & self._texts):
                if text.strip("./"):
                    self._add_path(os.path.join(base, text.lstrip("/")), True)

    def add_companions(self, constants: set[str]) -> None:
        """For code that derives one path from another, as labels/7.txt from images/7.png."""
        words = {text.strip("/") for text in constants & self._texts}
        endings = tuple(word for word in words if _ENDING.fullmatch(word))
        for folder in sorted(set(map(os.path.dirname, self.stamps))):
            for name in self._listing(folder or "."):
                if name.endswith(endings) and os.path.join(folder, name) not in self.stamps:
                    self._add_entry(os.path.join(folder, name), name)
            for old in words.intersection(folder.split("/")):
                for new in words - {old}:
                    self._add_entry(folder.replace(old, new), "")

    def _add_path(self, path: str, in_code: bool) -> None:
        if not path.strip("/") or path.startswith(("/dev/", "/proc/", "/sys/")):
            return
        if self._add_entry(path, "", named=True):
            if path.endswith((".db", ".sqlite", ".sqlite3")):
                self._add_entry(f"{path}-wal", "")
            return
        start = _PLACEHOLDER.split(path, maxsplit=1)[0]
        folder, prefix = os.path.split(start)
        partial = start != path or (in_code and prefix.endswith(("_", "-")))
        if folder.strip("/") or (partial and not folder and len(prefix) > 1):
            names = self._listing(folder or ".")
            for name in names[bisect.bisect_left(names, prefix) :] if names else ():
                if not name.startswith(prefix):
                    break
                self._add_entry(os.path.join(folder, name), name)

    def _add_entry(self, path: str, inside: str, *, named: bool = False) -> bool:
        """`inside` is the part of the path that the dataset did not name."""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return False
        if not named and (_NEVER_DATA.search(inside) or os.path.abspath(path) in self._outputs):
            return True
        if stat.S_ISREG(status.st_mode):
            if named or (status.st_size and self._is_data(inside)):
                self.stamps[path] = Stamp(status.st_size, status.st_mtime_ns, status.st_mtime)
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in self._entered:
            self._entered.add((status.st_dev, status.st_ino))
            names = self._listing(path)
            if not {"xla-data-cache.json", "pyvenv.cfg"}.intersection(names):
                for name in names:
                    self._add_entry(os.path.join(path, name), f"{inside}/{name}")
        return True

    def _listing(self, folder: str) -> list[str]:
        if folder not in self._names:
            try:
                self._names[folder] = sorted(os.listdir(folder))
            except (OSError, ValueError):
                return []
        return self._names[folder]

    def _is_data(self, inside: str) -> bool:
        if self._lists or not _OUTPUT.search(inside):
            return True
        name = os.path.basename(inside)
        stem, suffix = os.path.splitext(name)
        return not self._mentioned.isdisjoint([name, suffix or name]) or stem.isdigit()

    @functools.cached_property
    def _mentioned(self) -> set[str]:
        """Base names, and the suffixes of strings from which names are built."""
        names = {os.path.basename(text) for text in self._texts}
        parts = (name for name in names if name[:1] in "._-" or _PLACEHOLDER.search(name))
        return names | {os.path.splitext(f"x{part}")[1] for part in parts}

    def add_remote(self) -> None:
        """Web servers are never asked: a dataset may list the addresses of a million pages."""
        by_folder = defaultdict(list)
        for url in sorted(filter(_URL.match, self._texts)):
            if not url.startswith(WEB):
                by_folder[url.rpartition("/")[0]].append(url)
        budget = _MOST_REQUESTS
        for folder, urls in by_folder.items():
            listed = len(urls) > 8
            budget -= 1 if listed else len(urls)
            try:
                if budget < 0:
                    raise UsageError("there are too many URLs to look at")
                known = {file.url: file for file in self._storage.list(folder)} if listed else {}
                for url in urls:
                    for file in [known[url]] if url in known else self._remote_files(url):
                        self.stamps[file.url] = Stamp(file.size, file.version, file.mtime)
            except (StorageError, UsageError) as error:
                self.unknown.append(f"{redact(urls[0])} ({str(error).partition('. ')[0]})")
                return

    def _remote_files(self, url: str) -> Iterator[StoredFile]:
        start = normalize(_PLACEHOLDER.split(url, maxsplit=1)[0])
        if start == url and (file := self._storage.find(url)):
            yield file
            return
        folder, _, prefix = start.rpartition("/") if start.count("/") > 2 else (start, "", "")
        for file in self._storage.list(folder, prefix, recursive=True):
            inside = file.url[len(start) :]
            if not _NEVER_DATA.search(inside) and self._is_data(inside):
                yield file

    def one_is_open(self) -> bool:
        """Whether this process holds one of the files open or mapped."""
        named = set(map(os.path.realpath, self.stamps))
        with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
            held = {line.split(maxsplit=5)[-1].strip() for line in maps}
            held |= {os.path.realpath(each.path) for each in os.scandir("/proc/self/fd")}
            return not named.isdisjoint(held)
        return False
