// Memory maps of files, for scattered small records, where a system call each would cost several
// times more than parsing, and for large ones that are in the page cache.
#pragma once

#include <memory>

#include "span.h"

namespace xd {

// Touching a mapped page that a file has lost raises SIGBUS. Our handler answers by turning the
// whole mapping into zeros, which no checksum accepts, and the reader asks pread for the truth.
class Mapping {
 public:
  // Null where it cannot be mapped, or where the process has mapped half the machine's memory:
  // data that does not fit the page cache gains nothing, and costs page tables.
  static std::unique_ptr<Mapping> of(int descriptor, size_t size, bool may_grow);

  // Call before reading mappings, since faulthandler and torch's workers replace signal handlers.
  static void guard();

  // Whether reading these mapped bytes, judged by up to their first 1,024 pages, needs no disk.
  static bool is_resident(Span bytes);

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  Span bytes() const { return bytes_; }
  // For readers of bytes that have no checksum.
  bool was_zeroed() const;

 private:
  Mapping(Span bytes, size_t charged, size_t place)
      : bytes_(bytes), charged_(charged), place_(place) {}

  Span bytes_;
  size_t charged_;
  size_t place_;
};

}  // namespace xd
