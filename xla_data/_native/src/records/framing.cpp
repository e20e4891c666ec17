#include "framing.h"

#include "crc32c.h"

namespace xd {
namespace {

uint32_t masked(uint32_t crc) { return std::rotr(crc, 15) + 0xa282ead8; }

bool header_is_sound(const uint8_t* header) {
  return masked(crc32c({header, 8})) == load<uint32_t>(header + 8);
}

}  // namespace

void check_header(const uint8_t* header, size_t size) {
  if (!header_is_sound(header)) throw Failure{"length_crc"};
  if (const auto length = load<uint64_t>(header); length != size) {
    throw Failure{"misplaced", "its payload has " + std::to_string(length) + " bytes, where " +
                                   std::to_string(size) + " were expected"};
  }
}

void check_footer(const uint8_t* footer, uint32_t payload_crc) {
  if (masked(payload_crc) != load<uint32_t>(footer)) throw Failure{"payload_crc"};
}

Span unframe(Span record) {
  const Span payload = record.subspan(kHeaderBytes, record.size() - kFrameBytes);
  check_header(record.data(), payload.size());
  check_footer(record.last(kFooterBytes).data(), crc32c(payload));
  return payload;
}

void frame(Span payload, uint8_t* out) {
  store<uint64_t>(out, payload.size());
  store(out + 8, masked(crc32c({out, 8})));
  if (!payload.empty()) std::memcpy(out + kHeaderBytes, payload.data(), payload.size());
  // From the copy, so that a caller's concurrent write cannot make the two disagree.
  store(out + kHeaderBytes + payload.size(), masked(crc32c({out + kHeaderBytes, payload.size()})));
}

Scan scan(Span data, bool check_payloads) {
  Scan result;
  const auto stopped = [&](const char* why, size_t size) {
    result.stop = why;
    result.size = size;
    return std::move(result);
  };
  for (size_t offset = 0;;) {
    result.offsets.append_int64(offset);
    const Span rest = data.subspan(offset);
    if (rest.empty()) return result;
    if (rest.size() < kHeaderBytes) return stopped("partial", 0);
    if (!header_is_sound(rest.data())) return stopped("length_crc", 0);
    const auto length = load<uint64_t>(rest.data());
    if (length > kMaxRecordBytes) return stopped("too_large", 0);
    const size_t size = length + kFrameBytes;
    if (size > rest.size()) return stopped("partial", size);
    if (check_payloads && masked(crc32c(rest.subspan(kHeaderBytes, length))) !=
                              load<uint32_t>(&rest[size - kFooterBytes])) {
      return stopped("payload_crc", size);
    }
    offset += size;
  }
}

int64_t find_header(Span data, size_t start) {
  for (; start < data.size() && data.size() - start >= kHeaderBytes; ++start) {
    if (load<uint64_t>(&data[start]) <= kMaxRecordBytes && header_is_sound(&data[start])) {
      return static_cast<int64_t>(start);
    }
  }
  return -1;
}

}  // namespace xd
