#include "selection.h"

#include <algorithm>
#include <numeric>

#include "crc32c.h"
#include "framing.h"

namespace xd {
namespace {

constexpr size_t kWindowBytes = 128 << 10;  // stays in the L2 cache
constexpr size_t kDirectBytes = 16 << 10;   // from here on, a read of its own beats a mapping
constexpr size_t kTrustedBytes = 16 << 20;  // above this, ask the file before allocating
constexpr size_t kRowsAhead = 4;
constexpr size_t kRowsAtOnce = 16;
constexpr size_t kPrefetchBytes = 1024;  // the hardware's prefetcher takes over after these

bool follows(const Extent& next, const Extent& before) {
  return next.file == before.file && next.start == before.start + before.size;
}

bool lies_in(const Extent& extent, Span mapped) {
  return extent.start < mapped.size() && extent.size <= mapped.size() - extent.start;
}

void distribute(const uint8_t* from, std::span<const iovec> parts) {
  for (const iovec& part : parts) {
    std::copy_n(from, part.iov_len, static_cast<uint8_t*>(part.iov_base));
    from += part.iov_len;
  }
}

}  // namespace

size_t FileTable::slot_of(int64_t index) const {
  // Without branches, since a shuffle makes each of them a coin toss.
  size_t slot = 0;
  for (size_t left = firsts.size() - 1; left > 1; left -= left / 2) {
    slot += firsts[slot + left / 2] <= index ? left / 2 : 0;
  }
  return slot;
}

RecordReader::RecordReader(const Selection& selection)
    : extents_(selection.extents), framed_(selection.framed) {
  if (!selection.indices.empty()) look_up(selection);
  if (selection.table) map_scattered();
}

void RecordReader::look_up(const Selection& selection) {
  const FileTable& table = *selection.table;
  extents_.resize(selection.indices.size());
  for (size_t row = 0; row < extents_.size(); ++row) {
    const size_t slot = table.slot_of(selection.indices[row]);
    const File* file = table.file(slot);
    if (!file || file->offsets.empty()) continue;
    const auto record = static_cast<size_t>(selection.indices[row] - table.firsts[slot]);
    __builtin_prefetch(&file->offsets[record]);
    extents_[row] = {.file = file, .start = record};
  }
  // A second pass, so that the cache misses on the offsets overlap.
  for (Extent& extent : extents_) {
    if (!extent.file) continue;
    const int64_t* bounds = &extent.file->offsets[extent.start];
    extent.start = static_cast<size_t>(bounds[0]);
    extent.size = static_cast<size_t>(bounds[1]) - extent.start;
  }
}

// Large records and runs of neighbours spread a system call over enough bytes; the rest are mapped.
void RecordReader::map_scattered() {
  bool any = false;
  for (size_t row = 0; row < extents_.size(); ++row) {
    Extent& extent = extents_[row];
    if (!extent.file || extent.size >= kDirectBytes || extents_.size() == 1) continue;
    if (row > 0 && follows(extent, extents_[row - 1])) continue;
    if (row + 1 < extents_.size() && follows(extents_[row + 1], extent)) continue;
    const Span mapped = open_.map(*extent.file);
    if (!lies_in(extent, mapped)) continue;
    extent.memory = mapped.data();
    any = true;
  }
  if (any) Mapping::guard();
}

void RecordReader::check_file(size_t row) {
  if (const File* file = extents_[row].file; file && file->mtime_ns >= 0) open_.check(*file);
}

// Inlined by force: GCC sees no effect in a function that only prefetches, and drops its calls.
[[gnu::always_inline]] inline void RecordReader::prefetch(size_t row) const {
  if (row >= extents_.size() || !extents_[row].memory) return;
  const Extent& extent = extents_[row];
  const uint8_t* start = extent.memory + extent.start;
  const size_t size = std::min(extent.size, kPrefetchBytes);
  for (size_t at = 0; at < size; at += 64) __builtin_prefetch(start + at);
  __builtin_prefetch(start + size);
}

// A scattered record also misses the TLB, and the processor overlaps page walks only for addresses
// that it meets close together. So the two ends of many records are asked for in one burst.
[[gnu::always_inline]] inline void RecordReader::prefetch_pages(size_t first, size_t stop) const {
  for (size_t row = first; row < std::min(stop, extents_.size()); ++row) {
    const Extent& extent = extents_[row];
    if (!extent.memory) continue;
    __builtin_prefetch(extent.memory + extent.start);
    __builtin_prefetch(extent.memory + extent.start + extent.size);
  }
}

// The copy gives the slack that kernels need, and bytes that nobody changes after their check.
Span RecordReader::copy_from_memory(const Extent& extent) {
  window_.resize(0);
  window_.append({extent.memory + extent.start, extent.size});
  window_end_ = 0;
  return framed_ ? unframe(window_.span()) : window_.span();
}

size_t RecordReader::payload_size(size_t row) {
  const Extent& extent = extents_[row];
  if (!framed_) return extent.size;
  if (!extent.file && !extent.memory) throw Failure{"detached"};
  if (extent.size < kFrameBytes || (extent.size | extent.start) >> 62) {
    throw Failure{"misplaced", "no record can have that position and size"};
  }
  if (extent.size - kFrameBytes > kMaxRecordBytes) throw Failure{"too_large"};
  if (extent.file && extent.size > kTrustedBytes) {
    open_.open(*extent.file);
    if (extent.start + extent.size > open_.size()) throw Failure{"truncated"};
  }
  return extent.size - kFrameBytes;
}

void RecordReader::fill_window(size_t row) {
  const Extent& first = extents_[row];
  size_t size = first.size;
  for (window_end_ = row + 1; window_end_ < extents_.size() && size < kWindowBytes; ++window_end_) {
    const Extent& next = extents_[window_end_];
    if (!follows(next, extents_[window_end_ - 1]) || next.size > kWindowBytes - size) break;
    size += next.size;
  }
  open_.open(*first.file);
  window_.resize(0);
  iovec whole{window_.resize(size), size};
  window_.resize(open_.read({&whole, 1}, first.start));
  window_start_ = first.start;
}

Span RecordReader::payload(size_t row) {
  payload_size(row);
  const Extent& extent = extents_[row];
  if (row % kRowsAtOnce == 0) {
    const size_t next = row + kRowsAhead + kRowsAtOnce;
    prefetch_pages(row ? next : 0, next + kRowsAtOnce);
  }
  prefetch(row + kRowsAhead);
  if (extent.memory) {
    try {
      return copy_from_memory(extent);
    } catch (const Failure&) {
      if (!extent.file) throw;  // else the mapping may have been zeroed, and the file decides
    }
  }
  if (row >= window_end_) fill_window(row);
  const size_t start = extent.start - window_start_;
  if (start + extent.size > window_.size()) throw Failure{"truncated"};
  return unframe(window_.span().subspan(start, extent.size));
}

void RecordReader::scatter(size_t row, std::span<const iovec> parts) {
  const Extent& extent = extents_[row];
  if (!extent.file || extent.size < kDirectBytes) return distribute(payload(row).data(), parts);
  uint8_t header[kHeaderBytes], footer[kFooterBytes];
  parts_.assign(1, {header, sizeof header});
  parts_.insert(parts_.end(), parts.begin(), parts.end());
  parts_.push_back({footer, sizeof footer});
  const auto check = [&] {
    check_header(header, extent.size - kFrameBytes);
    uint32_t crc = 0;
    for (const iovec& part : parts) {
      crc = crc32c({static_cast<const uint8_t*>(part.iov_base), part.iov_len}, crc);
    }
    check_footer(footer, crc);
  };
  // Copying from the page cache is faster than the kernel's read, which fetches the rest better.
  // Of another user's file, Linux claims that every page is there.
  const Span mapped = open_.map(*extent.file);
  if (extent.file->is_users_own && lies_in(extent, mapped) &&
      Mapping::is_resident(mapped.subspan(extent.start, extent.size))) {
    if (!std::exchange(guarded_, true)) Mapping::guard();
    distribute(&mapped[extent.start], parts_);
    try {
      return check();
    } catch (const Failure&) {
      // The mapping may have been zeroed, and the file decides.
    }
  }
  open_.open(*extent.file);
  if (open_.read(parts_, extent.start) < extent.size) throw Failure{"truncated"};
  check();
}

std::vector<Buffer> gather(const Selection& selection, std::span<const size_t> widths) {
  RecordReader reader(selection);
  const size_t fixed = std::accumulate(widths.begin(), widths.end(), size_t{0});
  std::vector<size_t> remainders;
  reader.each_row([&](size_t row) {
    const size_t size = reader.payload_size(row);
    if (size < fixed) throw Failure{"misplaced", "its payload is shorter than its fields"};
    remainders.push_back(size - fixed);
  });
  std::vector<Buffer> fields(widths.size() + 1);
  for (size_t i = 0; i < widths.size(); ++i) fields[i].reserve(selection.size() * widths[i]);
  fields.back().reserve(std::accumulate(remainders.begin(), remainders.end(), size_t{0}));
  std::vector<iovec> parts(fields.size());
  reader.each_row([&](size_t row) {
    for (size_t i = 0; i < fields.size(); ++i) {
      const size_t size = i < widths.size() ? widths[i] : remainders[row];
      parts[i] = {fields[i].extend(size), size};
    }
    reader.scatter(row, parts);
  });
  return fields;
}

}  // namespace xd
