#include "buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace xd {
namespace {

// A pooled block holds a power of two and then the slack, since batches often are one exactly.
constexpr size_t kSmallestPooled = size_t{1} << 16;
constexpr size_t kMostPooledBytes = size_t{1} << 28;
constexpr size_t kPage = 4096, kHugePage = size_t{1} << 21;

// Idle blocks, by the logarithm of their size. There is no lock, so a fork finds none held.
std::atomic<void*> idle[64][256];
std::atomic<size_t> idle_bytes;

void* take_idle(int log) {
  for (auto& place : idle[log]) {
    if (!place.load(std::memory_order_relaxed)) continue;
    if (void* block = place.exchange(nullptr)) {
      idle_bytes -= size_t{1} << log;
      return block;
    }
  }
  return nullptr;
}

// Huge pages are faulted in and freed hundreds of times less often.
void ask_for_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t size) {
#if defined(MADV_HUGEPAGE)
  const auto start = reinterpret_cast<uintptr_t>(block);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, stop = (start + size) & -kHugePage;
  if (first < stop) madvise(reinterpret_cast<void*>(first), stop - first, MADV_HUGEPAGE);
#endif
}

uint8_t* allocate(size_t alignment, size_t size) {
  void* block;
  if (posix_memalign(&block, alignment, size)) throw std::bad_alloc();
  ask_for_huge_pages(block, size);
  return static_cast<uint8_t*>(block);
}

void free_large(void* block) {
  std::free(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(block) & -kPage));
}

void* take(size_t size) {
  if (size < kSmallestPooled) return allocate(64, size + kSlack);
  if (void* block = take_idle(std::countr_zero(size))) return block;
  // Columns that all started at one place in a page would compete for the same cache sets.
  static std::atomic<size_t> count;
  return allocate(kPage, kPage + size + kSlack) + count++ * 64 % kPage;
}

// Blocks that an earlier dataset left must not keep out the ones in use now.
void make_room(int log) {
  for (int other = 63; other >= 0 && idle_bytes > kMostPooledBytes; --other) {
    while (other != log && idle_bytes > kMostPooledBytes) {
      void* block = take_idle(other);
      if (!block) break;
      free_large(block);
    }
  }
}

void give_back(void* block, size_t size) {
  if (size < kSmallestPooled) return std::free(block);
  if (size <= kMostPooledBytes) {
    const int log = std::countr_zero(size);
    idle_bytes += size;
    make_room(log);
    if (idle_bytes <= kMostPooledBytes) {
      for (auto& place : idle[log]) {
        void* empty = nullptr;
        if (place.compare_exchange_strong(empty, block)) return;
      }
    }
    idle_bytes -= size;
  }
  free_large(block);
}

}  // namespace

Buffer::~Buffer() {
  if (data_) give_back(data_, capacity_ - kSlack);
}

void Buffer::reallocate(size_t size) {
  if (size >> 48) throw std::bad_alloc();
  size = std::max((size + 63) & ~size_t{63}, data_ ? 2 * (capacity_ - kSlack) : 0);
  if (size >= kSmallestPooled) size = std::bit_ceil(size);
  Buffer grown;
  grown.data_ = static_cast<uint8_t*>(take(size));
  grown.capacity_ = size + kSlack;
  grown.size_ = size_;
  if (size_) std::memcpy(grown.data_, data_, size_);
  swap(grown);
}

}  // namespace xd
