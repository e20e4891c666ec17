"""The keys under which data that is derived from a dataset is stored.

A key is the digest of the dataset's code and values and, where they name any, of its files. These
are looked up once for a whole chain of operations, since one link may hold the paths that the next
one opens.
"""

import os
import re
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from xla_data._fingerprint.bytecode import Usage
from xla_data._fingerprint.digest import Walk, fingerprint
from xla_data._fingerprint.files import WEB, NamedFiles
from xla_data._fingerprint.findings import Deferred, Opaque, Opened
from xla_data._fingerprint.libraries import GENERATORS
from xla_data._storage.files import redact
from xla_data._storage.store import Storage

_OPENS = re.compile(r"(?!')(.*(open|read|load|fetch|fromfile|memmap|cat_file|blob|File|Dataset$))")
_LISTS = (".listdir", ".scandir", ".walk", ".glob", ".rglob", ".iterdir", "listdir", "glob")
_RENAMES = (".replace", ".with_suffix", ".with_name", ".splitext", ".stem")
_CLIENTS = {"requests", "httpx", "urllib3", "aiohttp", "socket", "boto3", "botocore", "redis"}
_CONNECTS = {"urlopen", ".urlopen", ".urlretrieve", ".HTTPConnection", ".HTTPSConnection"}
_DRAWS = re.compile(r"\.(rand(int|n|om|range|perm)?(_like)?|uniform_?|normal_?|choices?|shuffle)")
_SEEDS = re.compile(r"\.?(seed|manual_seed|default_rng|RandomState|Random|Generator)")

_walk: ContextVar[Walk | None] = ContextVar("walk", default=None)


@dataclass(frozen=True)
class Survey:
    """All that a look at a dataset's code, values and files tells without reading a sample."""

    digest: str
    code_digest: str = ""
    """The same without files."""
    unknown: list[str] = field(default_factory=list)
    """What it may read whose contents the digest does not cover."""
    generators: list[Any] = field(default_factory=list)
    """The random generators that it holds."""
    random: bool = False
    """Whether it holds a dataset of ours that draws random numbers."""
    may_draw: bool = False
    """Whether its code seems to draw random numbers without choosing their seed."""
    opens_files: bool = False
    """Whether the user's code calls something like `open` or `load`."""
    constants: Collection[str] = ()
    """The strings in the user's code."""
    files: Collection[str] = ()
    modified: float = 0.0
    """When the last of its files was changed."""


def code_fingerprint(*values: Any) -> str:
    """A digest of users' functions or datasets, for a `_fingerprint` method."""
    if (walk := _walk.get()) is not None:
        return walk.fingerprint(values)
    return survey(lambda: code_fingerprint(*values)).digest


def storage_key(dataset: Any, *parts: Any) -> str | None:
    """The name for what is computed from `dataset` with `parts`. None if it must not be stored."""
    found = survey(lambda: code_fingerprint(dataset._fingerprint(), *parts))
    return None if found.unknown else found.digest


def survey(take_fingerprint: Callable[[], str], storage: Storage | None = None) -> Survey:
    """Gathers what all the calls of `code_fingerprint` in `take_fingerprint` come across."""
    token = _walk.set(walk := Walk())
    try:
        digest = take_fingerprint()
    except RecursionError:
        return Survey("", unknown=["objects that are nested too deeply"])
    finally:
        _walk.reset(token)
    found = [each for each in walk.findings() if not isinstance(each, int | float | None)]
    files, unknown = _files(walk, found, storage or Storage())
    opaque = {each.kind for each in found if isinstance(each, Opaque)}
    connected = any(kind.__module__.strip("_") in ("socket", "ssl") for kind in opaque)
    # A native reader cannot be asked for its file, but the dataset usually keeps the path too.
    if opaque and (connected or not files.one_is_open()):
        unknown += sorted(f"a {kind.__module__}.{kind.__qualname__}" for kind in opaque)
    deferred = sorted({each.value for each in found if isinstance(each, Deferred)})
    stamps = sorted((path, stamp.size, stamp.version) for path, stamp in files.stamps.items())
    return Survey(
        fingerprint(digest, deferred, ascii(stamps)) if deferred or stamps else digest,
        digest,
        unknown,
        list({id(each): each for each in found if isinstance(each, GENERATORS)}.values()),
        walk.random,
        _may_draw(walk.reach.usage),
        any(map(_OPENS.match, walk.reach.own.read)),
        _constants(walk.reach.own),
        files.stamps.keys(),
        max((stamp.mtime for stamp in files.stamps.values()), default=0.0),
    )


def _constants(usage: Usage) -> set[str]:
    # The "/" of a join or the "." of a split is no path.
    return {each[1:] for each in usage.read if each[0] == "'" and each[1:].strip("./~")}


def _may_draw(usage: Usage) -> bool:
    if not usage.called_bare.isdisjoint(["default_rng", "RandomState", "Random", "SystemRandom"]):
        return True
    return any(map(_DRAWS.fullmatch, usage.read)) and not any(map(_SEEDS.fullmatch, usage.read))


def _files(walk: Walk, found: list[Any], storage: Storage) -> tuple[NamedFiles, list[str]]:
    """May add to `found`."""
    own, names = walk.reach.own, walk.reach.usage.read
    constants = _constants(own)
    runs_code = walk.calls or walk.reach.codes
    texts = {str(each) for each in found if isinstance(each, str if runs_code else Opened)}
    texts |= constants
    if not own.read.isdisjoint([".environ", ".getenv", "environ", "getenv"]):
        variables = {name: os.environ[name] for name in texts.intersection(os.environ)}
        found += [Deferred(f"${name}={value}") for name, value in variables.items()]
        texts.update(variables.values())
        walk.variables.update(variables.values())
    outputs = walk.outputs | {each[1:] for each in own.output if each[0] == "'"}
    files = NamedFiles(texts, outputs, storage, lists=not own.read.isdisjoint(_LISTS))
    scripts = {code.co_filename for code in walk.reach.codes if "__file__" in code.co_names}
    files.add_local(constants, walk.variables, sorted(map(os.path.dirname, scripts)))
    if not own.read.isdisjoint(_RENAMES):
        files.add_companions(constants)
    # A URL that nothing could fetch is only text, such as the address that a document came from.
    modules = {each.__module__.partition(".")[0] for each in found if isinstance(each, type)}
    clients = (own.read | own.imports | modules) & (_CLIENTS | _CONNECTS)
    if clients or any(map(_OPENS.match, names)) or any(type(each) is Opened for each in found):
        files.add_remote()
        named = texts if "fsspec" in own.read else texts & (constants | walk.variables)
        named |= {each for each in found if type(each) is Opened}
        files.unknown += sorted(redact(text) for text in named if text.startswith(WEB))[:1]
    if clients and not files.unknown and not any("://" in path for path in files.stamps):
        return files, [f"a server, through {min(clients).lstrip('.')}"]
    return files, files.unknown
