// Stores the entries that hold one number, which are nearly all of tabular data:
//   0x0a size { 0x0a size { name } 0x12 size { list tag, size { 0x0a size { number } } } }
// A column has a pattern of those bytes for each size of its number, so one comparison tells the
// name, the framing and the range at once. No branch depends on which column comes next, since
// writers order features as they please and a shuffle mixes writers.
#pragma once

#include "column.h"

namespace xd {

// Where one column's rows go, and the last row in which it had an entry.
struct Destination {
  uint8_t* rows = nullptr;
  size_t row = ~size_t{0};
};

inline constexpr size_t kHalf = 32;  // of the longest entry that has a pattern

// Matches whatever equals `bytes` in the bits of `mask`.
struct alignas(64) MaskedBytes {
  uint8_t bytes[kHalf], mask[kHalf];
};

class ScalarTable {
 public:
  explicit ScalarTable(const std::vector<Column>& columns);

  // Stores entries from the start of `map`, which lies in a Buffer, until one matches no pattern
  // or repeats a column. Returns that entry's start, and adds the number stored to `stored`.
  // A store may spill into the column's next rows, which must still be unset.
  const uint8_t* store(Span map, Destination* destinations, size_t row, size_t& stored) const;

 private:
  struct Pattern {
    MaskedBytes halves[2];
    uint64_t number_bits;  // of the word at the number
    uint32_t column;
    uint8_t row_bytes;
  };

  struct Hash {
    uint64_t multiplier;
    int shift;
    size_t operator()(const uint8_t* entry) const;
  };

  static Pattern pattern_of(const Column& column, size_t number_size);
  // Returns how many patterns found their slot taken, and so leave their entries to the caller.
  size_t fill();
  template <class Kernel>
  const uint8_t* store_with(Span map, Destination* destinations, size_t row, size_t& stored) const;
  const uint8_t* store_avx2(Span map, Destination* destinations, size_t row, size_t& stored) const;

  std::vector<Pattern> patterns_;
  std::vector<uint32_t> slots_;  // places in patterns_; a free slot names the first
  Hash hash_;
};

}  // namespace xd
