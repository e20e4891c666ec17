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
      : rows_(rows),
        row_bytes_(column.unit * column.dtype->size),
        integer_mask_(column.kind == Kind::kInt64 ? ~uint64_t{0} : 0),
        column_(&column) {
    if (column.unit == 1 && !column.dtype->convert) {
      scalar_sizes_ = integer_mask_ ? 0b1'1111'1110 : 1 << 4;
      scalar_header_ = 0x000a02000412 + (uint64_t{list_tag()} << 16);
    }
  }

  explicit operator bool() const { return rows_; }
  size_t row_bytes() const { return row_bytes_; }

  // One number of up to eight bytes, which is nearly all of tabular data. Floats and integers take
  // the same branches, since they come in no predictable order. `value` is under 128 bytes.
  [[gnu::always_inline]] bool store_scalar(Span value, size_t row) const {
    const size_t size = value.size() - 6;
    if (size > 8 || !(scalar_sizes_ >> size & 1)) return false;
    const uint64_t header = load<uint64_t>(value.data()) & kFirstBytes[6];
    const uint64_t word = load<uint64_t>(value.data() + 6) & kFirstBytes[size];
    const uint64_t misplaced_ends = (word ^ kFirstBytes[size - 1]) & kContinuationBits;
    if ((header ^ (scalar_header_ + size * 0x010001000100)) | (misplaced_ends & integer_mask_)) {
      return false;
    }
    // Half of a float's word spills into the next row, which is still unset.
    store(rows_ + row * row_bytes_, word ^ ((word ^ join_septets(word)) & integer_mask_));
    return true;
  }

  // Any count of numbers, from an entry that starts with a name of under 128 bytes.
  bool store_list(Span entry, size_t row, Buffer& scratch) const {
    if (!rows_ || entry.size() < 2 || entry[0] != 0x0a || entry[1] >= 0x80) return false;
    Span value = entry.subspan(2 + entry[1]);  // the caller has checked the name's length
    if (!unwrap(value, 0x12) || !unwrap(value, list_tag()) || !unwrap(value, 0x0a)) return false;
    const size_t count = column_->unit;
    const auto convert = column_->dtype->convert;
    uint8_t* out = rows_ + row * row_bytes_;
    try {
      if (!integer_mask_) {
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
  uint64_t integer_mask_ = 0;
  uint64_t scalar_sizes_ = 0;  // a bit for each size that a lone number can have
  uint64_t scalar_header_ = 0;
  const Column* column_ = nullptr;
};

}  // namespace xd
