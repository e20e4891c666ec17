// A libFuzzer target for the resize kernel. Beyond what the sanitizers catch, it aborts when the
// SIMD and portable paths disagree, or when a flat colour changes.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "cpu.h"
#include "images/resize.h"

using namespace xd;

namespace {

// One side may be as long as a JPEG's. The other gives way, so that each run stays quick.
Size some_size(FuzzedDataProvider& input) {
  const size_t longest = input.PickValueInArray({4, 4, 40, 40, 40, 40, 300, 300, 300, 65535});
  const size_t first = input.ConsumeIntegralInRange<size_t>(0, longest);
  const size_t second = input.ConsumeIntegralInRange<size_t>(0, 2 + 600 / (first + 1));
  return input.ConsumeBool() ? Size{first, second} : Size{second, first};
}

// On a pixel's edge, inside a pixel, or any bits at all: NaN, infinite or denormal.
double some_distance(FuzzedDataProvider& input, double room) {
  const int kind = input.ConsumeIntegralInRange(0, 15);
  const double distance = input.ConsumeProbability<double>() * (room + 1);
  if (kind < 7) return std::floor(distance);
  if (kind < 15) return distance;
  double bits = 0;
  input.ConsumeData(&bits, sizeof bits);
  return bits;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  const Size from = some_size(input), to = some_size(input);
  const double top = some_distance(input, from.height), left = some_distance(input, from.width);
  const Box box{top, left, some_distance(input, from.height - top),
                some_distance(input, from.width - left)};
  const bool flip = input.ConsumeBool();
  std::vector<uint8_t> pattern = input.ConsumeRemainingBytes<uint8_t>();
  if (pattern.empty()) pattern = {255};
  std::vector<uint8_t> pixels(3 * from.height * from.width);
  for (size_t at = 0; at < pixels.size(); ++at) pixels[at] = pattern[at % pattern.size()];

  // They start unequal, so that a byte left unwritten shows.
  std::vector<uint8_t> fast(3 * to.height * to.width, 0), portable(fast.size(), 1);
  try {
    active_simd = best_simd();
    resize(pixels.data(), from, box, flip, fast.data(), to);
  } catch (const std::invalid_argument&) {
    return 0;
  }
  active_simd = Simd::kPortable;
  resize(pixels.data(), from, box, flip, portable.data(), to);
  const bool flat = std::all_of(fast.begin(), fast.end(), [&](int x) { return x == pattern[0]; });
  if (fast != portable || (pattern.size() == 1 && !flat)) std::abort();
  return 0;
}
