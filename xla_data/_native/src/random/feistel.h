// The keyed shuffle of _order/permutation.py. Saved loader states rely on these exact values.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "cpu.h"

namespace xd {

struct Feistel {
  uint64_t length, height, width;  // the grid covers the length, and neither side passes 2^32
  std::array<uint64_t, 6> seeds;   // one for each round

  // In place.
  void operator()(std::span<uint64_t> cells) const {
#if defined(__x86_64__)
    if (uses(Simd::kAvx512)) return shuffle_avx512(cells);
#endif
    shuffle(cells);
  }

 private:
  // Cells go through each round in groups, since one alone is a long chain of multiplies.
  static constexpr size_t kGroup = 64;

#if defined(__x86_64__)
  __attribute__((target("avx512f,avx512dq"))) void shuffle_avx512(std::span<uint64_t> cells) const {
    shuffle(cells);
  }
#endif

  [[gnu::always_inline]] void shuffle(std::span<uint64_t> cells) const {
    for (size_t count; (count = std::min(cells.size(), kGroup)); cells = cells.subspan(count)) {
      network(cells.first(count));
      for (uint64_t& cell : cells.first(count)) {
        while (cell >= length) network({&cell, 1});
      }
    }
  }

  [[gnu::always_inline]] void network(std::span<uint64_t> cells) const {
    uint64_t rows[kGroup], columns[kGroup];
    for (size_t i = 0; i < cells.size(); ++i) {
      rows[i] = cells[i] / width;
      columns[i] = cells[i] % width;
    }
    for (size_t round = 0; round < seeds.size(); ++round) {
      uint64_t* const moving = round % 2 ? columns : rows;
      const uint64_t* const fixed = round % 2 ? rows : columns;
      const uint64_t size = round % 2 ? width : height, seed = seeds[round];
      for (size_t i = 0; i < cells.size(); ++i) {
        moving[i] = rotated(moving[i], size, fixed[i], seed);
      }
    }
    for (size_t i = 0; i < cells.size(); ++i) cells[i] = rows[i] * width + columns[i];
  }

  // By a share of `size` that SplitMix64 gives for the other coordinate.
  static uint64_t rotated(uint64_t value, uint64_t size, uint64_t other, uint64_t seed) {
    uint64_t bits = other * 0x9e3779b97f4a7c15 + seed;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    value += ((bits ^ bits >> 31) >> 32) * size >> 32;
    return std::min(value, value - size);  // the difference wraps round unless it is wanted
  }
};

}  // namespace xd
