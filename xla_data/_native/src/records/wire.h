// Protobuf's wire format, with every length checked against its message.
#pragma once

#include "span.h"

namespace xd {

// Of unknown groups, the only fields that a reader must descend into. Protobuf's own limit.
inline constexpr int kMaxNesting = 100;

enum class Wire : uint8_t { kVarint, kFixed64, kSized, kGroup, kGroupEnd, kFixed32 };

struct Field {
  uint32_t number;
  Wire wire;
  Span bytes;  // of the value, without tag or length

  bool is_message(uint32_t wanted) const { return number == wanted && wire == Wire::kSized; }
};

[[noreturn, gnu::cold, gnu::noinline]] inline void malformed(const char* why) {
  throw Failure{"malformed", why};
}

class Fields {
 public:
  explicit Fields(Span message) : at_(message.data()), end_(at_ + message.size()) {}

  bool more() const { return at_ != end_; }

  [[gnu::always_inline]] Field next() {
    // Nearly every field of an Example is a message with a one-byte tag.
    if (const uint8_t tag = *at_; (tag & 0x87) == 2 && tag > 7) [[likely]] {
      ++at_;
      return {static_cast<uint32_t>(tag >> 3), Wire::kSized, take(varint(5))};
    }
    const Field field = any_field(0);
    if (field.wire == Wire::kGroupEnd) malformed("a group ends that never began");
    return field;
  }

 private:
  [[gnu::always_inline]] uint64_t varint(int most_bytes) {
    uint64_t value = 0;
    for (int i = 0; i < most_bytes; ++i) {
      if (at_ == end_) malformed("a varint runs past the end of its message");
      value |= uint64_t{*at_ & 0x7fu} << (7 * i);
      if (*at_++ < 0x80) return value;
    }
    malformed("a varint is too long");
  }

  [[gnu::always_inline]] Span take(uint64_t size) {
    if (size > static_cast<size_t>(end_ - at_)) {
      malformed("a field runs past the end of its message");
    }
    at_ += size;
    return {at_ - size, size};
  }

  [[gnu::noinline]] Field any_field(int depth) {
    const uint64_t tag = varint(5);
    if (tag < 8 || tag >> 32) malformed("a field has an impossible number");
    const auto number = static_cast<uint32_t>(tag >> 3);
    const auto wire = static_cast<Wire>(tag & 7);
    const uint8_t* start = at_;
    switch (wire) {
      case Wire::kVarint: varint(10); break;
      case Wire::kFixed64: take(8); break;
      case Wire::kFixed32: take(4); break;
      case Wire::kSized: return {number, wire, take(varint(5))};
      case Wire::kGroup: skip_group(number, depth + 1); break;
      case Wire::kGroupEnd: break;
      default: malformed("a field has an unknown wire type");
    }
    return {number, wire, {start, at_}};
  }

  void skip_group(uint32_t number, int depth) {
    if (depth > kMaxNesting) throw Failure{"too_deep"};
    for (;;) {
      const Field field = any_field(depth);
      if (field.wire != Wire::kGroupEnd) continue;
      if (field.number != number) malformed("a group ends with another's number");
      return;
    }
  }

  const uint8_t* at_;
  const uint8_t* end_;
};

// Calls visit(bytes) for each occurrence of a message, string or bytes field.
template <class Visit>
inline void each_message(Span message, uint32_t number, Visit visit) {
  for (Fields fields(message); fields.more();) {
    if (const Field field = fields.next(); field.is_message(number)) visit(field.bytes);
  }
}

}  // namespace xd
