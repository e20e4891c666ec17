// Reads whatever features records hold, for users who named none.
#pragma once

#include <map>
#include <tuple>

#include "column.h"
#include "selection.h"

namespace xd {

struct DecodedFeature {
  Kind kind;
  ColumnValues values;
};

// A feature has exactly one step; a feature list has any number.
struct DecodedEntry {
  std::string name;
  bool is_list;
  std::vector<DecodedFeature> steps;
};

// Each record's entries, sorted by name.
std::vector<std::vector<DecodedEntry>> decode(const Selection& selection);

// Over the features, or the steps of feature lists, that share a name and a kind.
struct Tally {
  size_t entries = 0, values = 0;
  size_t fewest = ~size_t{0}, most = 0;
  size_t first_row = 0;
};

// Keyed by (name, is_list, kind). A feature list without steps is tallied with no entries.
using Survey = std::map<std::tuple<std::string, bool, Kind>, Tally>;

Survey survey(const Selection& selection);

}  // namespace xd
