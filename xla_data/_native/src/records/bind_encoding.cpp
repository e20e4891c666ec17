// Encodes a batch of columns as tf.train.Example payloads.
#include <nanobind/stl/string.h>

#include <vector>

#include "python.h"

namespace xd {
namespace {

// The fields of tf.train.Feature.
enum FeatureKind { kBytesList = 1, kFloatList = 2, kInt64List = 3 };

// Row r holds the bytes from offsets[r] to offsets[r + 1] of `values`.
struct SourceColumn {
  std::string name;
  int kind;
  Span values;
  std::span<const int64_t> offsets;

  Span row(size_t r) const { return values.subspan(offsets[r], offsets[r + 1] - offsets[r]); }
};

size_t varint_size(uint64_t value) { return (std::bit_width(value | 1) + 6) / 7; }
size_t field_size(size_t contents) { return 1 + varint_size(contents) + contents; }

void put_varint(uint8_t*& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) *out++ = static_cast<uint8_t>(value | 0x80);
  *out++ = static_cast<uint8_t>(value);
}

void put_header(uint8_t*& out, int field, size_t contents) {
  *out++ = static_cast<uint8_t>(field << 3 | 2);
  put_varint(out, contents);
}

void put_bytes(uint8_t*& out, Span bytes) { out = std::copy(bytes.begin(), bytes.end(), out); }

// Appends one entry of the map of features: {1: name, 2: {kind: {1: values}}}.
void append_entry(Buffer& entries, const SourceColumn& column, Span row) {
  size_t values = row.size();
  if (column.kind == kInt64List) {
    values = 0;
    for (size_t at = 0; at < row.size(); at += 8) values += varint_size(load<uint64_t>(&row[at]));
  }
  const size_t list = values || column.kind == kBytesList ? field_size(values) : 0;
  const size_t entry = field_size(column.name.size()) + field_size(field_size(list));
  uint8_t* out = entries.extend(field_size(entry));
  put_header(out, 1, entry);
  put_header(out, 1, column.name.size());
  put_bytes(out, as_span(column.name));
  put_header(out, 2, field_size(list));
  put_header(out, column.kind, list);
  if (list) put_header(out, 1, values);
  if (column.kind != kInt64List) return put_bytes(out, row);
  for (size_t at = 0; at < row.size(); at += 8) put_varint(out, load<uint64_t>(&row[at]));
}

void check(const SourceColumn& column, size_t rows) {
  const int64_t width = column.kind == kInt64List ? 8 : column.kind == kFloatList ? 4 : 1;
  bool sound = column.kind >= kBytesList && column.kind <= kInt64List &&
               column.offsets.size() == rows + 1;
  int64_t before = 0;
  for (const int64_t offset : column.offsets) {
    sound &= offset >= before && offset <= std::ssize(column.values) && offset % width == 0;
    before = offset;
  }
  if (!sound) throw nb::value_error("a column's offsets do not fit its values");
}

nb::list encode_examples(nb::handle given, size_t rows) {
  std::deque<HeldBytes> held;
  std::deque<Int64Array> offsets;
  std::vector<SourceColumn> columns;
  for (nb::handle column : given) {
    columns.push_back({nb::cast<std::string>(column[0]), nb::cast<int>(column[1]),
                       held.emplace_back(column[2]).span(),
                       span_of(offsets.emplace_back(nb::cast<Int64Array>(column[3])))});
    check(columns.back(), rows);
  }
  Buffer entries;
  std::vector<size_t> ends{0};
  without_gil([&] {
    for (size_t row = 0; row < rows; ++row) {
      for (const SourceColumn& column : columns) append_entry(entries, column, column.row(row));
      ends.push_back(entries.size());
    }
  });
  nb::list payloads;
  for (size_t row = 0; row < rows; ++row) {
    const Span features = entries.span().subspan(ends[row], ends[row + 1] - ends[row]);
    auto [payload, out] = blank_bytes(field_size(features.size()));
    put_header(out, 1, features.size());
    put_bytes(out, features);
    payloads.append(payload);
  }
  return payloads;
}

}  // namespace

void bind_encoding(nb::module_& module) { module.def("encode_examples", encode_examples); }

}  // namespace xd
