"""The job for the user's own TFRecord files, with their features inferred."""

from dataclasses import replace
from typing import Any

from xla_data._bench.jobs import training
from xla_data._bench.jobs.job import BATCH_SIZE, Job, Setup, dataset_job
from xla_data._bench.wording import counted
from xla_data._errors import UsageError
from xla_data._formats.tfrecord import features as specs
from xla_data._formats.tfrecord.dataset import TFRecordDataset
from xla_data._formats.tfrecord.inference import infer_features
from xla_data._formats.tfrecord.survey import Survey
from xla_data._storage.store import Storage

_BATCH_BYTES = 16 << 20
_WARM_BYTES, _WARM_RECORDS = 256 << 20, 200_000
"""Data within both is cached in full first, as it would be from the second epoch on."""
_MOST_STEPS = 256
"""Of a feature list. The survey does not know how long they get."""


def files_job(paths: list[str], setup: Setup) -> Job:
    files = Storage().resolve(paths)
    survey = infer_features(paths)
    features, padded = static_features(survey)
    if not features:
        raise UsageError(
            f"There is nothing to load from {counted(len(files), 'file')}, starting with "
            f"{files[0].url}: {counted(survey.records, 'record')} and no features. Check the "
            "path, or look inside with `xla-data inspect`."
        )
    records = TFRecordDataset(paths, features)
    size = sum(file.size for file in files)
    batch_size = max(1, min(BATCH_SIZE, _BATCH_BYTES * len(records) // size))
    what = (
        f"{counted(len(records), 'record')} of {counted(len(features), 'feature')} in "
        f"{counted(len(files), 'file')}"
    )
    small = size <= _WARM_BYTES and len(records) <= _WARM_RECORDS
    job = dataset_job(records, what, setup, batch_size, training.reconstruct, warm=small)
    if padded:
        job.notes.append(f"Padded or cut to one shape: {counted(padded, 'feature')}.")
    if any(isinstance(spec, specs.Bytes) for spec in features.values()):
        job.notes.append("Bytes features, such as images, are read but not decoded.")
    return job


def static_features(survey: Survey) -> tuple[dict[str, Any], int]:
    """The inferred features with numbers padded, lest each batch compile, and how many were."""
    longest = {(row["name"], row["feature_list"]): row["max_len"] for row in survey.summary()}
    steps = {row["name"]: row["present"] for row in survey.summary() if row["feature_list"]}
    inferred = survey.features()
    static = {}
    for name, spec in inferred.items():
        is_list = isinstance(spec, specs.Sequence)
        feature = spec.feature if isinstance(spec, specs.Sequence) else spec
        static[name] = spec
        if isinstance(feature, specs.Bytes):
            continue
        if None in feature.shape:
            feature = replace(feature, pad_to=max(1, longest[name, is_list]), truncate=True)
        static[name] = feature
        if is_list:
            length = min(max(1, -(-steps[name] // survey.records)), _MOST_STEPS)
            static[name] = specs.Sequence(feature, pad_to=length, truncate=True)
    return static, sum(static[name] != spec for name, spec in inferred.items())
