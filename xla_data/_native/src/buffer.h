#pragma once

#include <utility>

#include "span.h"

namespace xd {

// Growable bytes, aligned to 64 and followed by kSlack spare ones. Large blocks are recycled,
// since faulting in fresh pages for every batch costs more than parsing into them.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  Span span() const { return {data_, size_}; }

  void reserve(size_t size) {
    if (size + kSlack > capacity_) reallocate(size);
  }

  // New bytes are left unset.
  uint8_t* resize(size_t size) {
    reserve(size);
    size_ = size;
    return data_;
  }

  // Adds `count` unset bytes and points at the first.
  uint8_t* extend(size_t count) {
    const size_t before = size_;
    return resize(before + count) + before;
  }

  void append(Span bytes) {
    if (!bytes.empty()) std::memcpy(extend(bytes.size()), bytes.data(), bytes.size());
  }

  void append_int64(size_t value) { store(extend(8), static_cast<int64_t>(value)); }

 private:
  void reallocate(size_t size);

  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  uint8_t* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace xd
