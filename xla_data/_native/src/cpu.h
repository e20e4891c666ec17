// Chooses between the SIMD and portable kernels at run time.
#pragma once

#include <atomic>

namespace xd {

// Each level includes those before it.
enum class Simd { kPortable, kSse42, kAvx2, kAvx512 };
inline constexpr const char* kSimdNames[] = {"portable", "sse4.2", "avx2", "avx512"};

inline Simd best_simd() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul")) {
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
                      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("popcnt");
    // VBMI2 also tells the processors that keep their clock under AVX-512: Ice Lake and Zen 4 on.
    const bool avx512 = __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512vbmi") &&
                        __builtin_cpu_supports("avx512vbmi2") &&
                        __builtin_cpu_supports("vpclmulqdq");
    return !avx2 ? Simd::kSse42 : avx512 ? Simd::kAvx512 : Simd::kAvx2;
  }
#endif
  return Simd::kPortable;
}

inline std::atomic<Simd> active_simd{best_simd()};

inline bool uses(Simd level) { return active_simd.load(std::memory_order_relaxed) >= level; }

}  // namespace xd
