// Crops, resizes, mirrors and splits an RGB image into planes, in one pass over its pixels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xd {

struct Size {
  size_t height, width;
};

// The edges may fall inside a pixel.
struct Box {
  double top, left, height, width;
};

// The filter is the antialiasing triangle of Pillow and torchvision. `out` takes three planes.
void resize(const uint8_t* pixels, Size from, Box box, bool flip, uint8_t* out, Size to);

}  // namespace xd
