"""`bucket`: samples are padded to one of a few lengths, and batched with others of that length."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from xla_data._errors import UsageError
from xla_data._fingerprint.digest import fingerprint
from xla_data._ops.collate import collate
from xla_data._ops.contract import BaseDataset
from xla_data._ops.dataset import Dataset
from xla_data._ops.error_context import name_sample
from xla_data._ops.foreign import as_dataset
from xla_data._ops.indices import checked_indices
from xla_data._ops.merge import scattered
from xla_data._ops.rng import RngKey
from xla_data._ops.streams.base import Stream
from xla_data._ops.tokens.documents import TokenSpec, as_tensors
from xla_data._ops.tokens.lengths import MeasuredDocuments, measure
from xla_data._ops.tokens.transformers_layout import MASK, Layout, model_inputs, unbatched
from xla_data._order.bucketing import BucketOrder, inner_request
from xla_data._order.order import Indices, Order, OrderRequest
from xla_data._order.packing import Pieces
from xla_data._storage.files import PathLike
from xla_data._timing import stage


def bucket(
    dataset: Any,
    lengths: Sequence[int],
    *,
    key: str = "input_ids",
    truncate: bool = False,
    eos: int | None = None,
    layout: Layout | None = None,
    pad_value: int | Mapping[str, float] = 0,
    extra_keys: Sequence[str] = (),
    index_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Pads the tokens under `key` to the least of `lengths` that holds them.

    `xla_data.DataLoader` then fills each global batch from one bucket, so XLA compiles once for
    each length. Samples gain an `attention_mask`, 0 on padding, and keep their other features;
    those named in `extra_keys` have a value per token and are padded too. With
    `layout="transformers"` they gain `labels`, and lose the features that a model does not take.
    `eos` and `pad_value` are as in `pack`.

    The first call reads every document, and stores their lengths in `index_dir`.
    """
    given = list(lengths) if isinstance(lengths, Sequence | np.ndarray) else []
    if not given or not all(isinstance(length, Integral) and length > 0 for length in given):
        raise UsageError(f"lengths must be positive integers, as in [128, 512], not {lengths!r}.")
    if isinstance(dataset, Stream):
        raise UsageError(
            "bucket() sorts all samples by length, and a stream has no index. Use pack(), or "
            "bucket a dataset and give that to the loader."
        )
    widths = sorted(set(map(int, given)))
    spec, source = TokenSpec.parse(key, extra_keys, pad_value, eos, layout), as_dataset(dataset)
    source._require_any_order("The dataset", "bucket")
    documents = measure(source, spec, index_dir, storage_options)
    longest = int(documents.lengths.argmax())
    if (count := int(documents.lengths[longest]) + (eos is not None)) > widths[-1] and not truncate:
        raise UsageError(
            f"{name_sample(source, longest)} has {count} tokens, but the largest bucket holds "
            f"{widths[-1]}. Add a larger one, or pass truncate=True."
        )
    return BucketedDataset(documents, widths)


class BucketedDataset(Dataset):
    def __init__(self, documents: MeasuredDocuments, widths: list[int]) -> None:
        self._measured, self._source, self._widths = documents, documents.source, np.array(widths)
        self._eos = int(documents.spec.eos is not None)
        buckets = np.searchsorted(self._widths[:-1] - self._eos, documents.lengths)
        self._buckets = buckets.astype(np.min_scalar_type(len(widths)))
        self._digest = fingerprint(self._buckets)

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return f"bucket({self._source!r}, {self._widths.tolist()})"

    def __getitems__(self, indices: Sequence[int] | Indices) -> list[Any]:
        checked = checked_indices(indices, len(self))
        return self._padded(checked, self._key_for(checked))

    def _parents(self) -> Sequence[BaseDataset]:
        return (self._source,)

    @property
    def _shapes_vary(self) -> bool:
        return len(self._widths) > 1

    def _samples(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        buckets = self._buckets[indices]
        groups = [np.flatnonzero(buckets == each) for each in np.unique(buckets)]
        parts = [(rows, self._padded(indices[rows], rng_key)) for rows in groups]
        return scattered(parts, len(indices))

    def _batch(self, indices: Indices, rng_key: RngKey) -> Any:
        return collate(self._padded(indices, rng_key))

    def _padded(self, indices: Indices, rng_key: RngKey) -> list[Any]:
        """Under another's sampler a batch mixes buckets, and takes the largest among them."""
        spec, width = self._measured.spec, self._widths[self._buckets[indices].max(initial=0)]
        samples = self._source._samples(indices, rng_key)
        with stage("collate"):
            columns = self._measured.columns(samples, indices)
            masks = [np.ones(len(tokens), np.int32) for tokens in columns[spec.key]]
            if spec.layout is None:
                masks = spec.per_token(samples, MASK, self._measured.namer(indices), masks, masks)
            sizes = np.minimum(spec.lengths(columns) + self._eos, width)
            numbers = np.arange(len(indices))
            pieces = Pieces(numbers, numbers, np.zeros_like(numbers), sizes)
            batch = as_tensors(spec.fill({**columns, MASK: masks}, pieces, width))
            batch[MASK] = batch[MASK].long()
            if spec.layout:
                unpredictable = (batch[MASK].numpy() == 0) | (np.arange(width) == 0)
                return unbatched(model_inputs(batch, spec.key, unpredictable))
            pairs = zip(samples, unbatched(batch), strict=True)
            return [{**old, **new} if isinstance(old, Mapping) else new for old, new in pairs]

    def _identity(self) -> dict[str, Any]:
        return {"kind": "bucket", "layout": self._digest, "source": self._source._identity()}

    def _fingerprint(self) -> str:
        settings = self._widths, *self._measured.spec.settings()
        return fingerprint("bucket", self._source._fingerprint(), settings)

    def _order(self, request: OrderRequest) -> Order | None:
        inner = inner_request(request)
        if not self._shapes_vary:
            return self._source._order(replace(request, indices=inner.indices))
        if request.shuffle:
            return BucketOrder(self._buckets, request, self._source._order(inner), None)
        return BucketOrder(self._buckets, request, None, self._source._layout())
