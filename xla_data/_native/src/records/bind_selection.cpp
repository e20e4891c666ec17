// Python's view of files and selections.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "python.h"
#include "selection.h"

namespace xd {
namespace {

using namespace nb::literals;

// Calls add(slot, start, size) for each row.
template <class Add>
void each_extent(const Int64Array& slots, const Int64Array& starts, const Int64Array& sizes,
                 Add add) {
  if (slots.size() != starts.size() || slots.size() != sizes.size()) {
    throw nb::value_error("slots, starts and sizes differ in length");
  }
  for (size_t row = 0; row < slots.size(); ++row) {
    add(static_cast<size_t>(slots(row)), static_cast<size_t>(starts(row)),
        static_cast<size_t>(sizes(row)));
  }
}

Selection of_payloads(nb::handle payloads) {
  const auto held = std::make_shared<std::deque<HeldBytes>>(hold_all(payloads));
  Selection selection;
  selection.memory_owner = held;
  selection.framed = false;
  for (const HeldBytes& payload : *held) {
    selection.extents.push_back({.memory = payload.span().data(), .size = payload.span().size()});
  }
  return selection;
}

Selection of_buffers(nb::handle buffers, Int64Array slots, Int64Array starts, Int64Array sizes) {
  const auto held = std::make_shared<std::deque<HeldBytes>>(hold_all(buffers));
  Selection selection;
  selection.memory_owner = held;
  each_extent(slots, starts, sizes, [&](size_t slot, size_t start, size_t size) {
    const Span buffer = held->at(slot).span();
    if (start > buffer.size() || size > buffer.size() - start) {
      throw nb::index_error("a record lies outside its buffer");
    }
    selection.extents.push_back({.memory = buffer.data(), .start = start, .size = size});
  });
  return selection;
}

// The table is copied when it changes while selections share it. Its methods run under the GIL
// or, without one, under the object's lock.
class Files {
 public:
  explicit Files(std::optional<Int64Array> counts) : table_(std::make_shared<FileTable>()) {
    if (!counts) return;
    for (int64_t count : span_of(*counts)) {
      int64_t next;
      if (count < 0 || __builtin_add_overflow(table_->firsts.back(), count, &next)) {
        throw nb::value_error("a count of records is out of range");
      }
      table_->firsts.push_back(next);
    }
  }

  void attach(uint32_t slot, nb::bytes path, std::optional<Int64Array> offsets, int64_t size,
              int64_t mtime_ns) {
    auto file = std::make_shared<File>();
    file->path.assign(path.c_str(), path.size());
    file->size = size;
    file->mtime_ns = mtime_ns;
    if (offsets) {
      const auto& firsts = table_->firsts;
      if (size_t{slot} + 1 >= firsts.size() ||
          offsets->size() != static_cast<size_t>(firsts[slot + 1] - firsts[slot]) + 1) {
        throw nb::value_error("offsets must hold one entry more than the slot's count");
      }
      file->offsets = span_of(*offsets);
      file->offsets_owner = std::make_shared<Int64Array>(*offsets);
    }
    replace(slot, std::move(file));
  }

  void detach(uint32_t slot) {
    if (table_->file(slot)) replace(slot, nullptr);
  }

  std::vector<size_t> slots(Int64Array indices) const {
    std::vector<size_t> distinct;
    std::vector<bool> seen(table_->firsts.size());
    for (int64_t index : checked(indices)) {
      const size_t slot = table_->slot_of(index);
      if (!seen[slot]) distinct.push_back(slot);
      seen[slot] = true;
    }
    return distinct;
  }

  Selection records(Int64Array indices) const {
    Selection selection;
    selection.table = table_;
    selection.indices = checked(indices);
    return selection;
  }

  Selection extents(Int64Array slots, Int64Array starts, Int64Array sizes) const {
    Selection selection;
    selection.table = table_;
    selection.extents.reserve(slots.size());
    each_extent(slots, starts, sizes, [&](size_t slot, size_t start, size_t size) {
      selection.extents.push_back({.file = table_->file(slot), .start = start, .size = size});
    });
    return selection;
  }

 private:
  std::vector<int64_t> checked(const Int64Array& array) const {
    std::vector<int64_t> indices(array.data(), array.data() + array.size());
    for (int64_t index : indices) {
      if (index < 0 || index >= table_->firsts.back()) throw nb::index_error("no such record");
    }
    return indices;
  }

  void replace(size_t slot, std::shared_ptr<const File> file) {
    // use_count alone orders nothing. Dropping a reference afterwards does, so a thread that has
    // just let go of the table has also finished reading it.
    if (const auto probe = table_; probe.use_count() > 2) {
      table_ = std::make_shared<FileTable>(*table_);
    }
    if (slot >= table_->files.size()) table_->files.resize(slot + 1);
    table_->files[slot].swap(file);
  }

  std::shared_ptr<FileTable> table_;
};

}  // namespace

void bind_selection(nb::module_& module) {
  nb::class_<Selection>(module, "Selection")
      .def("__len__", &Selection::size)
      .def_static("of_payloads", of_payloads, "payloads"_a)
      .def_static("of_buffers", of_buffers, "buffers"_a, "slots"_a, "starts"_a, "sizes"_a);
  nb::class_<Files>(module, "Files")
      .def(nb::init<std::optional<Int64Array>>(), "counts"_a = nb::none())
      .def("attach", &Files::attach, "slot"_a, "path"_a, "offsets"_a = nb::none(), "size"_a = -1,
           "mtime_ns"_a = -1, nb::lock_self())
      .def("detach", &Files::detach, "slot"_a, nb::lock_self())
      .def("slots", &Files::slots, "indices"_a, nb::lock_self())
      .def("records", &Files::records, "indices"_a, nb::lock_self())
      .def("extents", &Files::extents, "slots"_a, "starts"_a, "sizes"_a, nb::lock_self());
}

}  // namespace xd
