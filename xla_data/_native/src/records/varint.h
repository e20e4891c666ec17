// Runs of packed varints. A run lies in a Buffer, and its last byte ends a varint.
#pragma once

#include "span.h"

namespace xd {

inline constexpr uint64_t kContinuationBits = 0x8080808080808080;

// Joins the low seven bits of each of a word's bytes.
inline uint64_t join_septets(uint64_t word) {
  word = (word & 0x007f007f007f007f) | ((word & 0x7f007f007f007f00) >> 1);
  word = (word & 0x00003fff00003fff) | ((word & 0x3fff00003fff0000) >> 2);
  return (word & 0x000000000fffffff) | ((word & 0x0fffffff00000000) >> 4);
}

// Masks of a word's first 0 to 8 bytes.
inline constexpr uint64_t kFirstBytes[] = {
    0, 0xff, 0xffff, 0xffffff, 0xffffffff, 0xffffffffff, 0xffffffffffff, 0xffffffffffffff,
    0xffffffffffffffff};

size_t count_varints(Span run);

// Writes count_varints(run) int64 values into a Buffer. Fails on a varint over ten bytes.
void decode_varints(Span run, uint8_t* out);

}  // namespace xd
