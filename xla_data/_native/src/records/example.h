// The messages of tf.train.Example and SequenceExample, merged by protobuf's rules.
//
//   Example, SequenceExample { 1: Features, 2: FeatureLists }
//   Features, FeatureLists   { 1: repeated entry { 1: name, 2: Feature or FeatureList } }
//   FeatureList              { 1: repeated Feature }
//   Feature                  { oneof 1: BytesList, 2: FloatList, 3: Int64List }
//   each list                { 1: repeated value }
#pragma once

#include <vector>

#include "varint.h"
#include "wire.h"

namespace xd {

// Numbered as Feature's fields.
enum class Kind : uint8_t { kUnset, kBytes, kFloat, kInt64 };
inline constexpr const char* kKindNames[] = {"no", "bytes", "float", "int64"};

// Calls visit(map, is_list) for each Features or FeatureLists message of a record.
template <class Visit>
inline void each_map(Span record, Visit visit) {
  for (Fields fields(record); fields.more();) {
    const Field field = fields.next();
    if (field.is_message(1) || field.is_message(2)) {
      visit(field.bytes, field.number == 2);
    } else if (field.number == 1) {
      // Protobuf would skip it, and so read a TensorBoard event as an Example without features.
      malformed("its first field is not a message");
    }
  }
}

inline Span name_of(Span entry) {
  Span name = entry.first(0);
  each_message(entry, 1, [&](Span text) { name = text; });
  return name;
}

// A Feature as runs of encoded values: whole varints, whole floats, or one bytes value each.
struct Feature {
  Kind kind = Kind::kUnset;
  std::vector<Span> runs;

  void clear() {
    kind = Kind::kUnset;
    runs.clear();
  }

  void read_entry(Span entry) {
    clear();
    each_message(entry, 2, [&](Span message) { merge(message); });
  }

  // Calls visit() with each step of a FeatureLists entry loaded in turn.
  template <class Visit>
  void each_step(Span entry, Visit visit) {
    each_message(entry, 2, [&](Span list) {
      each_message(list, 1, [&](Span message) {
        clear();
        merge(message);
        visit();
      });
    });
  }

  size_t count() const {
    if (kind == Kind::kBytes) return runs.size();
    size_t total = 0;
    for (Span run : runs) total += kind == Kind::kFloat ? run.size() / 4 : count_varints(run);
    return total;
  }

  // Writes count() float or int64 values into a Buffer.
  void decode_numbers(uint8_t* out) const {
    for (const Span& run : runs) {
      if (kind == Kind::kFloat) {
        std::memcpy(out, run.data(), run.size());
        out += run.size();
      } else {
        decode_varints(run, out);
        if (&run != &runs.back()) out += 8 * count_varints(run);
      }
    }
  }

 private:
  void merge(Span message) {
    for (Fields fields(message); fields.more();) {
      const Field field = fields.next();
      if (field.wire != Wire::kSized || field.number > 3) continue;
      if (kind != static_cast<Kind>(field.number)) runs.clear();
      kind = static_cast<Kind>(field.number);
      merge_list(field.bytes);
    }
  }

  void merge_list(Span list) {
    for (Fields fields(list); fields.more();) {
      const auto [number, wire, bytes] = fields.next();
      if (number != 1) continue;
      if (wire == Wire::kSized) {
        if (kind == Kind::kFloat && bytes.size() % 4) malformed("a float is cut short");
        if (kind == Kind::kInt64 && !bytes.empty() && bytes.back() >= 0x80) {
          malformed("a varint is cut short");
        }
        runs.push_back(bytes);
      } else if (kind == Kind::kFloat ? wire == Wire::kFixed32
                                      : kind == Kind::kInt64 && wire == Wire::kVarint) {
        runs.push_back(bytes);
      }
    }
  }
};

}  // namespace xd
