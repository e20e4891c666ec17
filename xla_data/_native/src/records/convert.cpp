#include "convert.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>
#include <stdexcept>
#include <type_traits>

namespace xd {
namespace {

template <class T>
void narrow_integers(const uint8_t* from, size_t count, uint8_t* to) {
  // Shifted by the lowest value, what fits has no bit above the type's own. Collecting the bits
  // keeps the loop free of branches, so that it vectorises.
  constexpr auto lowest = static_cast<uint64_t>(int64_t{std::numeric_limits<T>::min()});
  constexpr int bits = std::min(63, std::numeric_limits<T>::digits + std::is_signed_v<T>);
  using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
  uint64_t seen = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto value = load<uint64_t>(from + 8 * i);
    seen |= value - lowest;
    store(to + sizeof(T) * i, static_cast<Stored>(value));
  }
  if (!(seen >> bits)) return;
  while (!((load<uint64_t>(from) - lowest) >> bits)) from += 8;
  throw Failure{"overflow", std::to_string(load<int64_t>(from))};
}

// Both round to the nearest, ties to even, as torch does.
uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

uint16_t to_float16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float size = std::fabs(value);
  uint32_t half;
  if (std::isnan(value)) {
    half = 0x7e00;
  } else if (size >= 65520.0f) {
    half = 0x7c00;
  } else if (size < 0x1p-14f) {
    half = static_cast<uint32_t>(std::nearbyint(size * 0x1p24f));
  } else {
    const uint32_t rebiased = std::bit_cast<uint32_t>(size) - ((127 - 15) << 23);
    half = (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>(sign | half);
}

template <uint16_t (*kRound)(float), uint16_t kInfinity>
void narrow_floats(const uint8_t* from, size_t count, uint8_t* to) {
  for (size_t i = 0; i < count; ++i) {
    const auto value = load<float>(from + 4 * i);
    const uint16_t rounded = kRound(value);
    if ((rounded & 0x7fff) == kInfinity && std::isfinite(value)) {
      char text[32];
      std::snprintf(text, sizeof text, "%g", value);
      throw Failure{"overflow", text};
    }
    store(to + 2 * i, rounded);
  }
}

void widen_floats(const uint8_t* from, size_t count, uint8_t* to) {
  for (size_t i = 0; i < count; ++i) store<double>(to + 8 * i, load<float>(from + 4 * i));
}

constexpr uint8_t kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kBool = 6;

constexpr DType kDTypes[] = {
    {"bytes", 0, 0, kUnsigned, nullptr},
    {"int64", 8, 63, kInt, nullptr},
    {"int32", 4, 31, kInt, narrow_integers<int32_t>},
    {"int16", 2, 15, kInt, narrow_integers<int16_t>},
    {"int8", 1, 7, kInt, narrow_integers<int8_t>},
    {"uint64", 8, 63, kUnsigned, narrow_integers<uint64_t>},
    {"uint32", 4, 32, kUnsigned, narrow_integers<uint32_t>},
    {"uint16", 2, 16, kUnsigned, narrow_integers<uint16_t>},
    {"uint8", 1, 8, kUnsigned, narrow_integers<uint8_t>},
    {"bool", 1, 1, kBool, narrow_integers<bool>},
    {"float32", 4, 0, kFloat, nullptr},
    {"float64", 8, 0, kFloat, widen_floats},
    {"float16", 2, 0, kFloat, narrow_floats<to_float16, 0x7c00>},
    {"bfloat16", 2, 0, kBfloat, narrow_floats<to_bfloat16, 0x7f80>},
};

}  // namespace

const DType& dtype_named(std::string_view name) {
  for (const DType& dtype : kDTypes) {
    if (dtype.name == name) return dtype;
  }
  throw std::invalid_argument("unknown dtype " + std::string(name));
}

}  // namespace xd
