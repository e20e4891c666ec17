// The Python face of packing.h, and the reading of a tokenizer's lists. See _core.pyi.
#include <algorithm>

#include "packing.h"
#include "python.h"

namespace xd {
namespace {

using Rows = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using AnyRows = nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>;

nb::tuple fill(const Int64Array& sizes, uint32_t length) {
  const auto fits = [&](int64_t size) { return 0 < size && size <= length; };
  if (sizes.size() > UINT32_MAX || !std::ranges::all_of(span_of(sizes), fits)) {
    throw nb::value_error("every piece must have from 1 to `length` tokens");
  }
  FilledRows rows = without_gil([&] { return fill_rows(span_of(sizes), length); });
  return nb::make_tuple(to_array<int64_t>(std::move(rows.pieces)),
                        to_array<int64_t>(std::move(rows.row_starts)));
}

void copy_pieces(const nb::list& arrays, const Int64Array& documents, const Int64Array& starts,
                 const Int64Array& sizes, const Int64Array& targets, const AnyRows& out) {
  const size_t count = documents.size(), item = out.itemsize();
  if (starts.size() != count || sizes.size() != count || targets.size() != count) {
    throw nb::value_error("every piece needs a start, a size and a target");
  }
  const auto held = hold_all(arrays);
  without_gil([&] {
    for (size_t at = 0; at < count; ++at) {
      const Span values = held.at(documents(at)).span();
      const size_t start = starts(at), size = sizes(at), target = targets(at);
      if (!size) continue;
      const auto inside = [&](size_t first, size_t all) {
        return first <= all && size <= all - first;
      };
      if (!inside(start, values.size() / item) || !inside(target, out.size())) {
        throw std::out_of_range("a piece lies outside its document or the rows");
      }
      std::memcpy(static_cast<uint8_t*>(out.data()) + target * item, &values[start * item],
                  size * item);
    }
  });
}

nb::object positions(const Rows& segment_ids) {
  Buffer buffer;
  auto* out = reinterpret_cast<int64_t*>(buffer.resize(segment_ids.size() * sizeof(int64_t)));
  without_gil([&] {
    const size_t length = segment_ids.shape(1);
    for (size_t at = 0; at < segment_ids.size(); at += length) {
      number_tokens({segment_ids.data() + at, length}, out + at);
    }
  });
  return to_array<int64_t>(std::move(buffer));
}

nb::object join_lists(const nb::list& lists) {
  Buffer joined;
  for (nb::handle list : lists) {
    if (!PyList_CheckExact(list.ptr())) return nb::none();
    for (nb::handle item : nb::borrow<nb::list>(list)) {
      if (!PyLong_CheckExact(item.ptr())) return nb::none();
      int overflow;
      const int64_t value = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
      if (overflow || value != static_cast<int32_t>(value)) return nb::none();
      store(joined.extend(sizeof(int32_t)), static_cast<int32_t>(value));
    }
  }
  return to_array<int32_t>(std::move(joined));
}

}  // namespace

void bind_tokens(nb::module_& module) {
  using namespace nb::literals;
  module.def("fill_rows", fill, "sizes"_a, "length"_a);
  module.def("copy_pieces", copy_pieces, "arrays"_a, "documents"_a, "starts"_a, "sizes"_a,
             "targets"_a, "out"_a.noconvert());
  module.def("positions", positions, "segment_ids"_a);
  module.def("join_lists", join_lists, "lists"_a);
}

}  // namespace xd
