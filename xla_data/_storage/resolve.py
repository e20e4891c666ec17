"""Turns paths as users give them into a manifest: the sorted files, each at one version."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from xla_data._errors import NotFoundError, UsageError, XlaDataWarning
from xla_data._parallel import in_parallel
from xla_data._storage import patterns
from xla_data._storage.backend import AccessError, Backend, Listing
from xla_data._storage.data_files import DataFiles
from xla_data._storage.files import PathLike, StoredFile, basename, redact, split_chain
from xla_data._storage.globs import files_below, glob, without_placeholders
from xla_data._storage.shard_sets import check_sets

Paths: TypeAlias = PathLike | Iterable[PathLike]
_T = TypeVar("_T")

LOOKUPS_AT_ONCE = 16
_WEIGHTS = "To weight sources, make a dataset of each and pass them to xla_data.mix."


def as_list(paths: Paths) -> list[PathLike]:
    if isinstance(paths, Mapping):
        raise UsageError(f"Paths cannot be a dict. Pass a list of paths. {_WEIGHTS}")
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        return [paths]
    if not (paths := list(paths)):
        raise UsageError("The list of paths is empty. Name a file, a folder or a pattern.")
    for path in paths:
        if isinstance(path, int | float | tuple | list | Mapping):
            raise UsageError(
                f"The list of paths holds a {type(path).__name__}. Pass a flat list of paths. "
                f"{_WEIGHTS}"
            )
    return paths


def resolve(
    urls: Sequence[str], backend_for: Callable[[str], Backend], data: DataFiles
) -> list[StoredFile]:
    listed = list_together(urls, backend_for)

    def one(url: str) -> list[StoredFile]:
        return [listed[url]] if url in listed else _resolve(backend_for(url), url, data)

    groups = look_up(one, urls)
    files = {file.url: file for group in groups for file in group}
    if repeats := sum(map(len, groups)) - len(files):
        warnings.warn(
            f"The paths name {repeats} of their files again; each file is read once. "
            "To read some data more often, use xla_data.mix.",
            XlaDataWarning,
            stacklevel=4,
        )
    return [files[url] for url in sorted(files)]


def look_up(fn: Callable[[str], _T], urls: Sequence[str]) -> list[_T]:
    local = all(url.startswith("/") for url in urls)
    return list(map(fn, urls)) if local else in_parallel(fn, urls, LOOKUPS_AT_ONCE)


def list_together(
    urls: Sequence[str], backend_for: Callable[[str], Backend]
) -> dict[str, StoredFile]:
    """Those of many remote `urls` that a listing finds, which is quicker than a request each."""
    names: dict[str, list[str]] = defaultdict(list)
    for url in urls:
        if not url.startswith(("/", "http")) and "::" not in url and url.count("/") > 2:
            names[url.rpartition("/")[0]].append(basename(url))
    listed: dict[str, StoredFile] = {}
    for folder, inside in names.items():
        if len(inside) > LOOKUPS_AT_ONCE:
            prefix = os.path.commonprefix(inside)  # noqa: RUF071
            with contextlib.suppress(AccessError):  # Reading an object needs no right to list.
                files, _ = without_placeholders(*backend_for(folder).scan(folder, prefix, False))
                listed |= {file.url: file for file in files}
    return listed


def _resolve(backend: Backend, url: str, data: DataFiles) -> list[StoredFile]:
    head, tail = split_chain(url)
    # What exists under exactly this name wins, whatever characters the name holds.
    try:
        if file := _file(backend, url):
            return [file]
        is_folder = patterns.is_expandable(head) and any(backend.scan(url, "", False))
    except AccessError:
        # Without the right to list, a name that does not exist is refused too.
        if not patterns.is_expandable(head):
            raise
        is_folder = False
    names = [url] if is_folder else [name + tail for name in patterns.expand(head)]
    listed = list_together(names, lambda _: backend)
    missing: list[str] = []
    matched: dict[str, list[StoredFile]] = {}

    def one(name: str) -> list[StoredFile]:
        if len(missing) > 3:
            return []
        if name != url and (file := listed.get(name) or _file(backend, name)):
            return [file]
        try:
            last, files = _folder_or_glob(backend, name, data)
        except NotFoundError:
            if name == url:
                raise
            missing.append(name)
            return []
        matched.setdefault(last, []).extend(files)
        return files

    found = [file for files in look_up(one, names) for file in files]
    if missing:
        shown = ", ".join(map(redact, sorted(missing)[:3])) + " and more" * (len(missing) > 3)
        raise NotFoundError(
            f"{redact(url)} names {len(names):,} paths, but some are missing: {shown}. "
            + (_list_hint(head) or "Check the pattern, or finish copying the shards.")
        )
    globs = [patterns.compile_glob(last) for last in matched]
    check_sets(
        redact(url),
        {split_chain(file.url)[0] for files in matched.values() for file in files},
        lambda name: any(each.match(name) for each in globs),
        lambda name: backend.stat(name + tail) is not None,
    )
    return list(dict.fromkeys(found))  # Alternatives may overlap, as in "{1,10}*".


def _file(backend: Backend, url: str) -> StoredFile | None:
    """The file of this name, unless it is the empty placeholder of a folder."""
    file = backend.stat(url)
    with contextlib.suppress(AccessError):
        if file and not file.size and any(backend.scan(url, "", False)):
            return None
    return file


def _folder_or_glob(backend: Backend, url: str, data: DataFiles) -> tuple[str, list[StoredFile]]:
    """The glob that the files' own names match, and the files."""
    last = "*"
    if data.recursive:
        files, folders = files_below(backend, url)
    else:
        files, folders = without_placeholders(*backend.scan(url, "", False))
    if not files and not folders and patterns.has_wildcard(url):
        files, folders = glob(backend, url)
        last = basename(split_chain(url)[0].rstrip("/"))
        # Whoever writes "*.csv" wants such files, whatever they usually are.
        if ending := re.search(r"\.\w+$", last):
            data = dataclasses.replace(data, suffixes=(*data.suffixes, ending[0].lower()))
    if shards := [file for file in files if data.accepts(basename(split_chain(file.url)[0]))]:
        return last, shards
    if url.endswith("/") and not files and not folders and (file := backend.stat(url[:-1])):
        return "", [file]  # As on a disk, where `normalize` drops the slash.
    raise NotFoundError(f"No {data.name} files match {redact(url)}. {_hint(url, (files, folders))}")


def _hint(url: str, listing: Listing) -> str:
    files, folders = listing
    if folders:
        return f"It leads only to folders; to read those, use {redact(url).rstrip('/')}/**."
    if files:
        return (
            f"Hidden, marker, index and metadata files, such as {basename(files[0].url)}, are not "
            "shards; to read one, give its full name."
        )
    return _list_hint(split_chain(url)[0]) or "Check the spelling, and end a prefix with *."


def _list_hint(url: str) -> str | None:
    outside_braces = re.sub(r"\{[^{}]*\}", "", url)
    if separator := re.search(r"::|[,;]|\s(?=/|\w+:/)", outside_braces):
        return (
            f"A string is one path, and is not split at {separator[0]!r}: to name several, pass a "
            "list."
        )
    return None
