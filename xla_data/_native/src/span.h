// Views of bytes, and the one way in which the core fails.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

namespace xd {

static_assert(std::endian::native == std::endian::little, "records are little-endian");

using Span = std::span<const uint8_t>;

// Every Buffer has this many spare bytes after its end. Kernels load and store whole words and
// vectors there, so whatever they parse or fill must lie in a Buffer.
inline constexpr size_t kSlack = 128;

// Becomes RecordError; _core.pyi lists the codes.
struct Failure {
  const char* code;
  std::string detail = {};
  size_t row = 0;
};

template <class T>
inline T load(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
inline void store(uint8_t* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

inline std::string_view as_text(Span bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline Span as_span(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

}  // namespace xd
