// The Python face of feistel.h and shake.h. See _core.pyi.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include "feistel.h"
#include "python.h"
#include "shake.h"

namespace xd {
namespace {

// Getting the GIL back can take a switch interval, which a shorter job is not worth.
constexpr size_t kPositionsToRelease = 4096, kKeysToRelease = 256;

nb::object permute(const Int64Array& positions, uint64_t length, uint64_t width,
                   const std::array<uint64_t, 6>& seeds) {
  if (!width || width >> 32 || length / width >> 32) throw nb::value_error("no such grid");
  const Feistel shuffle{length, (length + width - 1) / width, width, seeds};
  Buffer out;
  const auto fill = [&] {
    const std::span cells(reinterpret_cast<uint64_t*>(out.resize(8 * positions.size())),
                          positions.size());
    std::ranges::copy(span_of(positions), cells.begin());
    if (std::ranges::any_of(cells, [&](uint64_t cell) { return cell >= length; })) {
      throw std::out_of_range("positions must lie in range(" + std::to_string(length) + ")");
    }
    shuffle(cells);
  };
  positions.size() >= kPositionsToRelease ? without_gil(fill) : fill();
  return to_array<int64_t>(std::move(out));
}

nb::object uniforms(const std::string& prefix, const Int64Array& keys, size_t count) {
  if (prefix.size() + 20 >= kShakeRate || count > kShakeRate / 4) {
    throw nb::value_error("the prefix or the count exceeds one block");
  }
  Buffer out;
  const auto fill = [&] {
    for (const int64_t key : span_of(keys)) {
      const auto lanes = shake128(prefix + std::to_string(key));
      const auto words = std::bit_cast<std::array<uint32_t, 50>>(lanes);
      for (size_t i = 0; i < count; ++i) store(out.extend(8), words[i] * 0x1p-32);
    }
  };
  keys.size() >= kKeysToRelease ? without_gil(fill) : fill();
  return to_array<double>(std::move(out));
}

}  // namespace

void bind_random(nb::module_& module) {
  module.def("permute", permute);
  module.def("uniforms", uniforms);
}

}  // namespace xd
