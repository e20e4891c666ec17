// JPEG's inverse DCT. The SIMD and portable forms give the same bytes.
#pragma once

#include "span.h"

namespace xd {

// Turns 64 coefficients and their multipliers, stored column by column, into 8 rows of 8 pixels.
void inverse_dct(const int16_t* coefficients, const float* multipliers, uint8_t* out,
                 size_t stride);

}  // namespace xd
