#include "varint.h"

#include <algorithm>
#include <array>

#include "cpu.h"

#if defined(__x86_64__)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own AVX-512 headers
#endif
#include <immintrin.h>
#endif

namespace xd {
namespace {

[[noreturn]] void too_long() { throw Failure{"malformed", "a varint is longer than ten bytes"}; }

size_t count_portable(Span run) {
  return static_cast<size_t>(std::ranges::count_if(run, [](uint8_t byte) { return byte < 0x80; }));
}

void decode_portable(Span run, uint8_t* out) {
  uint64_t value = 0;
  unsigned shift = 0;
  for (uint8_t byte : run) {
    if (shift > 63) too_long();
    value |= uint64_t{byte & 0x7fu} << shift;
    shift += 7;
    if (byte < 0x80) {
      store(out, value);
      out += 8;
      value = shift = 0;
    }
  }
}

#if defined(__x86_64__)
#define XD_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

// For each set of varint starts in an 8-byte window, the shuffle that puts the four bytes from
// each start into a 32-bit lane of its own.
alignas(32) constexpr auto kSpread = [] {
  std::array<std::array<uint8_t, 32>, 256> table{};
  for (unsigned starts = 0; starts < 256; ++starts) {
    size_t filled = 0;
    for (unsigned start = 0; start < 8; ++start) {
      if (!(starts >> start & 1)) continue;
      for (unsigned i = 0; i < 4; ++i) table[starts][filled++] = static_cast<uint8_t>(start + i);
    }
  }
  return table;
}();

// One bit for each of the next 64 bytes (or `left`, if fewer) that ends a varint.
XD_AVX2 inline uint64_t ends_in_block(const uint8_t* at, size_t left) {
  const auto* vectors = reinterpret_cast<const __m256i*>(at);
  const uint64_t low = static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_loadu_si256(vectors)));
  const uint64_t high =
      static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_loadu_si256(vectors + 1)));
  return _bzhi_u64(~(low | high << 32), static_cast<unsigned>(std::min<size_t>(left, 64)));
}

XD_AVX2 size_t count_avx2(Span run) {
  size_t count = 0;
  for (size_t done = 0; done < run.size(); done += 64) {
    count += static_cast<size_t>(std::popcount(ends_in_block(&run[done], run.size() - done)));
  }
  return count;
}

// Decodes the varints that start in an 8-byte window; none is longer than four bytes.
XD_AVX2 inline uint8_t* decode_window(const uint8_t* at, unsigned starts, uint8_t* out) {
  const __m256i window =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
  __m256i lanes = _mm256_shuffle_epi8(
      window, _mm256_load_si256(reinterpret_cast<const __m256i*>(kSpread[starts].data())));
  // Subtracting one from a lane's end bits sets every bit below the first of them.
  const __m256i ends = _mm256_andnot_si256(lanes, _mm256_set1_epi8(-128));
  const __m256i own = _mm256_add_epi32(ends, _mm256_set1_epi32(-1));
  lanes = _mm256_and_si256(_mm256_and_si256(lanes, _mm256_set1_epi8(0x7f)), own);
  // Septets join in pairs by weights (1, 2^7), then the pairs by weights (1, 2^14).
  lanes = _mm256_maddubs_epi16(_mm256_set1_epi16(static_cast<short>(0x8001)), lanes);
  lanes = _mm256_madd_epi16(lanes, _mm256_set1_epi32(0x40000001));
  auto* vectors = reinterpret_cast<__m256i*>(out);
  _mm256_storeu_si256(vectors, _mm256_cvtepu32_epi64(_mm256_castsi256_si128(lanes)));
  _mm256_storeu_si256(vectors + 1, _mm256_cvtepu32_epi64(_mm256_extracti128_si256(lanes, 1)));
  return out + 8 * std::popcount(starts);
}

// Decodes a block's varints one by one, whatever their length.
XD_AVX2 inline uint8_t* decode_long(const uint8_t* block, uint64_t ends, uint8_t* out) {
  for (size_t start = 0; ends; ends &= ends - 1, out += 8) {
    const size_t size = static_cast<size_t>(std::countr_zero(ends)) + 1 - start;
    const uint8_t* at = block + start;
    if (size > 10) too_long();
    uint64_t value = join_septets(load<uint64_t>(at) & kFirstBytes[std::min<size_t>(size, 8)]);
    if (size > 8) value |= uint64_t{at[8] & 0x7fu} << 56;
    if (size > 9) value |= uint64_t{at[9]} << 63;
    store(out, value);
    start += size;
  }
  return out;
}

XD_AVX2 void decode_avx2(Span run, uint8_t* out) {
  while (!run.empty()) {
    const uint64_t ends = ends_in_block(run.data(), run.size());
    if (!ends) too_long();
    const auto size = static_cast<unsigned>(std::bit_width(ends));  // of the whole varints
    const uint64_t more = _bzhi_u64(~ends, size);
    if (more & more >> 1 & more >> 2 & more >> 3) {
      out = decode_long(run.data(), ends, out);
    } else {
      uint64_t starts = _bzhi_u64(ends << 1 | 1, size);
      for (const uint8_t* at = run.data(); starts; starts >>= 8, at += 8) {
        out = decode_window(at, starts & 0xff, out);
      }
    }
    run = run.subspan(size);
  }
}

#define XD_AVX512 __attribute__((target("avx512bw,avx512vbmi,avx512vbmi2,avx2,bmi,bmi2,popcnt")))

template <unsigned kRepeats>
alignas(64) constexpr auto kCounting = [] {
  std::array<uint8_t, 64> bytes{};
  for (unsigned i = 0; i < 64; ++i) bytes[i] = static_cast<uint8_t>(i / kRepeats);
  return bytes;
}();

// As the AVX2 form, but the starts of a whole block are listed at once, to fill every lane.
XD_AVX512 void decode_avx512(Span run, uint8_t* out) {
  const __m512i places = _mm512_load_si512(kCounting<1>.data());
  const __m512i first_sixteen = _mm512_load_si512(kCounting<4>.data());
  while (!run.empty()) {
    const __m512i block = _mm512_loadu_si512(run.data());
    const uint64_t ends = _bzhi_u64(~_mm512_movepi8_mask(block),
                                    static_cast<unsigned>(std::min<size_t>(run.size(), 64)));
    if (!ends) too_long();
    const auto size = static_cast<unsigned>(std::bit_width(ends));
    const uint64_t more = _bzhi_u64(~ends, size);
    uint8_t* const stop = out + 8 * std::popcount(ends);
    if (more & more >> 1 & more >> 2 & more >> 3) {
      decode_long(run.data(), ends, out);
    } else {
      const __m512i starts = _mm512_maskz_compress_epi8(ends << 1 | 1, places);
      for (__m512i chosen = first_sixteen; out < stop; out += 128) {
        const __m512i bytes = _mm512_add_epi32(_mm512_permutexvar_epi8(chosen, starts),
                                               _mm512_set1_epi32(0x03020100));
        __m512i lanes = _mm512_permutexvar_epi8(bytes, block);
        const __m512i own = _mm512_add_epi32(_mm512_andnot_si512(lanes, _mm512_set1_epi8(-128)),
                                             _mm512_set1_epi32(-1));
        lanes = _mm512_and_si512(_mm512_and_si512(lanes, _mm512_set1_epi8(0x7f)), own);
        lanes = _mm512_maddubs_epi16(_mm512_set1_epi16(static_cast<short>(0x8001)), lanes);
        lanes = _mm512_madd_epi16(lanes, _mm512_set1_epi32(0x40000001));
        _mm512_storeu_si512(out, _mm512_cvtepu32_epi64(_mm512_castsi512_si256(lanes)));
        _mm512_storeu_si512(out + 64, _mm512_cvtepu32_epi64(_mm512_extracti64x4_epi64(lanes, 1)));
        chosen = _mm512_add_epi8(chosen, _mm512_set1_epi8(16));
      }
    }
    out = stop;
    run = run.subspan(size);
  }
}
#endif

}  // namespace

size_t count_varints(Span run) {
#if defined(__x86_64__)
  if (uses(Simd::kAvx2)) return count_avx2(run);
#endif
  return count_portable(run);
}

void decode_varints(Span run, uint8_t* out) {
#if defined(__x86_64__)
  if (uses(Simd::kAvx512)) return decode_avx512(run, out);
  if (uses(Simd::kAvx2)) return decode_avx2(run, out);
#endif
  decode_portable(run, out);
}

}  // namespace xd
