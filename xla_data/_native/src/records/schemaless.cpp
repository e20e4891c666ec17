#include "schemaless.h"

#include <algorithm>

namespace xd {
namespace {

struct Entry {
  std::string_view name;
  bool is_list;
  Span bytes;
};

// Sorted by name, and with only the last of entries that share one.
void list_entries(Span record, std::vector<Entry>& entries) {
  entries.clear();
  each_map(record, [&](Span map, bool is_list) {
    each_message(map, 1, [&](Span entry) {
      entries.push_back({as_text(name_of(entry)), is_list, entry});
    });
  });
  const auto key = [](const Entry& entry) { return std::tie(entry.name, entry.is_list); };
  std::reverse(entries.begin(), entries.end());
  std::stable_sort(entries.begin(), entries.end(),
                   [&](const Entry& a, const Entry& b) { return key(a) < key(b); });
  entries.erase(std::unique(entries.begin(), entries.end(),
                            [&](const Entry& a, const Entry& b) { return key(a) == key(b); }),
                entries.end());
}

template <class Visit>
void each_feature(const Entry& entry, Feature& feature, Visit visit) {
  if (entry.is_list) return feature.each_step(entry.bytes, visit);
  feature.read_entry(entry.bytes);
  visit();
}

DecodedFeature decode_feature(const Feature& feature) {
  DecodedFeature decoded{feature.kind, {}};
  ColumnValues& out = decoded.values;
  if (feature.kind == Kind::kBytes) {
    for (Span run : feature.runs) {
      out.values.append(run);
      out.sizes.append_int64(run.size());
    }
  } else if (feature.kind != Kind::kUnset) {
    const size_t size = feature.kind == Kind::kFloat ? 4 : 8;
    feature.decode_numbers(out.values.resize(feature.count() * size));
  }
  return decoded;
}

}  // namespace

std::vector<std::vector<DecodedEntry>> decode(const Selection& selection) {
  std::vector<std::vector<DecodedEntry>> records(selection.size());
  RecordReader reader(selection);
  std::vector<Entry> entries;
  Feature feature;
  reader.each_row([&](size_t row) {
    list_entries(reader.payload(row), entries);
    for (const Entry& entry : entries) {
      DecodedEntry decoded{std::string(entry.name), entry.is_list, {}};
      each_feature(entry, feature, [&] { decoded.steps.push_back(decode_feature(feature)); });
      records[row].push_back(std::move(decoded));
    }
  });
  return records;
}

Survey survey(const Selection& selection) {
  Survey result;
  RecordReader reader(selection);
  std::vector<Entry> entries;
  Feature feature;
  reader.each_row([&](size_t row) {
    list_entries(reader.payload(row), entries);
    for (const Entry& entry : entries) {
      const auto tally_of = [&](Kind kind) -> Tally& {
        const Survey::key_type key{entry.name, entry.is_list, kind};
        return result.try_emplace(key, Tally{.first_row = row}).first->second;
      };
      bool any = false;
      each_feature(entry, feature, [&] {
        Tally& tally = tally_of(feature.kind);
        const size_t count = feature.count();
        ++tally.entries;
        tally.values += count;
        tally.fewest = std::min(tally.fewest, count);
        tally.most = std::max(tally.most, count);
        any = true;
      });
      if (!any) tally_of(Kind::kUnset);
    }
  });
  return result;
}

}  // namespace xd
