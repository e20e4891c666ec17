// Turns rows of YCbCr into RGB. Its loops are for the compiler to vectorise, for whichever
// processor the calling function names, so they are always inlined.
#pragma once

#include <algorithm>
#include <vector>

#include "span.h"

namespace xd {

class Painter {
 public:
  explicit Painter(size_t width) : width_(width), doubled_(2 * width), tints_(3 * width) {}

  // For the rows that follow. Until it is called they are grey.
  [[gnu::always_inline]] void set_colour(const uint8_t* blues, const uint8_t* reds, bool halved) {
    if (halved) {
      blues = repeat(blues, width_ / 2, &doubled_[0]);
      reds = repeat(reds, width_ / 2, &doubled_[width_]);
    }
    tint(blues, reds, width_, &tints_[0], &tints_[width_], &tints_[2 * width_]);
  }

  [[gnu::always_inline]] void paint(const uint8_t* __restrict luma, uint8_t* __restrict out) const {
    const int16_t* __restrict const tints = tints_.data();
    for (size_t x = 0, width = width_; x < width; ++x) {
      for (size_t channel = 0; channel < 3; ++channel) {
        const int16_t level = luma[x] + tints[channel * width + x];
        out[3 * x + channel] = std::min<int16_t>(std::max<int16_t>(level, 0), 255);
      }
    }
  }

 private:
  [[gnu::always_inline]] static const uint8_t* repeat(const uint8_t* __restrict from, size_t count,
                                                      uint8_t* __restrict to) {
    for (size_t x = 0; x < count; ++x) to[2 * x] = to[2 * x + 1] = from[x];
    return to;
  }

  // JFIF's factors 1.402, 0.34414, 0.71414 and 1.772, as 15-bit fractions.
  [[gnu::always_inline]] static void tint(const uint8_t* blues, const uint8_t* reds, size_t width,
                                          int16_t* __restrict red, int16_t* __restrict green,
                                          int16_t* __restrict blue) {
    constexpr int kHalf = 1 << 14;
    for (size_t x = 0; x < width; ++x) {
      const int16_t cb = blues[x] - 128, cr = reds[x] - 128;
      red[x] = cr + ((cr * 13173 + kHalf) >> 15);
      green[x] = (kHalf - cb * 11277 - cr * 23401) >> 15;
      blue[x] = cb + ((cb * 25297 + kHalf) >> 15);
    }
  }

  size_t width_;
  std::vector<uint8_t> doubled_;
  std::vector<int16_t> tints_;  // what the colour adds to red, then to green, then to blue
};

}  // namespace xd
