// Which file holds each record of a dataset.
#pragma once

#include <array>
#include <vector>

#include "file.h"

namespace xd {

// The last of `count` places whose key is at most `value`, or else 0. It has no branches, since a
// shuffle makes each of them a coin toss.
template <class Key>
size_t last_at_most(size_t count, int64_t value, Key key) {
  size_t place = 0;
  for (size_t left = count; left > 1; left -= left / 2) {
    place += key(place + left / 2) <= value ? left / 2 : 0;
  }
  return place;
}

// Records [first, stop) of the dataset, of which number i is record i - origin of `file`.
struct Run {
  int64_t first, stop, origin;
  std::shared_ptr<const File> file;
};

// Disjoint and in rising order.
using Runs = std::vector<Run>;

// Each slot holds the runs that are at hand of one stored file. Copies share whatever they have not
// changed since, so that readers need no lock and a change costs little among many files.
class FileTable {
 public:
  explicit FileTable(std::vector<int64_t> firsts)
      : firsts_(std::make_shared<std::vector<int64_t>>(std::move(firsts))) {}

  // The index of each slot's first record, then the total.
  const std::vector<int64_t>& firsts() const { return *firsts_; }
  size_t slot_of(int64_t index) const;
  const Runs& runs(size_t slot) const;
  const Run* find(int64_t index) const;
  void set(size_t slot, Runs runs);

 private:
  static constexpr size_t kPageSlots = 128;
  using Page = std::array<std::shared_ptr<const Runs>, kPageSlots>;

  std::shared_ptr<const std::vector<int64_t>> firsts_;
  std::vector<std::shared_ptr<const Page>> pages_;
};

// `old`, with `added` in place of whatever it overlaps.
Runs overlaid(const Runs& old, const Runs& added);

}  // namespace xd
