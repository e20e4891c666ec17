// A libFuzzer target for framing and parsing. Beyond what the sanitizers catch, it aborts when the
// SIMD and portable paths disagree, or when parsing with and without a schema do.
#include <cstdlib>
#include <optional>

#include "cpu.h"
#include "records/framing.h"
#include "records/parser.h"
#include "records/schemaless.h"

using namespace xd;

namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

Column column(const char* name, Kind kind, const char* dtype, size_t unit, bool ragged) {
  Column made{.name = name, .kind = kind, .dtype = &dtype_named(dtype), .unit = unit, .ragged = ragged};
  made.padding.assign(made.dtype->size, '\1');
  if (!ragged) made.fallback.emplace(unit, made.padding);
  return made;
}

// One name for each way of asking, in the context and in the feature lists. The first three take
// any record of their kind as it is.
std::vector<Column> every_kind_of_column() {
  std::vector<Column> columns{
      column("a", Kind::kInt64, "int64", 1, true),
      column("b", Kind::kFloat, "float32", 1, true),
      column("c", Kind::kBytes, "bytes", 1, true),
      column("d", Kind::kInt64, "int64", 1, false),
      column("e", Kind::kFloat, "float32", 1, false),
      column("f", Kind::kInt64, "uint8", 1, false),
      column("g", Kind::kFloat, "float16", 2, true),
      column("h", Kind::kBytes, "bytes", 2, false),
      column("i", Kind::kInt64, "int16", 1, true),
      column("a/name/of/over/16/bytes", Kind::kInt64, "int32", 3, false),
  };
  columns[8].pad_to = 5;
  columns[8].truncate = true;
  for (size_t i = 0, count = columns.size(); i < count; ++i) {
    columns.push_back(columns[i]);
    columns.back().is_list = true;
  }
  return columns;
}

template <class Work>
auto attempt(Work work) -> std::optional<decltype(work())> {
  try {
    return work();
  } catch (const Failure&) {
    return std::nullopt;
  }
}

bool same(const Buffer& a, const Buffer& b) { return as_text(a.span()) == as_text(b.span()); }

void check_against_schemaless(const Parser& parser, const std::vector<ColumnValues>& parsed,
                              const std::vector<DecodedEntry>& entries) {
  for (const DecodedEntry& entry : entries) {
    for (size_t i = 0; i < 5; ++i) {
      if (entry.is_list || entry.name != parser.columns()[i].name) continue;
      const Buffer& values = entry.steps[0].values.values;
      if (i < 3 || values.size()) require(same(values, parsed[i].values));
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Parser parser(every_kind_of_column());
  const Span input{data, size};
  scan(input, true);
  find_header(input, 0);

  // Framed by us, since mutation would never get past a checksum. The portable path checks it.
  active_simd = best_simd();
  std::vector<uint8_t> framed(size + kFrameBytes);
  frame(input, framed.data());
  Selection selection;
  selection.extents.push_back({.memory = framed.data(), .size = framed.size()});

  const auto fast = attempt([&] { return parser.parse(selection); });
  const auto decoded = attempt([&] { return decode(selection); });
  attempt([&] { return survey(selection); });
  if (fast && decoded) check_against_schemaless(parser, *fast, decoded->front());

  active_simd = Simd::kPortable;
  require(scan(framed, true).offsets.size() == 16);
  const auto portable = attempt([&] { return parser.parse(selection); });
  require(fast.has_value() == portable.has_value());
  for (size_t i = 0; fast && i < fast->size(); ++i) {
    const ColumnValues &a = (*fast)[i], &b = (*portable)[i];
    require(same(a.values, b.values) && same(a.sizes, b.sizes) && same(a.lengths, b.lengths));
  }
  return 0;
}
