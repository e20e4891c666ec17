// Parses a batch of records into the requested columns.
#pragma once

#include "column.h"
#include "names.h"
#include "scalars.h"
#include "selection.h"

namespace xd {

// Immutable, so any number of threads may share one.
class Parser {
 public:
  explicit Parser(std::vector<Column> columns);
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;

  const std::vector<Column>& columns() const { return columns_; }
  std::vector<ColumnValues> parse(const Selection& selection) const;
  // As consecutive batches, whose `sizes` add up to the selection's.
  std::vector<std::vector<ColumnValues>> parse(const Selection& selection,
                                               std::span<const size_t> sizes) const;

 private:
  std::vector<Column> columns_;
  NameTable features_, feature_lists_;
  ScalarTable scalars_;
};

}  // namespace xd
