// Deals pieces of documents to rows of one length.
#pragma once

#include "buffer.h"

namespace xd {

struct FilledRows {
  Buffer pieces;      // int64: the pieces' numbers, row after row
  Buffer row_starts;  // int64: where each row starts among them
};

// First-fit decreasing, a row at a time. Every size must be from 1 to `length`.
// Saved loader states rely on these exact rows.
FilledRows fill_rows(std::span<const int64_t> sizes, int64_t length);

// Writes each token's place in its run of equal segment ids, and 0 where the id is 0.
void number_tokens(std::span<const int64_t> segment_ids, int64_t* positions);

}  // namespace xd
