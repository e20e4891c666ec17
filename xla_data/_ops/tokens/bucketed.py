"""`bucket`: samples are padded to one of a few lengths, and batched with others of that length."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.collate import collate
from xla_data._ops.dataset import Dataset, Lookahead, RngKey, Upcoming, checked_indices
from xla_data._ops.error_context import describe, name_sample
from xla_data._ops.foreign import adopt
from xla_data._ops.nesting import inner_order, saved_settings
from xla_data._ops.tokens.documents import Documents
from xla_data._ops.tokens.lengths import LengthIndex, length_index
from xla_data._order.bucketing import BucketOrder
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._storage.files import PathLike
from xla_data._timing import stage

_MASK = "attention_mask"


def bucket(
    dataset: Any,
    lengths: Sequence[int],
    *,
    key: str = "input_ids",
    truncate: bool = False,
    pad_value: int = 0,
    extra_keys: Sequence[str] = (),
    index_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Pads the tokens under `key` to the least of `lengths` that holds them.

    `xla_data.DataLoader` then fills each global batch from one bucket, so XLA compiles once for
    each length. Samples gain an `attention_mask`, 0 on padding, and keep their other features;
    those named in `extra_keys` have a value per token and are padded too.

    The first call reads every document, and stores their lengths in `index_dir`.
    """
    given = list(lengths) if isinstance(lengths, Sequence | np.ndarray) else []
    if not given or not all(isinstance(length, Integral) and length > 0 for length in given):
        raise UsageError(f"lengths must be positive integers, as in [128, 512], not {lengths!r}.")
    widths = sorted(set(map(int, given)))
    documents = Documents(adopt(dataset), key, extra_keys, pad_value)
    index = length_index(documents, index_dir, storage_options)
    longest = int(index.lengths.argmax())
    if index.lengths[longest] > widths[-1] and not truncate:
        raise UsageError(
            f"{name_sample(documents.source, longest)} has {index.lengths[longest]} tokens, but "
            f"the largest bucket holds {widths[-1]}. Add a larger one, or pass truncate=True."
        )
    return BucketedDataset(documents, index, widths)


class BucketedDataset(Dataset):
    def __init__(self, documents: Documents, index: LengthIndex, widths: list[int]) -> None:
        self._documents, self._index, self._widths = documents, index, np.array(widths)
        self._source = source = documents.source
        self._is_random = source._is_random
        buckets = np.searchsorted(self._widths[:-1], index.lengths)
        self._buckets = buckets.astype(np.min_scalar_type(len(widths)))
        self._layout_digest = fingerprint(self._buckets)

    @property
    def _runs_python(self) -> bool:
        return self._source._runs_python

    @property
    def _shapes_vary(self) -> bool:
        return len(self._widths) > 1

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return f"bucket({self._source!r}, {self._widths.tolist()})"

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self._alike(checked_indices(indices, len(self)), self._rng_key)

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        return self._padded(indices, rng_key, self._widths[self._buckets[indices]])

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return collate(self._alike(indices, rng_key))

    def _alike(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        """Under another's sampler a batch mixes buckets, and takes the largest among them."""
        width = self._widths[self._buckets[indices].max(initial=0)]
        return self._padded(indices, rng_key, np.full(len(indices), width))

    def _padded(self, indices: Indices, rng_key: RngKey, widths: Indices) -> list[Any]:
        samples = self._documents.read(indices, rng_key)
        with stage("collate"):
            return list(map(self._pad, samples, indices.tolist(), widths.tolist()))

    def _pad(self, sample: Mapping[str, Any], index: int, width: int) -> dict[str, Any]:
        documents = self._documents
        columns = documents.columns(sample, index)
        count = len(columns[documents.key])
        self._index.check(documents, index, count)
        if _MASK in sample:
            columns[_MASK] = documents.values(sample, _MASK, index)[:count].astype(np.int64)
        else:
            columns[_MASK] = np.ones(count, np.int64)
        result = dict(sample)
        for key, values in columns.items():
            padded = documents.blank(key, (width,), [values])
            padded[: len(values)] = values[:width]
            result[key] = torch.from_numpy(padded)
        return result

    def _origin(self, index: int) -> str | None:
        return describe(self._source, index)

    def _identity(self) -> dict[str, Any]:
        return {"kind": "bucket", "layout": self._layout_digest, "source": self._source._identity()}

    def _fingerprint(self) -> str:
        settings = self._widths, self._documents.keys, self._documents.pad_value
        return fingerprint("bucket", self._source._fingerprint(), settings)

    def _order(self, request: OrderRequest) -> Order | None:
        if not self._shapes_vary:
            return self._source._order(request)
        base = None
        if request.shuffle:
            saved = saved_settings(request, "bucket").get("source")
            # Buckets drift apart in the source's order, by more than a slice of a shard may last.
            base = inner_order(
                self._source, request.seed, request.batch_size, saved, whole_shards=True
            )
        return BucketOrder(self._buckets, request, base)

    def _lookahead(self, upcoming: Upcoming) -> Lookahead | None:
        return self._source._lookahead(upcoming)
