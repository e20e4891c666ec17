// A record is its payload's length (8 bytes), the length's CRC, the payload, and the payload's CRC.
#pragma once

#include "buffer.h"

namespace xd {

inline constexpr size_t kHeaderBytes = 12;
inline constexpr size_t kFooterBytes = 4;
inline constexpr size_t kFrameBytes = kHeaderBytes + kFooterBytes;
// The largest message that protobuf can write.
inline constexpr size_t kMaxRecordBytes = (size_t{1} << 31) - 1;

// Fails unless the header is sound and announces a payload of `size` bytes.
void check_header(const uint8_t* header, size_t size);
void check_footer(const uint8_t* footer, uint32_t payload_crc);

// The checked payload of one whole record, of at least kFrameBytes.
Span unframe(Span record);

// Writes payload.size() + kFrameBytes bytes.
void frame(Span payload, uint8_t* out);

struct Scan {
  Buffer offsets;  // int64: the bounds of the sound records
  const char* stop = "end";
  size_t size = 0;  // of the record at which the scan stopped, where known
};

Scan scan(Span data, bool check_payloads);

// The first offset from `start` on that holds a sound header, or -1.
int64_t find_header(Span data, size_t start);

}  // namespace xd
