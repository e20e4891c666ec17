// RandomResizedCrop: the choice of a box, and the whole crop of a plain JPEG.
#pragma once

#include <array>

#include "resize.h"
#include "span.h"

namespace xd {

// Numbers in [0, 1): a flip, a position, and ten attempts at an area and a ratio.
using Uniforms = std::span<const double, 3 + 2 * 10>;

struct RandomCrop {
  std::array<double, 2> scale, ratio;
  bool may_flip;

  // In whole pixels, and distributed as torchvision's.
  Box box(Size image, Uniforms uniforms) const;
  bool flips(Uniforms uniforms) const { return may_flip && uniforms[0] < 0.5; }

  // Fills the three planes of `out`. False leaves the image to the caller: jpeg.h declines it, it
  // has over `most_pixels`, or its box is so large that libjpeg-turbo should shrink it.
  bool render(Span file, Uniforms uniforms, size_t most_pixels, uint8_t* out, Size to) const;
};

}  // namespace xd
