"""Finds out when ranks chose different shuffles, as different cache limits can make them.

A collective would hang wherever one rank builds a loader that the others do not. The process
group's key-value store waits for nobody: the first rank writes its choice, and the rest compare.
"""

import warnings
from collections import Counter
from contextlib import suppress

import torch.distributed as dist

from xla_data._errors import XlaDataWarning

_asked = Counter[str]()


def compare_with_other_ranks(subject: str, choice: str, url: str) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    # Numbered, because one job may read the same files through two caches.
    _asked[subject] += 1
    key, first = f"xla_data/shuffle/{subject}/{_asked[subject]}", choice
    with suppress(RuntimeError, NotImplementedError):  # Not every kind of store can do this.
        store = dist.distributed_c10d._get_default_store()
        first = store.compare_set(key, "", choice).decode()
    if first != choice:
        warnings.warn(
            f"This rank reads {url} and the files beside it with {choice}, but another rank with "
            f"{first}. Ranks that share global batches will then repeat some records and miss "
            "others. Give every host the same FileCache limit and the same paths.",
            XlaDataWarning,
            stacklevel=2,
        )
