#include "column.h"

namespace xd {
namespace {

[[noreturn, gnu::cold]] void mismatch(const Column& column, const std::string& what) {
  throw Failure{"schema", (column.is_list ? "a step of feature list '" : "feature '") +
                              column.name + "' " + what};
}

std::string has(size_t count) {
  return "has " + std::to_string(count) + (count == 1 ? " value" : " values");
}

// How many of its `count` values a row keeps.
size_t checked_count(const Column& column, size_t count) {
  if (!column.ragged) {
    if (count == column.unit) return count;
    mismatch(column, has(count) + ", but its shape needs " + std::to_string(column.unit) +
                         ". Correct the shape, or use shape=(None,) if the length varies");
  }
  if (column.unit != 1 && count % column.unit) {
    mismatch(column, has(count) + ", but its shape needs a multiple of " +
                         std::to_string(column.unit) + ". Correct the shape");
  }
  if (!column.pad_to || count <= *column.pad_to) return count;
  if (column.truncate) return *column.pad_to;
  mismatch(column, has(count) + ", but pad_to leaves room for " + std::to_string(*column.pad_to) +
                       ". Raise pad_to, or pass truncate=True");
}

void append_value(const Column& column, Span value, ColumnValues& out) {
  out.values.append(value);
  if (column.kind == Kind::kBytes) out.sizes.append_int64(value.size());
}

void append_numbers(const Column& column, const Feature& feature, size_t count, size_t kept,
                    Buffer& values, Buffer& scratch) {
  const DType& dtype = *column.dtype;
  if (!dtype.convert && kept == count) {
    return feature.decode_numbers(values.extend(count * dtype.size));
  }
  feature.decode_numbers(scratch.resize(count * 8));
  if (!dtype.convert) return values.append(scratch.span().first(kept * dtype.size));
  try {
    dtype.convert(scratch.data(), kept, values.extend(kept * dtype.size));
  } catch (const Failure& overflow) {
    mismatch(column, "holds " + overflow.detail + ", which overflows " + std::string(dtype.name) +
                         ". Ask for a wider dtype");
  }
}

void append_padding(const Column& column, size_t count, ColumnValues& out) {
  const Span value = as_span(column.padding);
  if (column.kind == Kind::kBytes) {
    while (count--) append_value(column, value, out);
    return;
  }
  // Whole words of the repeated value; the last may reach into the slack.
  uint8_t word[8];
  for (size_t i = 0; i < 8; ++i) word[i] = value[i & (value.size() - 1)];
  const size_t size = count * value.size();
  uint8_t* at = out.values.extend(size);
  for (size_t done = 0; done < size; done += 8) std::memcpy(at + done, word, 8);
}

}  // namespace

void append_feature(const Column& column, const Feature& feature, ColumnValues& out,
                    Buffer& scratch) {
  const bool absent = feature.kind == Kind::kUnset;
  if (!absent && feature.kind != column.kind) {
    mismatch(column, std::string("holds ") + kKindNames[static_cast<int>(feature.kind)] +
                         " values, not " + kKindNames[static_cast<int>(column.kind)] +
                         ". Run `xla-data inspect` to see the file's features");
  }
  const size_t count = feature.count();
  const bool lacking = column.ragged ? absent : count == 0 && column.unit != 0;
  size_t kept;
  if (lacking && column.fallback) {
    kept = checked_count(column, column.fallback->size());
    for (size_t i = 0; i < kept; ++i) append_value(column, as_span((*column.fallback)[i]), out);
  } else if (lacking && (!column.ragged || column.required)) {
    mismatch(column, std::string(absent ? "is missing" : "is empty") +
                         " and has no default. Give it one, or run `xla-data inspect` to see the "
                         "file's features");
  } else {
    kept = checked_count(column, count);
    if (column.kind == Kind::kBytes) {
      for (size_t i = 0; i < kept; ++i) append_value(column, feature.runs[i], out);
    } else {
      append_numbers(column, feature, count, kept, out.values, scratch);
    }
  }
  if (column.pad_to) {
    append_padding(column, *column.pad_to - kept, out);
  } else if (column.ragged) {
    out.lengths.append_int64(kept);
  }
}

void flatten(const Column& column, ColumnValues& out) {
  const size_t rows = out.lengths.size() / 8, unit_bytes = column.unit * column.dtype->size;
  const size_t total = out.values.size() / unit_bytes, room = column.flat_pad_to.value_or(total);
  out.lengths.extend(8);
  for (size_t row = 0, offset = 0; row <= rows; ++row) {
    if (offset > room) {
      throw Failure{"schema",
                    "feature '" + column.name + "' " + has(total) +
                        " in this record's batch, but pad_to leaves room for " +
                        std::to_string(room) + ". Raise pad_to, or lower the batch size",
                    row - 1};
    }
    uint8_t* const at = out.lengths.data() + 8 * row;
    const size_t length = row < rows ? load<size_t>(at) : 0;
    store(at, offset);
    offset += column.unit == 1 ? length : length / column.unit;
  }
  const size_t padding = (room - total) * unit_bytes;
  std::memset(out.values.extend(padding), 0, padding);
}

}  // namespace xd
