"""Settles one type for each column from the Arrow schemas of all the files."""

import base64
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from xla_data._errors import SchemaError
from xla_data._formats.tables.columns import Column, Spec, Specs, missing_column, type_conflict


def encode_schema(schema: pa.Schema) -> str:
    """As JSON-safe text, without the metadata that would set each file apart."""
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


def settle_columns(specs: Specs | None, files: Sequence[tuple[str, str]]) -> list[Column]:
    """`files` are URLs with encoded schemas. Narrow numbers widen to the widest of their kind."""
    urls = {text: url for url, text in reversed(files)}
    schemas = {
        urls[text]: pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
        for text in dict.fromkeys(text for _, text in files)
    }
    if specs is None:
        specs = dict.fromkeys(name for schema in schemas.values() for name in schema.names)
    return [_settled(name, spec, schemas) for name, spec in specs.items()]


def _settled(name: str, spec: Spec, schemas: dict[str, pa.Schema]) -> Column:
    column = Column(name, spec, None)
    settled, source = pa.null(), ""
    for url, schema in schemas.items():
        places = schema.get_all_field_indices(name)
        if len(places) > 1:
            raise SchemaError(f"{url} has two columns named {name!r}. Leave it out with columns=.")
        if not places and not column.has_default:
            raise missing_column(name, url, schema.names)
        kind = plain_type(schema.field(places[0]).type) if places else pa.null()
        if (wider := _common_type(settled, kind)) is None:
            raise type_conflict(name, (source, settled), (url, kind))
        if wider != settled:
            settled, source = wider, url
    is_list = pa.types.is_list(settled)
    dtype = _dtype(settled.value_type if is_list else settled)
    return Column(name, spec, dtype, is_list and dtype is not None)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """One spelling for the types that give the same Python values."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        stored = plain_type(kind.storage_type)
        return stored if types.is_list(stored) else kind  # Tensors are stored as lists.
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_struct(kind):
        return pa.struct({field.name: plain_type(field.type) for field in kind})
    if hasattr(kind, "value_type") and not types.is_map(kind):
        return pa.list_(plain_type(kind.value_type))
    return kind


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_list(first) and pa.types.is_list(second):
        inner = _common_type(first.value_type, second.value_type)
        return None if inner is None else pa.list_(inner)
    one, other = _dtype(first), _dtype(second)
    if one is not None and other is not None:
        wider = np.promote_types(one, other)
        alike = len({dtype.kind.replace("u", "i") for dtype in (one, other, wider)}) == 1
        return pa.from_numpy_dtype(wider) if alike else None
    if first.id != second.id:
        return None
    try:
        schemas = [pa.schema({"": first}), pa.schema({"": second})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _dtype(kind: pa.DataType) -> np.dtype | None:
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if pa.types.is_integer(kind):
        return np.dtype(f"{'i' if pa.types.is_signed_integer(kind) else 'u'}{kind.byte_width}")
    return None
