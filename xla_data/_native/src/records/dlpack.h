// Hands a Buffer to torch as a DLPack capsule. Going through NumPy would hold the GIL four times
// as long for each column, and take it again when the tensor is freed.
#pragma once

#include <vector>

#include "column.h"
#include "python.h"

namespace xd {

class Exported {
 public:
  static nb::object capsule(Buffer&& values, const DType& dtype, std::vector<int64_t> shape) {
    std::unique_ptr<Exported> made(new Exported(std::move(values), dtype, std::move(shape)));
    PyObject* capsule = PyCapsule_New(&made->managed_, kUnused, free_if_unused);
    if (!capsule) throw nb::python_error();
    made.release();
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

  Exported(Buffer&& values, const DType& dtype, std::vector<int64_t> shape)
      : values_(std::move(values)), shape_(std::move(shape)) {
    values_.reserve(0);
    managed_.tensor.data = values_.data();
    managed_.tensor.device = {nb::device::cpu::value, 0};
    managed_.tensor.ndim = static_cast<int32_t>(shape_.size());
    managed_.tensor.dtype = {dtype.dlpack_code, static_cast<uint8_t>(8 * dtype.size), 1};
    managed_.tensor.shape = shape_.data();
  }

  static void free_if_unused(PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, kUnused)) return;
    delete static_cast<Managed*>(PyCapsule_GetPointer(capsule, kUnused))->owner;
  }

  Buffer values_;
  std::vector<int64_t> shape_;
  Managed managed_{{}, this, [](Managed* managed) { delete managed->owner; }};
};

}  // namespace xd
