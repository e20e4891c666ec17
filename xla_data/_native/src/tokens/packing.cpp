#include "packing.h"

#include <algorithm>
#include <vector>

namespace xd {
namespace {

constexpr int64_t kPairsToTry = 24;

// The pieces that have no row yet, by rising size.
class Waiting {
 public:
  explicit Waiting(std::span<const int64_t> sizes) {
    pieces_.reserve(sizes.size());
    for (const int64_t size : sizes) pieces_.emplace_back(size, pieces_.size());
    std::ranges::sort(pieces_);
  }

  int64_t count() const { return std::ssize(pieces_); }
  int64_t size(int64_t at) const { return pieces_[at].first; }

  int64_t count_fitting(int64_t room) const {
    return std::ranges::upper_bound(pieces_, room, {}, &Piece::first) - pieces_.begin();
  }

  size_t take(int64_t at) {
    const size_t number = pieces_[at].second;
    pieces_.erase(pieces_.begin() + at);
    return number;
  }

 private:
  using Piece = std::pair<uint32_t, uint32_t>;  // size and number
  std::vector<Piece> pieces_;
};

// Where the largest piece would leave a gap that nothing fits, two smaller ones may not.
int64_t first_of_best_pair(const Waiting& waiting, int64_t room, int64_t choice) {
  int64_t gap = room - waiting.size(choice);
  const int64_t candidates = waiting.count_fitting(room - waiting.size(0));
  for (int64_t first = candidates - 1; first >= 0 && gap; first -= candidates / kPairsToTry + 1) {
    const int64_t rest = room - waiting.size(first);
    const int64_t second = waiting.count_fitting(rest) - 1;
    if (second != first && rest - waiting.size(second) < gap) {
      gap = rest - waiting.size(second);
      choice = first;
    }
  }
  return choice;
}

}  // namespace

FilledRows fill_rows(std::span<const int64_t> sizes, int64_t length) {
  Waiting waiting(sizes);
  FilledRows rows;
  const int64_t tolerated = length / 256;
  while (waiting.count()) {
    rows.row_starts.append_int64(sizes.size() - waiting.count());
    int64_t room = length - waiting.size(waiting.count() - 1);
    rows.pieces.append_int64(waiting.take(waiting.count() - 1));
    while (const int64_t fitting = waiting.count_fitting(room)) {
      int64_t choice = fitting - 1;
      const int64_t gap = room - waiting.size(choice);
      if (tolerated < gap && gap < waiting.size(0)) {
        choice = first_of_best_pair(waiting, room, choice);
      }
      room -= waiting.size(choice);
      rows.pieces.append_int64(waiting.take(choice));
    }
  }
  return rows;
}

void number_tokens(std::span<const int64_t> segment_ids, int64_t* positions) {
  for (auto run = segment_ids.begin(); run != segment_ids.end();) {
    // Each id has one run in a row, so its end can be found by bisection.
    const auto end =
        std::partition_point(run, segment_ids.end(), [&](int64_t id) { return id == *run; });
    const int64_t size = end - run, mask = *run ? -1 : 0;
    for (int64_t at = 0; at < size; ++at) positions[at] = at & mask;
    positions += size;
    run = end;
  }
}

}  // namespace xd
