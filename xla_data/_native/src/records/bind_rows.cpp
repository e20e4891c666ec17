// Picks rows out of decoded blocks, and turns selected rows into text or token ids.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "python.h"
#include "selection.h"

namespace xd {
namespace {

using namespace nb::literals;

// One column of a block, in chunks as Arrow holds them.
class Rows {
 public:
  explicit Rows(nb::handle chunks) {
    for (nb::handle given : chunks) {
      Chunk chunk{.first = count_,
                  .data = held_.emplace_back(given[1]).span(),
                  .unit = nb::cast<uint32_t>(given[2])};
      const auto count = nb::cast<uint32_t>(given[0]);
      if (!given[3].is_none()) {
        chunk.offsets = held_.emplace_back(given[3]).span();
        chunk.width = chunk.offsets.size() / (size_t{count} + 1);
        if (chunk.width != 4 && chunk.width != 8) throw nb::value_error("offsets do not fit rows");
      }
      if (count) chunks_.push_back(chunk);
      count_ += count;
    }
  }
  Rows(const Rows&) = delete;

  Extent extent(int64_t row) const {
    if (row < 0 || row >= count_) throw nb::index_error("no such row");
    const Chunk& chunk =
        chunks_[last_at_most(chunks_.size(), row, [&](size_t at) { return chunks_[at].first; })];
    const uint64_t start = chunk.offset(row - chunk.first);
    const uint64_t stop = chunk.offset(row - chunk.first + 1);
    if (start > stop || stop > chunk.data.size() || stop * chunk.unit > chunk.data.size()) {
      throw nb::index_error("a row lies outside its buffer");
    }
    return {.memory = chunk.data.data(),
            .start = start * chunk.unit,
            .size = (stop - start) * chunk.unit};
  }

 private:
  struct Chunk {
    int64_t first;
    Span data;
    uint64_t unit;
    Span offsets;
    size_t width = 0;  // of an offset; 0 where each row is one unit

    uint64_t offset(size_t row) const {
      if (!width) return row;
      return width == 4 ? load<uint32_t>(&offsets[4 * row]) : load<uint64_t>(&offsets[8 * row]);
    }
  };

  std::deque<HeldBytes> held_;
  std::vector<Chunk> chunks_;
  int64_t count_ = 0;
};

Selection select_rows(nb::handle columns, Int64Array which, Int64Array rows) {
  if (which.size() != rows.size()) throw nb::value_error("which and rows differ in length");
  const auto owner = std::make_shared<nb::tuple>(columns);
  std::vector<const Rows*> blocks;
  for (nb::handle column : *owner) blocks.push_back(&nb::cast<const Rows&>(column));
  Selection selection;
  selection.memory_owner = owner;
  selection.framed = false;
  selection.extents.reserve(rows.size());
  for (size_t at = 0; at < rows.size(); ++at) {
    selection.extents.push_back(blocks.at(which(at))->extent(rows(at)));
  }
  return selection;
}

// The rows of `select_rows`, end to end. Each is a cache miss, so later ones are asked for early.
Buffer joined(const Selection& selection) {
  constexpr size_t kAhead = 8, kLine = 64, kMostAhead = 512;
  if (selection.table || selection.framed) throw nb::value_error("rows must lie bare in memory");
  const std::vector<Extent>& extents = selection.extents;
  size_t total = 0;
  for (const Extent& extent : extents) total += extent.size;
  Buffer all;
  all.reserve(total);
  for (size_t row = 0; row < extents.size(); ++row) {
    const Extent& next = extents[std::min(row + kAhead, extents.size() - 1)];
    for (size_t at = 0; at < std::min(next.size, kMostAhead); at += kLine) {
      __builtin_prefetch(next.memory + next.start + at);
    }
    all.append({extents[row].memory + extents[row].start, extents[row].size});
  }
  return all;
}

nb::list texts(const Selection& selection) {
  const Buffer all = without_gil([&] { return joined(selection); });
  const auto* start = reinterpret_cast<const char*>(all.data());
  nb::list list;
  for (const Extent& extent : selection.extents) {
    const nb::object text = nb::steal(PyUnicode_DecodeUTF8(start, extent.size, nullptr));
    if (!text) throw nb::python_error();
    list.append(text);
    start += extent.size;
  }
  return list;
}

template <size_t kWidth>
void copy_strided(const uint8_t* in, size_t stride, uint8_t* out, size_t rows, size_t width) {
  for (size_t row = 0; row < rows; ++row) {
    std::memcpy(out + row * (kWidth ? kWidth : width), in + row * stride, kWidth ? kWidth : width);
  }
}

nb::list transpose(const Selection& selection, const std::vector<uint32_t>& widths) {
  constexpr size_t kTile = 64;  // rows that stay in the first-level cache
  const size_t stride = std::accumulate(widths.begin(), widths.end(), size_t{0});
  for (const Extent& extent : selection.extents) {
    if (extent.size != stride) throw nb::value_error("a row is not as wide as its fields");
  }
  std::vector<Buffer> fields(widths.size());
  without_gil([&] {
    const Buffer all = joined(selection);
    for (size_t at = 0; at < widths.size(); ++at) fields[at].resize(selection.size() * widths[at]);
    for (size_t first = 0; first < selection.size(); first += kTile) {
      const uint8_t* in = all.data() + first * stride;
      for (size_t at = 0; at < widths.size(); in += widths[at++]) {
        const size_t width = widths[at];
        const auto copy = width == 8   ? copy_strided<8>
                          : width == 4 ? copy_strided<4>
                                       : copy_strided<0>;
        copy(in, stride, fields[at].data() + first * width,
             std::min(kTile, selection.size() - first), width);
      }
    }
  });
  nb::list arrays;
  for (Buffer& field : fields) arrays.append(to_array<uint8_t>(std::move(field)));
  return arrays;
}

nb::object payload_sizes(const Selection& selection) {
  return to_array<int64_t>(without_gil([&] {
    Buffer sizes;
    RecordReader reader(selection);
    reader.each_row_unchecked([&](size_t row) { sizes.append_int64(reader.payload_size(row)); });
    return sizes;
  }));
}

template <class Stored>
Buffer widened(const Selection& selection) {
  RecordReader reader(selection);
  size_t total = 0;
  reader.each_row_unchecked([&](size_t row) { total += reader.payload_size(row); });
  Buffer values;
  values.reserve(total / sizeof(Stored) * 8);
  reader.each_row([&](size_t row) {
    const Span payload = reader.payload(row);
    const size_t count = payload.size() / sizeof(Stored);
    const uint8_t* __restrict in = payload.data();
    uint8_t* __restrict out = values.extend(8 * count);
    for (size_t at = 0; at < count; ++at) {
      store(out + 8 * at, static_cast<int64_t>(load<Stored>(in + sizeof(Stored) * at)));
    }
  });
  return values;
}

nb::object widen(const Selection& selection, size_t width, bool is_signed) {
  const auto kernel = width == 1   ? (is_signed ? widened<int8_t> : widened<uint8_t>)
                      : width == 2 ? (is_signed ? widened<int16_t> : widened<uint16_t>)
                      : width == 4 ? (is_signed ? widened<int32_t> : widened<uint32_t>)
                                   : widened<int64_t>;
  return to_array<int64_t>(without_gil([&] { return kernel(selection); }));
}

}  // namespace

void bind_rows(nb::module_& module) {
  nb::class_<Rows>(module, "Rows").def(nb::init<nb::handle>(), "chunks"_a);
  module.def("select_rows", select_rows, "columns"_a, "which"_a, "rows"_a);
  module.def("texts", texts);
  module.def("transpose", transpose, "selection"_a, "widths"_a);
  module.def("payload_sizes", payload_sizes);
  module.def("widen", widen, "selection"_a, "width"_a, "is_signed"_a);
}

}  // namespace xd
