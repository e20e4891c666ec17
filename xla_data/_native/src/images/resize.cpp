// Each output row first blends source rows into one line, and then blends that line's pixels.
// The SIMD and portable forms give the same bytes.
#include "resize.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "cpu.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace xd {
namespace {

// Weights are 7-bit fractions, and the line holds pixels less 128, to suit a signed byte multiply.
constexpr int kBits = 7, kOne = 1 << kBits, kHalf = kOne / 2, kBias = 128;
constexpr size_t kGroup = 4;       // Taps that one multiply takes.
constexpr size_t kLoadBytes = 16;  // Loaded for a group's 12.
constexpr size_t kBlock = 8;       // Pixels that the SIMD form makes at a time.

// Output i blends `taps` inputs from `firsts[i]` on, counted from `begin`.
struct Filter {
  size_t begin, end, taps;
  std::vector<size_t> firsts;
  std::vector<uint8_t> weights;
};

Filter make_filter(double start, double extent, size_t available, size_t outputs, bool reversed,
                   size_t multiple) {
  if (!(start >= 0 && extent > 0 && start < available && start + extent < available + 1.0)) {
    throw std::invalid_argument("the box lies outside the image");
  }
  const double step = extent / outputs, reach = std::max(step, 1.0);
  Filter filter;
  filter.begin = static_cast<size_t>(start);
  filter.end = std::clamp<size_t>(std::ceil(start + extent), filter.begin + 1, available);
  const size_t most = std::ceil(2 * reach), inputs = filter.end - filter.begin;
  filter.taps = (most + multiple - 1) / multiple * multiple;
  filter.firsts.resize(outputs);
  filter.weights.resize(outputs * filter.taps);
  for (size_t i = 0; i < outputs; ++i) {
    const double centre = std::clamp(
        start - filter.begin + ((reversed ? outputs - 1 - i : i) + 0.5) * step - 0.5, 0.0,
        inputs - 1.0);
    const size_t first = std::max(std::floor(centre - reach) + 1, 0.0);
    const size_t count = std::min(most, inputs - first);
    const auto height = [&](size_t tap) {
      return std::max(reach - std::abs(first + tap - centre), 0.0);
    };
    double total = 0, so_far = 0;
    for (size_t tap = 0; tap < count; ++tap) total += height(tap);
    // Rounding the running sum, rather than each weight, makes them add up to exactly one.
    int given = 0;
    for (size_t tap = 0; tap < count; ++tap) {
      so_far += height(tap);
      const int due = static_cast<int>(so_far / total * kOne + 0.5);
      filter.weights[i * filter.taps + tap] = due - given;
      given = due;
    }
    filter.firsts[i] = first;
  }
  return filter;
}

struct Tap {
  const uint8_t* row;
  int weight;
};

void blend_rows(const std::vector<Tap>& taps, size_t from, size_t size, int8_t* __restrict line,
                uint16_t* __restrict sums) {
  std::fill(sums + from, sums + size, kHalf);
  for (const Tap tap : taps) {
    for (size_t at = from; at < size; ++at) sums[at] += tap.row[at] * tap.weight;
  }
  for (size_t at = from; at < size; ++at) line[at] = (sums[at] >> kBits) - kBias;
}

void blend_pixels(const Filter& filter, const int8_t* line, size_t from, uint8_t* out,
                  size_t plane) {
  const size_t taps = filter.taps;
  for (size_t x = from, width = filter.firsts.size(); x < width; ++x) {
    const int8_t* pixel = line + 3 * filter.firsts[x];
    const uint8_t* weights = &filter.weights[x * taps];
    int sums[3] = {kHalf, kHalf, kHalf};
    for (size_t tap = 0; tap < taps; ++tap, pixel += 3) {
      for (int channel = 0; channel < 3; ++channel) sums[channel] += pixel[channel] * weights[tap];
    }
    for (int channel = 0; channel < 3; ++channel) {
      out[channel * plane + x] = (sums[channel] >> kBits) + kBias;
    }
  }
}

#if defined(__x86_64__)
// Each SIMD form returns how far it got, and the portable one finishes.
__attribute__((target("avx2"))) size_t blend_rows_avx2(const std::vector<Tap>& taps, size_t size,
                                                       int8_t* line) {
  if (size < 32) return 0;
  const __m256i zero = _mm256_setzero_si256();
  for (size_t next = 0; next < size; next += 32) {
    const size_t at = std::min(next, size - 32);
    __m256i low = _mm256_set1_epi16(kHalf), high = low;
    for (const Tap tap : taps) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(tap.row + at));
      const __m256i weight = _mm256_set1_epi16(tap.weight);
      low = _mm256_add_epi16(low, _mm256_mullo_epi16(_mm256_unpacklo_epi8(bytes, zero), weight));
      high = _mm256_add_epi16(high, _mm256_mullo_epi16(_mm256_unpackhi_epi8(bytes, zero), weight));
    }
    const __m256i blended =
        _mm256_packus_epi16(_mm256_srli_epi16(low, kBits), _mm256_srli_epi16(high, kBits));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(line + at),
                        _mm256_xor_si256(blended, _mm256_set1_epi8(-kBias)));
  }
  return size;
}

// The weights in the order that blend_pixels_avx2 reads them: by block, group, pair and lane.
std::vector<uint8_t> spread_weights(const Filter& filter) {
  std::vector<uint8_t> spread(filter.firsts.size() * filter.taps * 4);
  uint8_t* next = spread.data();
  for (size_t x = 0; x + kBlock <= filter.firsts.size(); x += kBlock) {
    for (size_t tap = 0; tap < filter.taps; tap += kGroup) {
      for (const size_t pixel : {0, 4, 1, 5, 2, 6, 3, 7}) {
        for (int copy = 0; copy < 4; ++copy) {
          next = std::copy_n(&filter.weights[(x + pixel) * filter.taps + tap], kGroup, next);
        }
      }
    }
  }
  return spread;
}

__attribute__((target("avx2"))) size_t blend_pixels_avx2(const Filter& filter,
                                                         const uint8_t* spread, const int8_t* line,
                                                         uint8_t* out, size_t plane) {
  const __m256i rgb_by_channel = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, -1, -1, -1, -1));
  const __m256i rgbx_by_channel = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  const __m256i ones = _mm256_set1_epi16(1);
  const size_t taps = filter.taps, done = filter.firsts.size() / kBlock * kBlock;
  const size_t* firsts = filter.firsts.data();
  for (size_t x = 0; x < done; x += kBlock) {
    __m256i sums[4];  // R, G, B and a spare, of pixel x + i in one lane and x + i + 4 in the other.
    for (__m256i& sum : sums) sum = _mm256_set1_epi32(kHalf);
    for (size_t tap = 0; tap < taps; tap += kGroup) {
      for (size_t i = 0; i < 4; ++i, spread += 32) {
        const __m256i pixels = _mm256_loadu2_m128i(
            reinterpret_cast<const __m128i*>(line + 3 * (firsts[x + i + 4] + tap)),
            reinterpret_cast<const __m128i*>(line + 3 * (firsts[x + i] + tap)));
        const __m256i products =
            _mm256_maddubs_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(spread)),
                                 _mm256_shuffle_epi8(pixels, rgb_by_channel));
        sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(products, ones));
      }
    }
    __m256i bytes =
        _mm256_packs_epi16(_mm256_srai_epi16(_mm256_packs_epi32(sums[0], sums[1]), kBits),
                           _mm256_srai_epi16(_mm256_packs_epi32(sums[2], sums[3]), kBits));
    bytes = _mm256_shuffle_epi8(_mm256_xor_si256(bytes, _mm256_set1_epi8(-kBias)), rgbx_by_channel);
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const __m128i red_green = _mm256_castsi256_si128(bytes);
    _mm_storeu_si64(out + x, red_green);
    _mm_storeu_si64(out + plane + x, _mm_srli_si128(red_green, 8));
    _mm_storeu_si64(out + 2 * plane + x, _mm256_extracti128_si256(bytes, 1));
  }
  return done;
}
#endif

}  // namespace

void resize(const uint8_t* pixels, Size from, Box box, bool flip, uint8_t* out, Size to) {
  if (!to.height || !to.width) return;
  const bool simd = uses(Simd::kAvx2);
  const size_t rows = to.height, columns = to.width, stride = 3 * from.width;
  const Filter down = make_filter(box.top, box.height, from.height, rows, false, 1);
  const Filter across =
      make_filter(box.left, box.width, from.width, columns, flip, simd ? kGroup : 1);
  const uint8_t* corner = pixels + down.begin * stride + 3 * across.begin;
  const size_t size = 3 * (across.end - across.begin), plane = rows * columns;
  // Taps of weight 0 reach past the last pixel.
  std::vector<int8_t> line(size + 3 * across.taps + kLoadBytes);
  std::vector<uint16_t> sums(size);
  std::vector<Tap> taps;
#if defined(__x86_64__)
  const std::vector<uint8_t> spread = simd ? spread_weights(across) : std::vector<uint8_t>();
#endif
  for (size_t y = 0; y < rows; ++y) {
    taps.clear();
    for (size_t tap = 0; tap < down.taps; ++tap) {
      if (const int weight = down.weights[y * down.taps + tap]) {
        taps.push_back({corner + (down.firsts[y] + tap) * stride, weight});
      }
    }
    uint8_t* row = out + y * columns;
    size_t bytes_done = 0, pixels_done = 0;
#if defined(__x86_64__)
    if (simd) bytes_done = blend_rows_avx2(taps, size, line.data());
#endif
    blend_rows(taps, bytes_done, size, line.data(), sums.data());
#if defined(__x86_64__)
    if (simd) pixels_done = blend_pixels_avx2(across, spread.data(), line.data(), row, plane);
#endif
    blend_pixels(across, line.data(), pixels_done, row, plane);
  }
}

}  // namespace xd
