#include "idct.h"

#include <algorithm>

#include "cpu.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace xd {
namespace {

// Half of cos(k pi / 16).
constexpr float kC1 = 0.49039264f, kC2 = 0.46193977f, kC3 = 0.41573481f, kC4 = 0.35355339f,
                kC5 = 0.27778512f, kC6 = 0.19134172f, kC7 = 0.09754516f;
constexpr float kLevel = 128.5f;  // undoes the encoder's shift, and makes truncation round

// One dimension. Even frequencies are symmetric about the middle, and odd ones antisymmetric.
template <class T>
[[gnu::always_inline]] inline void transform(T (&x)[8]) {
  const T sum = (x[0] + x[4]) * kC4, difference = (x[0] - x[4]) * kC4;
  const T outer = x[2] * kC2 + x[6] * kC6, inner = x[2] * kC6 - x[6] * kC2;
  const T even[] = {sum + outer, difference + inner, difference - inner, sum - outer};
  const T odd[] = {(x[1] * kC1 + x[3] * kC3) + (x[5] * kC5 + x[7] * kC7),
                   (x[1] * kC3 - x[3] * kC7) - (x[5] * kC1 + x[7] * kC5),
                   (x[1] * kC5 - x[3] * kC1) + (x[5] * kC7 + x[7] * kC3),
                   (x[1] * kC7 - x[3] * kC5) + (x[5] * kC3 - x[7] * kC1)};
  for (int i = 0; i < 4; ++i) {
    x[i] = even[i] + odd[i];
    x[7 - i] = even[i] - odd[i];
  }
}

void inverse_portable(const int16_t* coefficients, const float* multipliers, uint8_t* out,
                      size_t stride) {
  float columns[8][8];
  for (int v = 0; v < 8; ++v) {
    float row[8];
    for (int u = 0; u < 8; ++u) row[u] = coefficients[8 * u + v] * multipliers[8 * u + v];
    transform(row);
    for (int x = 0; x < 8; ++x) columns[x][v] = row[x];
  }
  for (int x = 0; x < 8; ++x) {
    transform(columns[x]);
    for (int y = 0; y < 8; ++y) {
      out[y * stride + x] = std::clamp(static_cast<int>(columns[x][y] + kLevel), 0, 255);
    }
  }
}

#if defined(__x86_64__)
#define XD_AVX2 __attribute__((target("avx2")))

XD_AVX2 inline void transpose(__m256 (&rows)[8]) {
  __m256 pairs[8], quads[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  for (const int i : {0, 1, 4, 5}) {
    quads[i + i % 2] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0x44);
    quads[i + i % 2 + 1] = _mm256_shuffle_ps(pairs[i], pairs[i + 2], 0xee);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

XD_AVX2 void inverse_avx2(const int16_t* coefficients, const float* multipliers, uint8_t* out,
                          size_t stride) {
  __m256 rows[8];
  for (int u = 0; u < 8; ++u) {
    const __m128i column = _mm_loadu_si128(reinterpret_cast<const __m128i*>(coefficients) + u);
    rows[u] =
        _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(column)) * _mm256_loadu_ps(multipliers + 8 * u);
  }
  transform(rows);
  transpose(rows);
  transform(rows);
  for (int y = 0; y < 8; y += 2) {
    const __m256i words = _mm256_packs_epi32(_mm256_cvttps_epi32(rows[y] + kLevel),
                                             _mm256_cvttps_epi32(rows[y + 1] + kLevel));
    const __m128i halves =
        _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    const __m128i bytes = _mm_shuffle_epi32(halves, 0xd8);
    store(out + y * stride, _mm_cvtsi128_si64(bytes));
    store(out + (y + 1) * stride, _mm_extract_epi64(bytes, 1));
  }
}
#endif

}  // namespace

void inverse_dct(const int16_t* coefficients, const float* multipliers, uint8_t* out,
                 size_t stride) {
#if defined(__x86_64__)
  if (uses(Simd::kAvx2)) return inverse_avx2(coefficients, multipliers, out, stride);
#endif
  inverse_portable(coefficients, multipliers, out, stride);
}

}  // namespace xd
