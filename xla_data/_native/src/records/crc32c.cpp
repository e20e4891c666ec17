#include "crc32c.h"

#include <array>

#include "cpu.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace xd {
namespace {

// Polynomials are bit-reflected: the top bit is x^0.
constexpr uint32_t times_x(uint32_t value) { return (value >> 1) ^ (value & 1 ? 0x82f63b78 : 0); }

// kTables[n][b] is the effect of byte b followed by n more bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = times_x(value);
      table[byte] = value;
    }
  }
  return tables;
}();

uint32_t update_portable(uint32_t crc, Span data) {
  for (; data.size() >= 8; data = data.subspan(8)) {
    const uint64_t word = load<uint64_t>(data.data()) ^ crc;
    crc = 0;
    for (int i = 0; i < 8; ++i) crc ^= kTables[7 - i][(word >> (8 * i)) & 0xff];
  }
  for (uint8_t byte : data) crc = (crc >> 8) ^ kTables[0][(crc ^ byte) & 0xff];
  return crc;
}

#if defined(__x86_64__)
#define XD_SSE42 __attribute__((target("sse4.2,pclmul")))

// Multiplying by this moves bits past kBytes zero bytes. Each use adds 33 powers of x of its own.
template <size_t kBytes>
constexpr uint32_t kPast = [] {
  uint32_t power = 0x80000000;
  for (size_t i = 0; i < 8 * kBytes - 33; ++i) power = times_x(power);
  return power;
}();

template <size_t kBytes>
XD_SSE42 inline uint64_t advance(uint64_t crc) {
  const __m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128(static_cast<int64_t>(crc)),
                                               _mm_cvtsi64_si128(kPast<kBytes>), 0);
  return _mm_crc32_u64(0, static_cast<uint64_t>(_mm_cvtsi128_si64(product)));
}

// The instruction takes three cycles but starts every cycle, so three lanes run side by side.
template <size_t kLane>
XD_SSE42 inline uint64_t update_lanes(uint64_t crc, Span& data) {
  for (; data.size() >= 3 * kLane; data = data.subspan(3 * kLane)) {
    uint64_t second = 0, third = 0;
    for (const uint8_t* at = data.data(); at != data.data() + kLane; at += 8) {
      crc = _mm_crc32_u64(crc, load<uint64_t>(at));
      second = _mm_crc32_u64(second, load<uint64_t>(at + kLane));
      third = _mm_crc32_u64(third, load<uint64_t>(at + 2 * kLane));
    }
    crc = advance<2 * kLane>(crc) ^ advance<kLane>(second) ^ third;
  }
  return crc;
}

XD_SSE42 uint32_t update_sse42(uint32_t start, Span data) {
  uint64_t wide = update_lanes<64>(update_lanes<512>(start, data), data);
  for (; data.size() >= 8; data = data.subspan(8)) {
    wide = _mm_crc32_u64(wide, load<uint64_t>(data.data()));
  }
  auto crc = static_cast<uint32_t>(wide);
  for (uint8_t byte : data) crc = _mm_crc32_u8(crc, byte);
  return crc;
}

#define XD_AVX512 __attribute__((target("avx512f,vpclmulqdq,sse4.2,pclmul")))

// Adds 64 bytes to those that lie kBytes after them, in a way that leaves the CRC as it was.
template <size_t kBytes>
XD_AVX512 inline __m512i fold(__m512i earlier, __m512i later) {
  constexpr int64_t first = kPast<kBytes + 8>, second = kPast<kBytes>;
  const __m512i factors = _mm512_set4_epi64(second, first, second, first);
  return _mm512_clmulepi64_epi128(earlier, factors, 0) ^
         _mm512_clmulepi64_epi128(earlier, factors, 0x11) ^ later;
}

// For 256 bytes or more.
XD_AVX512 uint32_t update_avx512(uint32_t start, Span data) {
  __m512i sums[4];
  for (size_t i = 0; i < 4; ++i) sums[i] = _mm512_loadu_si512(&data[64 * i]);
  sums[0] ^= _mm512_maskz_set1_epi32(1, static_cast<int>(start));
  for (data = data.subspan(256); data.size() >= 256; data = data.subspan(256)) {
    for (size_t i = 0; i < 4; ++i) sums[i] = fold<256>(sums[i], _mm512_loadu_si512(&data[64 * i]));
  }
  __m512i sum = fold<128>(fold<64>(sums[0], sums[1]), fold<64>(sums[2], sums[3]));
  for (; data.size() >= 64; data = data.subspan(64)) {
    sum = fold<64>(sum, _mm512_loadu_si512(data.data()));
  }
  uint8_t folded[64];
  _mm512_storeu_si512(folded, sum);
  return update_sse42(update_sse42(0, folded), data);
}
#endif

}  // namespace

uint32_t crc32c(Span data, uint32_t before) {
#if defined(__x86_64__)
  if (data.size() >= 256 && uses(Simd::kAvx512)) return ~update_avx512(~before, data);
  if (uses(Simd::kSse42)) return ~update_sse42(~before, data);
#endif
  return ~update_portable(~before, data);
}

}  // namespace xd
