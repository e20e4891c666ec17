"""`ImageFolder`: a folder for each class, with an image in each file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from xla_data._blocks.dataset import FileDataset
from xla_data._blocks.format import DataFile, Integers, RecordFormat, RecordIndex, Records
from xla_data._errors import NotFoundError
from xla_data._storage.file_cache import FileCache
from xla_data._storage.files import PathLike, StoredFile, basename, normalize, redact
from xla_data._storage.store import Storage

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


class ImageFolder(FileDataset):
    """`{"image": bytes, "label": int}` for each image under `root`, local or in a bucket.

    The classes, their numbers and the order are torchvision's, and so are the attributes `classes`,
    `class_to_idx` and `targets`. Hidden files and folders are left out.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        cache: FileCache | None = None,
        index_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        images = _images_by_class(Storage(storage_options), normalize(root).rstrip("/"))
        self.classes = list(images)
        self.class_to_idx = {name: label for label, name in enumerate(images)}
        self._labels = np.repeat(np.arange(len(images)), list(map(len, images.values())))
        files = [file for of_class in images.values() for file in of_class]
        format = _ImageFormat(self._labels)
        super().__init__(
            files, format, cache=cache, index_dir=index_dir, storage_options=storage_options
        )

    @property
    def targets(self) -> list[int]:
        return list(self._labels.tolist())


class _ImageFormat(RecordFormat):
    whole_files = True
    runs_python = False

    def __init__(self, labels: Integers) -> None:
        self._labels = labels

    def index(self, file: DataFile) -> RecordIndex:
        return RecordIndex([0, file.size])

    def read(self, records: Records) -> dict[str, Any]:
        return {"image": list(records), "label": torch.from_numpy(self._labels[records.files])}

    def read_samples(self, records: Records) -> list[Any]:
        labels = self._labels[records.files].tolist()
        return [{"image": image, "label": n} for image, n in zip(records, labels, strict=True)]


def _images_by_class(storage: Storage, root: str) -> dict[str, list[StoredFile]]:
    names = sorted(basename(folder.rstrip("/")) for folder in storage.subfolders(root))
    images: dict[str, list[StoredFile]] = {name: [] for name in names if not name.startswith(".")}
    if not images:
        raise NotFoundError(
            f"{redact(root)} has no class folders. Name the folder that holds one for each class."
        )
    # torchvision takes a folder's own files before those of the folders in it.
    for file in sorted(storage.list(root, recursive=True), key=lambda f: f.url.rpartition("/")):
        path = file.url[len(redact(root)) :]
        name = path.split("/")[1]
        if name in images and "/." not in path and path.lower().endswith(_EXTENSIONS):
            images[name].append(file)
    if empty := [name for name, files in images.items() if not files]:
        raise NotFoundError(
            f"These class folders of {redact(root)} hold no image: {', '.join(empty[:10])}. Fill "
            f"or remove them. An image's name ends in one of {' '.join(_EXTENSIONS)}."
        )
    return images
