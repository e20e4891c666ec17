// Hands a Buffer to torch as a DLPack capsule. Going through NumPy would hold the GIL four times
// as long for each column, and take it again when the tensor is freed.
#pragma once

#include <algorithm>
#include <vector>

#include "column.h"
#include "python.h"

namespace xd {

class Exported {
 public:
  // It needs no GIL.
  Exported(Buffer&& values, const DType& dtype, size_t rows, std::span<const int64_t> row_shape)
      : values_(std::move(values)), shape_(1 + row_shape.size(), static_cast<int64_t>(rows)) {
    std::ranges::copy(row_shape, shape_.begin() + 1);
    values_.reserve(0);
    managed_.tensor.data = values_.data();
    managed_.tensor.device = {nb::device::cpu::value, 0};
    managed_.tensor.ndim = static_cast<int32_t>(shape_.size());
    managed_.tensor.dtype = {dtype.dlpack_code, static_cast<uint8_t>(8 * dtype.size), 1};
    managed_.tensor.shape = shape_.data();
  }
  Exported(const Exported&) = delete;
  Exported& operator=(const Exported&) = delete;

  static nb::object capsule(std::unique_ptr<Exported> tensor) {
    PyObject* capsule = PyCapsule_New(&tensor->managed_, kUnused, free_if_unused);
    if (!capsule) throw nb::python_error();
    tensor.release();
    return nb::steal(capsule);
  }

 private:
  // DLPack's DLManagedTensor.
  struct Managed {
    nb::dlpack::dltensor tensor;
    Exported* owner;
    void (*deleter)(Managed*);
  };

  // Whoever takes the tensor renames the capsule, and calls the deleter in the end.
  static constexpr const char* kUnused = "dltensor";

  static void free_if_unused(PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, kUnused)) return;
    delete static_cast<Managed*>(PyCapsule_GetPointer(capsule, kUnused))->owner;
  }

  Buffer values_;
  std::vector<int64_t> shape_;
  Managed managed_{{}, this, [](Managed* managed) { delete managed->owner; }};
};

}  // namespace xd
