"""Finds the files that match a glob, by the same rules in every kind of storage."""

from collections import defaultdict
from collections.abc import Callable

from xla_data._storage import patterns
from xla_data._storage.backend import Backend, Listing
from xla_data._storage.data_files import is_tool_folder
from xla_data._storage.files import StoredFile, basename, redact, split_chain

_Scan = Callable[[str, str, bool], Listing]


def glob(backend: Backend, pattern: str, tool_folders: bool = False) -> Listing:
    """The files and the folders' URLs that match. Wildcards pass over `tool_folders` by default."""
    head, tail = split_chain(pattern)
    folder, prefix, rest = patterns.split_glob(head.rstrip("/"))
    if folder == "gs://" and not patterns.has_wildcard(rest):
        return [], [folder + rest]  # A bucket, which no listing holds.
    scan: _Scan = backend.scan
    if folder.startswith("gs://"):
        # One flat listing is quicker than one for each folder. The slash keeps "a//" from "a/".
        listing = backend.scan(folder + "/", prefix, "/" in rest or "**" in rest)
        scan = _scan_of(listing[0]) if "/" in rest else lambda *_: listing
    return _walk(scan, folder, prefix, rest, tail, tool_folders)


def files_below(backend: Backend, folder: str) -> Listing:
    """The files at any depth, as `folder/**` would give if `folder` had no special characters."""
    head, tail = split_chain(folder)
    return _walk(backend.scan, head.rstrip("/"), "", "**", tail, False)


def without_placeholders(files: list[StoredFile], folders: list[str]) -> Listing:
    """Some tools mark a bucket's folder with an empty object of the same name."""
    if all(file.size for file in files):
        return files, folders
    parents = set(folders)
    for url in (file.url for file in files):
        while (url := url.rpartition("/")[0]) and url not in parents:
            parents.add(url)
    return [file for file in files if file.size or file.url not in parents], folders


def _scan_of(listed: list[StoredFile]) -> _Scan:
    """Answers scans from one flat listing."""
    files: dict[str, list[StoredFile]] = defaultdict(list)
    folders: dict[str, set[str]] = defaultdict(set)
    for file in listed:
        url = file.url.rpartition("/")[0]
        files[url].append(file)
        while (parent := url.rpartition("/")[0]) and url not in folders[parent]:
            folders[parent].add(url)
            url = parent

    def scan(folder: str, prefix: str, recursive: bool) -> Listing:
        found = [file for file in files[folder] if basename(file.url).startswith(prefix)]
        inner = sorted(url for url in folders[folder] if basename(url).startswith(prefix))
        for url in inner if recursive else []:
            found += scan(url, "", True)[0]
        return found, inner

    return scan


def _walk(scan: _Scan, folder: str, prefix: str, rest: str, tail: str, tools: bool) -> Listing:
    def relative(url: str) -> str:
        return redact(url).removesuffix(redact(tail))[len(redact(folder)) :].lstrip("/")

    def visible(folders: list[str]) -> bool:
        named = rest.split("/")
        return tools or not any(is_tool_folder(name) and name not in named for name in folders)

    first, _, deeper = rest.partition("/")
    files, folders = without_placeholders(*scan(folder + tail, prefix, "**" in first))
    if "**" in first:
        matches = patterns.compile_glob(rest).match
        names = [(file, relative(file.url)) for file in files]
        return [f for f, name in names if matches(name) and visible(name.split("/")[:-1])], []

    matches = patterns.compile_glob(first).match
    # Here too a name that exists wins, or no pattern would work below a folder such as "run[1]".
    named = [url for url in folders if deeper and relative(url) == first and "*" not in first]
    folders = named or [u for u in folders if matches(relative(u)) and visible([relative(u)])]
    if not deeper:
        return [file for file in files if matches(relative(file.url))], folders
    inner_prefix = patterns.split_glob(deeper.partition("/")[0])[1]
    inner = [
        _walk(scan, url.removesuffix(tail), inner_prefix, deeper, tail, tools) for url in folders
    ]
    return [f for files, _ in inner for f in files], [url for _, urls in inner for url in urls]
