// Turns a column of strings into Python's bytes objects. It needs the GIL.
#pragma once

#include <algorithm>

#include "column.h"
#include "python.h"

namespace xd {

inline nb::list to_bytes_list(const ColumnValues& column) {
  nb::list list;
  std::vector<std::span<uint8_t>> blanks;
  for (size_t at = 0; at < column.sizes.size(); at += 8) {
    const auto size = load<size_t>(column.sizes.data() + at);
    const auto [object, blank] = blank_bytes(size);
    list.append(object);
    blanks.emplace_back(blank, size);
  }
  const auto fill = [&] {
    const uint8_t* from = column.values.data();
    for (const auto blank : blanks) {
      std::copy_n(from, blank.size(), blank.data());
      from += blank.size();
    }
  };
  // Taking the GIL back can cost a switch interval, which only a long copy is worth.
  column.values.size() > (size_t{1} << 20) ? without_gil(fill) : fill();
  return list;
}

}  // namespace xd
