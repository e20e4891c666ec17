#include "names.h"

namespace xd {

NameTable::NameTable(const std::vector<Column>& columns, bool is_list)
    : columns_(columns),
      slots_(std::bit_ceil(8 * columns.size() + 2)),
      shift_(64 - std::countr_zero(slots_.size())) {
  choose_multiplier(multiplier_, [&] { return fill(is_list); });
}

size_t NameTable::fill(bool is_list) {
  std::ranges::fill(slots_, Slot{});
  size_t collisions = 0;
  Buffer name;
  for (size_t index = 0; index < columns_.size(); ++index) {
    if (columns_[index].is_list != is_list) continue;
    name.resize(0);
    name.append(as_span(columns_[index].name));
    const Key key = key_of(name.span());
    size_t place = home_of(key, name.span());
    for (; slots_[place].column != kNone; ++collisions) place = (place + 1) & (slots_.size() - 1);
    slots_[place] = {key, index};
    empty_ = false;
  }
  return collisions;
}

bool NameTable::is_named(size_t column, Span name) const {
  return columns_[column].name == as_text(name);
}

}  // namespace xd
