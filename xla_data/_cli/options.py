"""Options that several commands take, and the output that `--json` chooses."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

from xla_data._errors import printable
from xla_data._storage.file_cache import FileCache, default_cache

Paths = Annotated[list[str], Argument(help="Files, folders, patterns or URLs.")]
Json = Annotated[bool, Option("--json", help="Print JSON alone.")]
CacheFolder = Annotated[
    str | None, Option(help="The FileCache folder that keeps what is downloaded.")
]
CacheLimit = Annotated[str | None, Option(help="That cache's limit, such as 50GB.")]
Columns = Annotated[
    list[str] | None, Option("--column", help="For tables: read only this one. May be repeated.")
]
Length = Annotated[int | None, Option(min=1, help="For token files: the tokens in a sample.")]
Dtype = Annotated[str | None, Option(help="For token files without a header, such as uint16.")]


def show(report: dict[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, lines)))


def file_cache(folder: str | None, limit: str | None) -> FileCache:
    default = default_cache()
    return FileCache(folder or default._path, limit or default._limit)
