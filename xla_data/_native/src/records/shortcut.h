// Stores numbers of a fixed shape straight from a record, if they are spelled as every writer does:
//   0x12 size { list tag, size { 0x0a size { numbers } } }
// It declines anything else, errors included, and leaves that to the general path.
#pragma once

#include "column.h"

namespace xd {

class Shortcut {
 public:
  Shortcut() = default;
  // `rows` is a Buffer's data, with room for the whole batch.
  Shortcut(const Column& column, uint8_t* rows)
      : rows_(rows), row_bytes_(column.unit * column.dtype->size), column_(&column) {}

  explicit operator bool() const { return rows_; }
  size_t row_bytes() const { return row_bytes_; }

  // Any count of numbers, from an entry that starts with a name of under 128 bytes.
  bool store_list(Span entry, size_t row, Buffer& scratch) const {
    if (!rows_ || entry.size() < 2 || entry[0] != 0x0a || entry[1] >= 0x80) return false;
    Span value = entry.subspan(2 + entry[1]);  // the caller has checked the name's length
    if (!unwrap(value, 0x12) || !unwrap(value, list_tag()) || !unwrap(value, 0x0a)) return false;
    const size_t count = column_->unit;
    const auto convert = column_->dtype->convert;
    uint8_t* out = rows_ + row * row_bytes_;
    try {
      if (column_->kind == Kind::kFloat) {
        if (value.size() != 4 * count) return false;
        if (convert) {
          convert(value.data(), count, out);
        } else {
          std::memcpy(out, value.data(), 4 * count);
        }
      } else {
        if (value.empty() || value.back() >= 0x80 || count_varints(value) != count) return false;
        decode_varints(value, convert ? scratch.resize(8 * count) : out);
        if (convert) convert(scratch.data(), count, out);
      }
    } catch (const Failure&) {
      return false;  // a later entry may yet replace this one
    }
    return true;
  }

 private:
  uint8_t list_tag() const {
    return static_cast<uint8_t>(static_cast<int>(column_->kind) << 3 | 2);
  }

  // Steps into a message that consists of one field with this tag, of under 16 KiB.
  static bool unwrap(Span& message, uint8_t tag) {
    if (message.size() < 2 || message[0] != tag) return false;
    size_t start = 2, size = message[1];
    if (size >= 0x80) {
      if (message.size() < 3 || message[2] >= 0x80) return false;
      size = (size & 0x7f) | size_t{message[start++]} << 7;
    }
    message = message.subspan(start);
    return message.size() == size;
  }

  uint8_t* rows_ = nullptr;
  size_t row_bytes_ = 0;
  const Column* column_ = nullptr;
};

}  // namespace xd
