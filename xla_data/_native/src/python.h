// Conversions between Python's objects and the core's. All need the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <deque>
#include <memory>

#include "buffer.h"

namespace xd {

namespace nb = nanobind;

using Int64Array = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline std::span<const int64_t> span_of(const Int64Array& array) {
  return {array.data(), array.size()};
}

// Holds an object's bytes in place, so that they can be read while the GIL is released.
class HeldBytes {
 public:
  explicit HeldBytes(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE)) throw nb::python_error();
  }
  HeldBytes(const HeldBytes&) = delete;
  HeldBytes& operator=(const HeldBytes&) = delete;
  ~HeldBytes() { PyBuffer_Release(&view_); }

  Span span() const {
    return {static_cast<const uint8_t*>(view_.buf), static_cast<size_t>(view_.len)};
  }

 private:
  Py_buffer view_;
};

inline std::deque<HeldBytes> hold_all(nb::handle objects) {
  std::deque<HeldBytes> held;
  for (nb::handle object : objects) held.emplace_back(object);
  return held;
}

// Python ends a daemon thread that wants the GIL back at exit by unwinding its stack, which aborts
// the process at the first C++ frame that may not throw. Such a thread sleeps here instead.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// Runs `work`, which must touch no Python object, with the GIL released.
template <class Work>
auto without_gil(Work work) {
  const ReleasedGil released;
  return work();
}

// A flat NumPy array that takes over the buffer.
template <class T>
nb::object to_array(Buffer&& buffer) {
  buffer.reserve(0);
  auto owned = std::make_unique<Buffer>(std::move(buffer));
  nb::capsule owner(owned.get(), [](void* kept) noexcept { delete static_cast<Buffer*>(kept); });
  const Buffer& kept = *owned.release();
  return nb::cast(
      nb::ndarray<nb::numpy, T, nb::ndim<1>>(kept.data(), {kept.size() / sizeof(T)}, owner));
}

// A bytes object that its maker fills before anyone else sees it.
inline std::pair<nb::object, uint8_t*> blank_bytes(size_t size) {
  PyObject* object = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size));
  if (!object) throw nb::python_error();
  return {nb::steal(object), reinterpret_cast<uint8_t*>(PyBytes_AsString(object))};
}

}  // namespace xd
