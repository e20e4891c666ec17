#include "random_crop.h"

#include <algorithm>
#include <cmath>

#include "jpeg.h"
#include "jpeg_header.h"

namespace xd {
namespace {

constexpr double kStepToShrink = 3;  // as in vision/_resample.py

}  // namespace

Box RandomCrop::box(Size image, Uniforms uniforms) const {
  const auto height = static_cast<double>(image.height), width = static_cast<double>(image.width);
  const auto [narrowest, widest] = ratio;
  for (size_t at = 3; at < uniforms.size(); at += 2) {
    const double area = height * width * (scale[0] + uniforms[at] * (scale[1] - scale[0]));
    const double shape = narrowest * std::pow(widest / narrowest, uniforms[at + 1]);
    const double rows = std::nearbyint(std::sqrt(area / shape));
    const double columns = std::nearbyint(std::sqrt(area * shape));
    if (rows > 0 && rows <= height && columns > 0 && columns <= width) {
      return {std::floor(uniforms[1] * (height - rows + 1)),
              std::floor(uniforms[2] * (width - columns + 1)), rows, columns};
    }
  }
  const double rows = std::clamp(std::nearbyint(width / narrowest), 1.0, height);
  const double columns = std::clamp(std::nearbyint(height * widest), 1.0, width);
  return {std::floor((height - rows) / 2), std::floor((width - columns) / 2), rows, columns};
}

bool RandomCrop::render(Span file, Uniforms uniforms, size_t most_pixels, uint8_t* out,
                        Size to) const {
  JpegHeader header;
  if (!header.read(file) || !header.height || !header.width) return false;
  if (header.height * header.width > most_pixels) return false;
  Box chosen = box({header.height, header.width}, uniforms);
  if (std::min(chosen.height / to.height, chosen.width / to.width) >= kStepToShrink) return false;
  const auto whole = [](double pixels) { return static_cast<size_t>(pixels); };
  const Area wanted{whole(chosen.top), whole(chosen.left), whole(chosen.top + chosen.height),
                    whole(chosen.left + chosen.width)};
  const auto part = decode_jpeg_part(header, wanted);
  if (!part) return false;
  const Area area = part->area;
  chosen.top -= area.top;
  chosen.left -= area.left;
  resize(part->pixels.data(), {area.bottom - area.top, area.right - area.left}, chosen,
         flips(uniforms), out, to);
  return true;
}

}  // namespace xd
