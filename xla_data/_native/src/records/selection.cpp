#include "selection.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "crc32c.h"
#include "framing.h"

namespace xd {
namespace {

constexpr size_t kWindowBytes = 128 << 10;  // stays in the L2 cache
constexpr size_t kDirectBytes = 16 << 10;   // from here on, a read of its own beats a mapping
constexpr size_t kTrustedBytes = 16 << 20;  // above this, ask the file before allocating
constexpr size_t kRowsAhead = 4;
constexpr size_t kRowsAtOnce = 16;
constexpr size_t kPrefetchBytes = 4096;  // the hardware's prefetcher takes over after these

bool follows(const Extent& next, const Extent& before) {
  return next.file == before.file && next.start == before.start + before.size;
}

bool lies_in(const Extent& extent, Span mapped) {
  return extent.start <= mapped.size() && extent.size <= mapped.size() - extent.start;
}

void distribute(const uint8_t* from, std::span<const iovec> parts) {
  for (const iovec& part : parts) {
    std::copy_n(from, part.iov_len, static_cast<uint8_t*>(part.iov_base));
    from += part.iov_len;
  }
}

}  // namespace

RecordReader::RecordReader(const Selection& selection)
    : extents_(selection.extents),
      framed_(selection.framed),
      by_index_(!selection.indices.empty()) {
  if (by_index_) selection.places ? look_up_places(selection) : look_up(selection);
  if (selection.table) map_scattered();
}

void RecordReader::look_up(const Selection& selection) {
  std::vector<const FileTable*> tables{selection.table.get()};
  std::vector<int64_t> firsts{0};
  for (const auto& next : selection.following) {
    firsts.push_back(firsts.back() + tables.back()->firsts().back());
    tables.push_back(next.get());
  }
  extents_.resize(selection.indices.size());
  for (size_t row = 0; row < extents_.size(); ++row) {
    int64_t index = selection.indices[row];
    const size_t part = last_at_most(firsts.size(), index, [&](size_t at) { return firsts[at]; });
    const Run* run = tables[part]->find(index -= firsts[part]);
    if (!run || (run->file->offsets.empty() && !run->file->stride)) continue;
    const auto record = static_cast<size_t>(index - run->origin);
    if (!run->file->stride) __builtin_prefetch(&run->file->offsets[record]);
    extents_[row] = {.file = run->file.get(), .start = record};
  }
  // A second pass, so that the cache misses on the offsets overlap.
  for (Extent& extent : extents_) {
    if (!extent.file) continue;
    const File& file = *extent.file;
    if (file.stride) {
      extent.size = static_cast<size_t>(file.stride);
      extent.start = static_cast<size_t>(file.start) + extent.start * extent.size;
    } else {
      const int64_t* bounds = &file.offsets[extent.start];
      extent.start = static_cast<size_t>(bounds[0]);
      extent.size = static_cast<size_t>(bounds[1]) - extent.start;
    }
    if (!file.path.empty()) continue;
    extent.file = nullptr;
    if (lies_in(extent, file.memory)) extent.memory = file.memory.data();
  }
}

void RecordReader::look_up_places(const Selection& selection) {
  const std::span<const int64_t> places = *selection.places;
  extents_.reserve(selection.indices.size());
  for (const size_t index : selection.indices) {
    if (index >= places.size() / 2) throw std::out_of_range("no such place");
    __builtin_prefetch(&places[2 * index]);
    extents_.push_back({.start = index});
  }
  for (Extent& extent : extents_) {
    const int64_t* place = &places[2 * extent.start];
    const auto range = static_cast<uint64_t>(place[1]);
    const Runs& runs = selection.table->runs(static_cast<size_t>(place[0]));
    if (runs.empty() || !range) continue;
    extent = {.file = runs[0].file.get(), .start = range & 0xffffffff, .size = range >> 32};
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
    if (mapped.empty() || !lies_in(extent, mapped)) continue;
    extent.memory = mapped.data();
    any = true;
  }
  if (any) Mapping::guard();
}

// A file rewritten in place with records of the same sizes passes every checksum. A write changes
// the file's time before its bytes, so asking after the read leaves no gap.
void RecordReader::check_files() {
  std::vector<const File*> asked;  // a hash set
  for (size_t row = extents_.size(); row--;) {
    const File* file = extents_[row].file;
    if (!file || (framed_ && file->mtime_ns < 0)) continue;
    if (asked.empty()) asked.resize(std::bit_ceil(2 * extents_.size()));
    size_t place = reinterpret_cast<uintptr_t>(file) * uint64_t{0x9E3779B97F4A7C15} >> 32;
    while (asked[place &= asked.size() - 1] && asked[place] != file) ++place;
    if (asked[place]) continue;
    try {
      check_unchanged(*(asked[place] = file));
    } catch (Failure& failure) {
      failure.row = row;
      throw;
    }
  }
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
  if (!extent.file && !extent.memory && (framed_ || by_index_)) throw Failure{"detached"};
  if (!framed_ && !extent.file) return extent.size;
  const size_t framing = framed_ ? kFrameBytes : 0;
  if (extent.size < framing || (extent.size | extent.start) >> 62) {
    throw Failure{"misplaced", "no record can have that position and size"};
  }
  if (extent.size - framing > kMaxRecordBytes) throw Failure{"too_large"};
  if (extent.file && extent.size > kTrustedBytes) {
    open_.open(*extent.file);
    if (extent.start + extent.size > open_.size()) throw Failure{"truncated"};
  }
  return extent.size - framing;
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
  const Span record = window_.span().subspan(start, extent.size);
  return framed_ ? unframe(record) : record;
}

void RecordReader::scatter(size_t row, std::span<const iovec> parts) {
  const Extent& extent = extents_[row];
  if (!extent.file || extent.size < kDirectBytes || !framed_) {
    if (framed_ || !extent.memory) return distribute(payload(row).data(), parts);
    prefetch(row + kRowsAhead);
    return distribute(extent.memory + extent.start, parts);
  }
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
  reader.each_row_unchecked([&](size_t row) {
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
