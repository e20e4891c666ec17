// From the wire's int64 and float32 to the dtype that the user asked for.
#pragma once

#include "span.h"

namespace xd {

struct DType {
  std::string_view name;
  size_t size;
  int digits;  // of an integer, without the sign
  uint8_t dlpack_code;
  // Converts `count` values, failing on one that does not fit. Null for the wire's own types.
  void (*convert)(const uint8_t* from, size_t count, uint8_t* to);
};

// By torch's name for it.
const DType& dtype_named(std::string_view name);

}  // namespace xd
