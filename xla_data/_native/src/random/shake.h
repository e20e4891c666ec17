// SHAKE128 (FIPS 202) of one block. hashlib's takes two Python calls for each sample.
#pragma once

#include <array>
#include <utility>

#include "span.h"

namespace xd {

inline constexpr size_t kShakeRate = 168;

// The first kShakeRate bytes of the result are output. `text` is shorter than that.
inline std::array<uint64_t, 25> shake128(std::string_view text) {
  std::array<uint64_t, 25> lanes{};
  auto* const bytes = reinterpret_cast<uint8_t*>(lanes.data());
  std::memcpy(bytes, text.data(), text.size());
  bytes[text.size()] ^= 0x1f;
  bytes[kShakeRate - 1] ^= 0x80;
  unsigned constants = 1;  // the shift register that gives each round's constant
  for (int round = 0; round < 24; ++round) {
    uint64_t parities[5] = {};
    for (size_t at = 0; at < 25; at += 5) {
      for (size_t x = 0; x < 5; ++x) parities[x] ^= lanes[at + x];
    }
    for (size_t x = 0; x < 5; ++x) {
      const uint64_t theta = parities[(x + 4) % 5] ^ std::rotl(parities[(x + 1) % 5], 1);
      for (size_t at = 0; at < 25; at += 5) lanes[at + x] ^= theta;
    }
    uint64_t moved[25] = {lanes[0]};
#pragma GCC unroll 24
    for (int step = 0, x = 1, y = 0; step < 24; ++step) {
      const uint64_t lane = std::rotl(lanes[x + 5 * y], (step + 1) * (step + 2) / 2);
      x = std::exchange(y, (2 * x + 3 * y) % 5);
      moved[x + 5 * y] = lane;
    }
    for (size_t at = 0; at < 25; at += 5) {
      for (size_t x = 0; x < 5; ++x) {
        lanes[at + x] = moved[at + x] ^ (~moved[at + (x + 1) % 5] & moved[at + (x + 2) % 5]);
      }
    }
    for (int bit = 0; bit < 7; ++bit) {
      lanes[0] ^= uint64_t{constants & 1} << ((1 << bit) - 1);
      constants = (constants << 1) ^ (constants >> 7) * 0x171;
    }
  }
  return lanes;
}

}  // namespace xd
