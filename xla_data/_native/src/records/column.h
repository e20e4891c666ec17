// One requested feature: what it must look like, and its values over a batch.
#pragma once

#include <optional>

#include "buffer.h"
#include "convert.h"
#include "example.h"

namespace xd {

struct Column {
  std::string name;
  bool is_list = false;  // in feature_lists; all below then describes one step
  Kind kind = Kind::kUnset;
  const DType* dtype = nullptr;
  size_t unit = 1;  // values in the fixed dimensions
  bool ragged = false;
  bool required = false;         // a ragged feature that may be empty but not absent
  std::optional<size_t> pad_to;  // in values
  bool truncate = false;
  // Values as the output holds them, one string each.
  std::string padding;
  std::optional<std::vector<std::string>> fallback;
  bool flat = false;                  // a ragged column that a batch holds as values and offsets
  std::optional<size_t> flat_pad_to;  // in units, for the whole batch
  // Of one unit or padded row, if a batch is a tensor of the values as they lie.
  std::optional<std::vector<int64_t>> dense_shape;
};

struct ColumnValues {
  Buffer values;
  Buffer sizes;    // int64, of each bytes value
  Buffer lengths;  // int64, values in each row or step, where that varies
  Buffer steps;    // int64, steps in each row of a feature list
};

// Adds one row, or one step of a feature list. `scratch` is working space.
void append_feature(const Column& column, const Feature& feature, ColumnValues& out,
                    Buffer& scratch);

// For a flat column: replaces the lengths by offsets, in units, and pads the values.
void flatten(const Column& column, ColumnValues& out);

}  // namespace xd
