"""Turns `features.json` into the specs of what TensorFlow Datasets stores in each Example."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from xla_data._errors import SchemaError
from xla_data._formats.tfrecord.features import Bytes, Feature, Float, Int64, Shape

# The stem of a class name or of a field of the current format -> its kind here.
_KINDS = {
    "featuresDict": "dict",
    "sequence": "sequence",
    "dataset": "sequence",
    "tensor": "tensor",
    "scalar": "tensor",
    "audio": "tensor",
    "boundingBox": "box",
    "bBoxFeature": "box",
    "classLabel": "label",
    "image": "bytes",
    "labeledImage": "bytes",
    "text": "bytes",
    "video": "video",
    "translation": "translation",
    "translationVariableLanguages": "translations",
}


@dataclass(frozen=True)
class _Leaf:
    dtype: str
    shape: Shape = ()
    sequences: int = 0
    """How many of the leading dimensions come from enclosing sequences."""
    optional: bool = False


def features_of(tree: dict[str, Any], url: str) -> dict[str, Feature]:
    return {
        name: spec
        for path, leaf in sorted(_leaves(tree, "", url))
        for name, spec in _specs(path, leaf, url)
    }


def _unwrap(node: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    if "type" in node:  # Older releases name a class, and give its content as JSON or as text.
        name, content = node["type"].rpartition(".")[2], node["content"]
        content = json.loads(content) if isinstance(content, str) else content
        kind = _KINDS.get(name[0].lower() + name[1:])
        if kind == "dict" and "proto_cls" not in node:
            return kind, {"features": content}
        if kind != "dict":
            content = {_camel(key): value for key, value in content.items()}
        return kind, content
    for field, kind in _KINDS.items():
        if field in node:
            return kind, node[field]
    if "jsonFeature" in node:
        content = node["jsonFeature"]["json"]
        return _unwrap({"type": node["pythonClassName"], "content": content})
    return None, {}


def _camel(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def _leaves(node: dict[str, Any], path: str, url: str) -> Iterator[tuple[str, _Leaf]]:
    kind, content = _unwrap(node)
    prefix = f"{path}/" if path else ""
    if kind == "dict":
        for name, child in content.get("features", {}).items():
            yield from _leaves(child, prefix + name, url)
    elif kind == "sequence":
        length = _size(content.get("length"))
        for name, leaf in _leaves(content["feature"], path, url):
            yield name, replace(leaf, shape=(length, *leaf.shape), sequences=leaf.sequences + 1)
    elif kind == "tensor":
        yield from _tensor(content, path)
    elif kind == "box":
        yield path, _Leaf("float32", (4,))
    elif kind == "label":
        yield path, _Leaf("int64")
    elif kind == "bytes":
        yield path, _Leaf("int64", (None,)) if content.get("useEncoder") else _Leaf("string")
    elif kind == "video":
        yield path, _Leaf("string", _shape(content["shape"])[:1], sequences=1)
    elif kind == "translations" or content.get("variableLanguagesPerExample"):
        for name in ("language", "translation"):
            yield prefix + name, _Leaf("string", (None,), sequences=1)
    elif kind == "translation":
        for name in content["languages"]:
            yield prefix + name, _Leaf("string")
    else:
        raise SchemaError(
            f"{url}: feature {path!r} is a {node.get('pythonClassName') or node.get('type')}, "
            "whose stored form only its own code knows. Pass features= to from_tfds; "
            "`xla-data inspect` on a shard prints them."
        )


def _tensor(content: dict[str, Any], path: str) -> Iterator[tuple[str, _Leaf]]:
    shape = _shape(content.get("shape", ()))
    optional = content.get("optional", False)
    if content.get("lazyDecode") or (content.get("encoding") or "none").lower() != "none":
        leaf = _Leaf("string", optional=optional)
    else:
        leaf = _Leaf(content["dtype"], shape, optional=optional)
    if shape.count(None) > 1:
        yield f"{path}/shape", _Leaf("int32", (len(shape),), optional=optional)
        yield f"{path}/value", leaf
    else:
        yield path, leaf


def _shape(shape: Any) -> Shape:
    return tuple(map(_size, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _size(size: Any) -> int | None:
    return None if size is None or int(size) < 0 else int(size)


def _specs(path: str, leaf: _Leaf, url: str) -> Iterator[tuple[str, Feature]]:
    if leaf.sequences < 2:
        yield path, _spec(path, leaf, url)
        return
    flat = replace(leaf, shape=(None, *leaf.shape[leaf.sequences :]))
    yield f"{path}/ragged_flat_values", _spec(path, flat, url)
    for level in range(leaf.sequences - 1):
        yield f"{path}/ragged_row_lengths_{level}", Int64((None,))


def _spec(path: str, leaf: _Leaf, url: str) -> Feature:
    shape = (None,) if None in leaf.shape[1:] or 0 in leaf.shape else leaf.shape
    # TensorFlow Datasets fills an absent optional value with the least of its dtype.
    fill = leaf.optional and None not in shape
    if leaf.dtype in ("string", "object", "str", "bytes"):
        return Bytes(shape, b"" if fill else None)
    # A uint64 is stored as the int64 of the same bits.
    dtype = getattr(torch, "int64" if leaf.dtype == "uint64" else leaf.dtype, None)
    if not isinstance(dtype, torch.dtype) or dtype.is_complex:
        raise SchemaError(
            f"{url}: feature {path!r} has the dtype {leaf.dtype!r}, which cannot be read. "
            "Pass features= to from_tfds, and leave it out."
        )
    if dtype.is_floating_point:
        least = max(torch.finfo(dtype).min, torch.finfo(torch.float32).min)
        return Float(shape, least if fill else None, dtype)
    lowest = 0 if dtype == torch.bool else torch.iinfo(dtype).min
    return Int64(shape, lowest if fill else None, dtype)
