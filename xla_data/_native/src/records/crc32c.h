#pragma once

#include "span.h"

namespace xd {

// The Castagnoli CRC of `data`, continuing from the CRC of the bytes before it.
uint32_t crc32c(Span data, uint32_t before = 0);

}  // namespace xd
