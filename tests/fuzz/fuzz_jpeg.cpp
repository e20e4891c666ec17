// A libFuzzer target for the JPEG decoder. Beyond what the sanitizers catch, it aborts when the
// SIMD and portable paths disagree, or when a part differs from the same pixels of the whole.
#include <cstdlib>

#include "cpu.h"
#include "images/jpeg.h"

using namespace xd;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  active_simd = best_simd();
  const auto part = decode_jpeg_part({data, size}, {size % 37, size % 41, 40, 44});
  active_simd = Simd::kPortable;
  const auto whole = decode_jpeg_part({data, size}, {0, 0, 64, 64});
  if (!part || !whole) return 0;
  const auto [top, left, bottom, right] = part->area;
  const size_t row_bytes = 3 * (right - left);
  if (part->pixels.size() != (bottom - top) * row_bytes) std::abort();
  for (size_t y = top; y < bottom; ++y) {
    const uint8_t* expected = whole->pixels.data() + 3 * (y * whole->area.right + left);
    if (std::memcmp(part->pixels.data() + (y - top) * row_bytes, expected, row_bytes)) std::abort();
  }
  return 0;
}
