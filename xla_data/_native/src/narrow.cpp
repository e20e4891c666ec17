// Narrows 64-bit integers for a device that keeps 32 bits, and checks them in the same pass.

#include "python.h"

namespace xd {
namespace {

// Below this, the work is over sooner than a busy training loop would give the GIL back.
constexpr size_t kValuesUnderGil = size_t{1} << 19;

bool narrow(std::span<const int64_t> values, int32_t* out) {
  uint64_t high_bits = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    out[i] = static_cast<int32_t>(values[i]);
    high_bits |= (static_cast<uint64_t>(values[i]) + (uint64_t{1} << 31)) >> 32;
  }
  return high_bits == 0;
}

}  // namespace

void bind_narrow(nb::module_& module) {
  module.def("narrow", [](const Int64Array& array) -> nb::object {
    const auto values = span_of(array);
    Buffer buffer;
    buffer.resize(values.size() * sizeof(int32_t));
    const auto work = [&] { return narrow(values, reinterpret_cast<int32_t*>(buffer.data())); };
    const bool fits = values.size() < kValuesUnderGil ? work() : without_gil(work);
    return fits ? to_array<int32_t>(std::move(buffer)) : nb::none();
  });
}

}  // namespace xd
