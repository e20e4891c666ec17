#include "table.h"

#include <algorithm>

namespace xd {
namespace {

const Runs kNoRuns;

}  // namespace

size_t FileTable::slot_of(int64_t index) const {
  const int64_t* edges = firsts_->data();
  return last_at_most(firsts_->size() - 1, index, [&](size_t slot) { return edges[slot]; });
}

const Runs& FileTable::runs(size_t slot) const {
  const size_t page = slot / kPageSlots;
  if (page >= pages_.size() || !pages_[page]) return kNoRuns;
  const auto& found = (*pages_[page])[slot % kPageSlots];
  return found ? *found : kNoRuns;
}

const Run* FileTable::find(int64_t index) const {
  const Runs& all = runs(slot_of(index));
  if (all.empty()) return nullptr;
  const Run& run = all[last_at_most(all.size(), index, [&](size_t at) { return all[at].first; })];
  return run.first <= index && index < run.stop ? &run : nullptr;
}

void FileTable::set(size_t slot, Runs runs) {
  const size_t number = slot / kPageSlots;
  if (number >= pages_.size()) pages_.resize(number + 1);
  auto page = pages_[number] ? std::make_shared<Page>(*pages_[number]) : std::make_shared<Page>();
  (*page)[slot % kPageSlots] = std::make_shared<Runs>(std::move(runs));
  pages_[number] = std::move(page);
}

Runs overlaid(const Runs& old, const Runs& added) {
  Runs result = added;
  auto next = added.begin();
  for (Run rest : old) {
    while (next != added.end() && next->stop <= rest.first) ++next;
    for (auto cut = next; cut != added.end() && cut->first < rest.stop; ++cut) {
      if (rest.first < cut->first) {
        result.push_back({rest.first, cut->first, rest.origin, rest.file});
      }
      rest.first = cut->stop;
    }
    if (rest.first < rest.stop) result.push_back(std::move(rest));
  }
  const auto earlier = [](const Run& a, const Run& b) { return a.first < b.first; };
  std::inplace_merge(result.begin(), result.begin() + std::ssize(added), result.end(), earlier);
  return result;
}

}  // namespace xd
