// Which records a call reads, and reading them.
#pragma once

#include <optional>
#include <vector>

#include "buffer.h"
#include "table.h"

namespace xd {

// A record in a file, in memory or, when the file is mapped, in both.
struct Extent {
  const File* file = nullptr;
  const uint8_t* memory = nullptr;
  size_t start = 0;
  size_t size = 0;
};

struct Selection {
  std::shared_ptr<const FileTable> table;
  std::vector<std::shared_ptr<const FileTable>> following;  // indices count on through these
  std::shared_ptr<const void> memory_owner;
  // One of these two is filled. Indices are looked up later, when the GIL is released.
  std::span<const int64_t> indices;
  std::vector<Extent> extents;
  // If given, an index names two words here: a slot, and a size << 32 | start in its file.
  std::optional<std::span<const int64_t>> places;
  bool framed = true;

  size_t size() const { return indices.size() + extents.size(); }
};

// Reads a selection's rows in rising order, checking both CRCs of framed records.
class RecordReader {
 public:
  explicit RecordReader(const Selection& selection);

  // Calls visit(row) for each row, and then fails if any of their files has changed.
  template <class Visit>
  void each_row(Visit visit) {
    each_row_unchecked(visit);
    check_files();
  }

  // Marks a Failure with the row that it came from.
  template <class Visit>
  void each_row_unchecked(Visit visit) {
    size_t row = 0;
    try {
      for (; row < extents_.size(); ++row) visit(row);
    } catch (Failure& failure) {
      failure.row = row;
      throw;
    }
  }

  // Lies in a Buffer, until the next call.
  Span payload(size_t row);
  // Fails if the record cannot be that large, so the result is safe to allocate.
  size_t payload_size(size_t row);
  // Copies the payload into parts whose sizes add up to payload_size(row).
  void scatter(size_t row, std::span<const iovec> parts);

 private:
  void look_up(const Selection& selection);
  void look_up_places(const Selection& selection);
  void map_scattered();
  void check_files();
  void prefetch(size_t row) const;
  void prefetch_pages(size_t first, size_t stop) const;
  Span copy_from_memory(const Extent& extent);
  void fill_window(size_t row);

  std::vector<Extent> extents_;
  bool framed_;
  bool by_index_;
  bool guarded_ = false;
  OpenFile open_;
  std::vector<iovec> parts_;
  // Neighbouring records are read together: the window holds the rows before window_end_.
  Buffer window_;
  size_t window_start_ = 0;
  size_t window_end_ = 0;
};

// One buffer of rows × width for each leading field of the payloads, then one of their remainders.
std::vector<Buffer> gather(const Selection& selection, std::span<const size_t> widths);

}  // namespace xd
