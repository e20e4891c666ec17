// Finds a column by its name, in about the time that reading the name takes.
#pragma once

#include <algorithm>

#include "column.h"

namespace xd {

// Leaves a hash table filled with the best of a few multipliers: most often, one without
// collisions. `fill` uses the current one, and returns their number.
template <class Fill>
void choose_multiplier(uint64_t& multiplier, Fill fill) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  uint64_t best = multiplier = kOdd;
  size_t fewest = fill();
  for (int tried = 1; fewest && tried < 32; ++tried) {
    multiplier *= kOdd;
    if (const size_t collisions = fill(); collisions < fewest) {
      fewest = collisions;
      best = multiplier;
    }
  }
  multiplier = best;
  fill();
}

// Writers order a record's features as they please, and a shuffle mixes writers. So a lookup has
// no branch that depends on which name comes next, unless names collide or pass 16 bytes.
class NameTable {
 public:
  static constexpr size_t kNone = ~size_t{0};

  NameTable(const std::vector<Column>& columns, bool is_list);

  bool empty() const { return empty_; }

  // The name lies in a Buffer.
  [[gnu::always_inline]] size_t find(Span name) const {
    const Key key = key_of(name);
    for (size_t place = home_of(key, name);; place = (place + 1) & (slots_.size() - 1)) {
      const Slot& slot = slots_[place];
      const bool alike =
          !((slot.key.head ^ key.head) | (slot.key.tail ^ key.tail) | (slot.key.size ^ key.size));
      if (alike && (key.size <= 16 || is_named(slot.column, name))) [[likely]] return slot.column;
      if (slot.column == kNone) return kNone;
    }
  }

 private:
  // Up to 16 bytes, a name is told apart by these alone.
  struct Key {
    uint64_t head = 0, tail = 0;
    size_t size = 0;
  };
  struct Slot {
    Key key;
    size_t column = kNone;
  };

  [[gnu::always_inline]] static Key key_of(Span name) {
    const size_t width = std::min<size_t>(name.size(), 8);
    const uint64_t mask = kFirstBytes[width];
    return {load<uint64_t>(name.data()) & mask,
            load<uint64_t>(name.data() + name.size() - width) & mask, name.size()};
  }

  [[gnu::always_inline]] size_t home_of(const Key& key, Span name) const {
    uint64_t hash = key.head + std::rotl(key.tail, 29);
    for (size_t at = 8; at + 8 < key.size; at += 8) [[unlikely]] {
      hash = std::rotl(hash * multiplier_, 29) + load<uint64_t>(&name[at]);
    }
    return hash * multiplier_ >> shift_;
  }

  bool is_named(size_t column, Span name) const;
  // Returns how many slots were passed over.
  size_t fill(bool is_list);

  const std::vector<Column>& columns_;
  std::vector<Slot> slots_;
  uint64_t multiplier_ = 0;
  int shift_;
  bool empty_ = true;
};

}  // namespace xd
