// The extension module, with the calls that treat payloads as plain bytes. See _core.pyi.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu.h"
#include "python.h"
#include "records/bytes_list.h"
#include "records/crc32c.h"
#include "records/framing.h"
#include "records/selection.h"

namespace xd {

void bind_selection(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_parsing(nb::module_& module);
void bind_encoding(nb::module_& module);
void bind_images(nb::module_& module);
void bind_tokens(nb::module_& module);
void bind_random(nb::module_& module);
void bind_narrow(nb::module_& module);

namespace {

using namespace nb::literals;

nb::list payloads(const Selection& selection) {
  return to_bytes_list(without_gil([&] {
    ColumnValues all;
    RecordReader reader(selection);
    reader.each_row([&](size_t row) {
      const size_t size = reader.payload_size(row);
      const iovec whole{all.values.extend(size), size};
      reader.scatter(row, {&whole, 1});
      all.sizes.append_int64(size);
    });
    return all;
  }));
}

nb::list gather_fields(const Selection& selection, const std::vector<uint32_t>& widths) {
  const std::vector<size_t> sizes(widths.begin(), widths.end());
  nb::list arrays;
  for (Buffer& field : without_gil([&] { return gather(selection, sizes); })) {
    arrays.append(to_array<uint8_t>(std::move(field)));
  }
  return arrays;
}

nb::object frame_all(nb::handle payloads) {
  const auto held = hold_all(payloads);
  size_t total = 0;
  for (size_t row = 0; row < held.size(); ++row) {
    if (held[row].span().size() > kMaxRecordBytes) throw Failure{"too_large", "", row};
    total += held[row].span().size() + kFrameBytes;
  }
  const auto blank = blank_bytes(total);
  const auto fill = [&, out = blank.second]() mutable {
    for (const HeldBytes& payload : held) {
      frame(payload.span(), out);
      out += payload.span().size() + kFrameBytes;
    }
  };
  without_gil(fill);
  return blank.first;
}

nb::tuple scan_records(nb::handle data, bool check_payloads) {
  const HeldBytes held(data);
  Scan result = without_gil([&] { return scan(held.span(), check_payloads); });
  return nb::make_tuple(to_array<int64_t>(std::move(result.offsets)), result.stop, result.size);
}

std::vector<std::string> simd_levels() {
  return {kSimdNames, kSimdNames + static_cast<int>(best_simd()) + 1};
}

void set_simd_level(const std::string& name) {
  const auto levels = simd_levels();
  const auto level = std::find(levels.begin(), levels.end(), name);
  if (level == levels.end()) throw nb::value_error(("this CPU cannot run " + name).c_str());
  active_simd = static_cast<Simd>(level - levels.begin());
}

// Each step is checksummed and copied while it is in the CPU's cache. Small writes also get small
// pages, which a virtual machine is less likely to have handed back to its host than large ones.
uint32_t write_at(int descriptor, nb::handle data, size_t offset, uint32_t crc) {
  constexpr size_t kStepBytes = 64 << 10;
  const HeldBytes held(data);
  const int error = without_gil([&] {
    for (Span rest = held.span(); !rest.empty();) {
      const size_t step = std::min(rest.size(), kStepBytes);
      const ssize_t written = pwrite(descriptor, rest.data(), step, static_cast<off_t>(offset));
      if (written < 0 && errno == EINTR) continue;
      if (written < 0) return errno;
      crc = crc32c(rest.first(written), crc);
      rest = rest.subspan(written);
      offset += written;
    }
    return 0;
  });
  if (!error) return crc;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

void translate_failure(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    const nb::tuple args = nb::make_tuple(failure.row, failure.code, failure.detail);
    PyErr_SetObject(static_cast<PyObject*>(type), args.ptr());
  }
}

void bind(nb::module_& module) {
  // Daemon threads may still hold our objects when the interpreter exits.
  nb::set_leak_warnings(false);
  PyObject* error = PyErr_NewException("xla_data._native._core.RecordError", nullptr, nullptr);
  if (!error) throw nb::python_error();
  module.attr("RecordError") = nb::handle(error);
  nb::register_exception_translator(translate_failure, error);
  module.attr("MAX_RECORD_BYTES") = kMaxRecordBytes;

  bind_selection(module);
  bind_rows(module);
  bind_parsing(module);
  bind_encoding(module);
  bind_images(module);
  bind_tokens(module);
  bind_random(module);
  bind_narrow(module);
  module.def("payloads", payloads);
  module.def("gather", gather_fields, "selection"_a, "widths"_a);
  module.def("frame", frame_all);
  module.def("empty", [](size_t size) {
    Buffer buffer;
    buffer.resize(size);
    return to_array<uint8_t>(std::move(buffer));
  });
  module.def("scan", scan_records, "data"_a, "check_payloads"_a = true);
  module.def(
      "find_header",
      [](nb::handle data, size_t start) {
        const HeldBytes held(data);
        return without_gil([&] { return find_header(held.span(), start); });
      },
      "data"_a, "start"_a = 0);
  module.def(
      "crc32c",
      [](nb::handle data, uint32_t value) {
        const HeldBytes held(data);
        return without_gil([&] { return crc32c(held.span(), value); });
      },
      "data"_a, "value"_a = 0);
  module.def("write_at", write_at, "descriptor"_a, "data"_a, "offset"_a, "crc"_a);
  module.def("simd_levels", simd_levels);
  module.def("simd_level", [] { return kSimdNames[static_cast<int>(active_simd.load())]; });
  module.def("set_simd_level", set_simd_level);
}

}  // namespace
}  // namespace xd

NB_MODULE(_core, module) { xd::bind(module); }
