// Python's view of files and selections.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <algorithm>

#include "python.h"
#include "selection.h"

namespace xd {
namespace {

using namespace nb::literals;

// Getting the GIL back can take a switch interval, which fewer rows are not worth.
constexpr size_t kRowsToRelease = 4096;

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
  if (slots.size() != starts.size() || slots.size() != sizes.size()) {
    throw nb::value_error("slots, starts and sizes differ in length");
  }
  const auto locate = [&] {
    selection.extents.reserve(slots.size());
    for (size_t row = 0; row < slots.size(); ++row) {
      const Span buffer = held->at(static_cast<size_t>(slots(row))).span();
      const auto start = static_cast<size_t>(starts(row)), size = static_cast<size_t>(sizes(row));
      if (start > buffer.size() || size > buffer.size() - start) {
        throw std::out_of_range("a record lies outside its buffer");
      }
      selection.extents.push_back({.memory = buffer.data(), .start = start, .size = size});
    }
  };
  slots.size() >= kRowsToRelease ? without_gil(locate) : locate();
  return selection;
}

using ByteArray = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// A file, or bytes in memory, with the positions of the records in it.
struct Source {
  std::shared_ptr<File> file = std::make_shared<File>();

  Source(nb::bytes path, std::optional<ByteArray> data, std::optional<Int64Array> offsets,
         int64_t start, int64_t stride, int64_t size, int64_t mtime_ns, int64_t tag) {
    file->path.assign(path.c_str(), path.size());
    if (data) file->memory = {data->data(), data->size()};
    if (offsets) file->offsets = span_of(*offsets);
    file->owner = std::make_shared<std::pair<decltype(data), decltype(offsets)>>(data, offsets);
    file->start = start;
    file->stride = stride;
    file->size = size;
    file->mtime_ns = mtime_ns;
    file->tag = tag;
  }
};

std::vector<int64_t> edges_of(std::optional<Int64Array> counts) {
  std::vector<int64_t> edges{0};
  for (int64_t count : counts ? span_of(*counts) : std::span<const int64_t>()) {
    int64_t next;
    if (count < 0 || __builtin_add_overflow(edges.back(), count, &next)) {
      throw nb::value_error("a count of records is out of range");
    }
    edges.push_back(next);
  }
  return edges;
}

// The table is copied when it changes while selections share it. Its methods run under the GIL
// or, without one, under the object's lock.
class Files {
 public:
  Files(std::optional<Int64Array> counts, bool framed)
      : table_(std::make_shared<FileTable>(edges_of(counts))), framed_(framed) {}

  void attach(uint32_t slot, nb::bytes path, std::optional<Int64Array> offsets, int64_t size,
              int64_t mtime_ns) {
    const Source source(path, std::nullopt, offsets, 0, 0, size, mtime_ns, 0);
    Run run{0, 0, 0, source.file};
    if (offsets) {
      if (offsets->size() != static_cast<size_t>(count(slot)) + 1) {
        throw nb::value_error("offsets must hold one entry more than the slot's count");
      }
      run.first = run.origin = table_->firsts()[slot];
      run.stop = table_->firsts()[slot + 1];
    }
    set(slot, {run});
  }

  void detach(uint32_t slot) { set(slot, {}); }

  void add(uint32_t slot, const Source& source, const std::vector<int64_t>& bounds) {
    if (bounds.empty() || bounds.size() % 2 || !std::is_sorted(bounds.begin(), bounds.end()) ||
        bounds.front() < 0 || bounds.back() > count(slot)) {
      throw nb::value_error("bounds must be rising pairs within the slot's count");
    }
    Runs added;
    int64_t held = 0;
    for (size_t at = 0; at < bounds.size(); at += 2) {
      const int64_t first = table_->firsts()[slot] + bounds[at], rows = bounds[at + 1] - bounds[at];
      if (rows) added.push_back({first, first + rows, first - held, source.file});
      held += rows;
    }
    if (!source.file->stride && std::ssize(source.file->offsets) != held + 1) {
      throw nb::value_error("offsets must hold one entry more than the runs have records");
    }
    set(slot, overlaid(table_->runs(slot), added));
  }

  void remove(uint32_t slot, int64_t tag) {
    Runs runs = table_->runs(slot);
    if (std::erase_if(runs, [&](const Run& run) { return run.file->tag == tag; })) {
      set(slot, std::move(runs));
    }
  }

  nb::object tags(Int64Array indices) const {
    Buffer tags;
    for (int64_t index : checked(indices)) {
      const Run* run = table_->find(index);
      tags.append_int64(run ? run->file->tag : -1);
    }
    return to_array<int64_t>(std::move(tags));
  }

  Selection records(Int64Array indices, const std::vector<Selection>& following) const {
    Selection selection;
    selection.table = table_;
    selection.framed = framed_;
    int64_t more = 0;
    for (const Selection& next : following) {
      if (!next.table || next.framed != framed_) throw nb::value_error("the tables do not join");
      selection.following.push_back(next.table);
      more += next.table->firsts().back();
    }
    selection.memory_owner = std::make_shared<Int64Array>(indices);
    selection.indices = checked(indices, more);
    return selection;
  }

  Selection extents(Int64Array places, Int64Array indices) const {
    Selection selection;
    selection.table = table_;
    selection.memory_owner = std::make_shared<std::pair<Int64Array, Int64Array>>(places, indices);
    selection.places = span_of(places);
    selection.indices = span_of(indices);
    return selection;
  }

 private:
  int64_t count(size_t slot) const {
    const auto& firsts = table_->firsts();
    if (slot + 1 >= firsts.size()) throw nb::value_error("the slot has no count");
    return firsts[slot + 1] - firsts[slot];
  }

  std::span<const int64_t> checked(const Int64Array& array, int64_t more = 0) const {
    const std::span<const int64_t> indices = span_of(array);
    const int64_t last = table_->firsts().back() + more - 1;
    uint64_t signs = 0;  // without a branch, so that the loop vectorises
    for (const uint64_t index : indices) signs |= index | (last - index);
    if (signs >> 63) throw nb::index_error("no such record");
    return indices;
  }

  void set(size_t slot, Runs runs) {
    // use_count alone orders nothing. Dropping a reference afterwards does, so a thread that has
    // just let go of the table has also finished reading it.
    if (const auto probe = table_; probe.use_count() > 2) {
      table_ = std::make_shared<FileTable>(*table_);
    }
    table_->set(slot, std::move(runs));
  }

  std::shared_ptr<FileTable> table_;
  bool framed_;
};

// The mapping keeps the open file alive, and with it any flock, although the descriptor is closed.
nb::object map_file(int descriptor, size_t size, bool inherited) {
  struct Area {
    void* start;
    size_t length;
    pid_t only_in;  // 0 if forked children have it too
  };
  const size_t length = std::max<size_t>(size, 1);
  void* start = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  const bool left_out = !inherited && !madvise(start, length, MADV_DONTFORK);
  const nb::capsule owner(new Area{start, length, left_out ? getpid() : 0}, [](void* kept) noexcept {
    const std::unique_ptr<Area> area(static_cast<Area*>(kept));
    if (!area->only_in || area->only_in == getpid()) munmap(area->start, area->length);
  });
  return nb::cast(nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(start, {size}, owner));
}

}  // namespace

void bind_selection(nb::module_& module) {
  nb::class_<Selection>(module, "Selection")
      .def("__len__", &Selection::size)
      .def_static("of_payloads", of_payloads, "payloads"_a)
      .def_static("of_buffers", of_buffers, "buffers"_a, "slots"_a, "starts"_a, "sizes"_a);
  nb::class_<Source>(module, "Source")
      .def(nb::init<nb::bytes, std::optional<ByteArray>, std::optional<Int64Array>, int64_t,
                    int64_t, int64_t, int64_t, int64_t>(),
           "path"_a = nb::bytes(""), "data"_a = nb::none(), "offsets"_a = nb::none(),
           "start"_a = 0, "stride"_a = 0, "size"_a = -1, "mtime_ns"_a = -1, "tag"_a = 0);
  nb::class_<Files>(module, "Files")
      .def(nb::init<std::optional<Int64Array>, bool>(), "counts"_a = nb::none(), "framed"_a = true)
      .def("copy", [](const Files& files) { return files; }, nb::lock_self())
      .def("attach", &Files::attach, "slot"_a, "path"_a, "offsets"_a = nb::none(), "size"_a = -1,
           "mtime_ns"_a = -1, nb::lock_self())
      .def("detach", &Files::detach, "slot"_a, nb::lock_self())
      .def("add", &Files::add, "slot"_a, "source"_a, "bounds"_a, nb::lock_self())
      .def("remove", &Files::remove, "slot"_a, "tag"_a, nb::lock_self())
      .def("tags", &Files::tags, "indices"_a, nb::lock_self())
      .def("records", &Files::records, "indices"_a, "following"_a = nb::tuple(),
           nb::lock_self())
      .def("extents", &Files::extents, "places"_a, "indices"_a, nb::lock_self());
  module.def("map_file", map_file, "descriptor"_a, "size"_a, "inherited"_a);
}

}  // namespace xd
