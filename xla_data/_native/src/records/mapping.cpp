#include "mapping.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

namespace xd {
namespace {

constexpr size_t kMostMappings = 16384;  // a quarter of Linux's default limit
constexpr size_t kRoomToGrow = size_t{1} << 30;

// What the signal handler may look at: plain atomics, and no lock.
struct Place {
  std::atomic<void*> start;
  std::atomic<size_t> size;
  std::atomic<bool> zeroed;
};
Place places[kMostMappings];
std::atomic<size_t> next_place, mapping_count, mapped_bytes;
struct sigaction displaced;

void on_bus_error(int signal, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  const bool is_fault = info->si_code > 0;
  for (Place& place : places) {
    void* start = place.start;
    const size_t size = place.size;
    if (!is_fault || !start || address - reinterpret_cast<uintptr_t>(start) >= size) continue;
    if (place.start != start) continue;  // it changed hands between the two loads
    const int error = errno;
    place.zeroed = true;
    const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    const bool zeroed = mmap(start, size, PROT_READ, flags, -1, 0) != MAP_FAILED;
    errno = error;
    if (zeroed) return;
  }
  // Not ours. The displaced handler may pass it back to us, so it gets only one turn.
  sigaction(signal, &displaced, nullptr);
  displaced = {};
  displaced.sa_handler = SIG_DFL;
  if (!is_fault) raise(signal);  // a fault repeats by itself
}

size_t byte_budget() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(getpagesize()) / 2;
}

}  // namespace

void Mapping::guard() {
  struct sigaction found;
  if (sigaction(SIGBUS, nullptr, &found) || found.sa_sigaction == on_bus_error) return;
  struct sigaction ours = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  if (!sigaction(SIGBUS, &ours, &found) && found.sa_sigaction != on_bus_error) displaced = found;
}

bool Mapping::is_resident(Span bytes) {
  const auto page = static_cast<size_t>(getpagesize());
  const auto start = reinterpret_cast<uintptr_t>(bytes.data());
  unsigned char flags[1024];
  const size_t pages = std::min((start % page + bytes.size() + page - 1) / page, sizeof flags);
  return !mincore(reinterpret_cast<void*>(start - start % page), pages * page, flags) &&
         std::all_of(flags, flags + pages, [](unsigned char flag) { return flag & 1; });
}

std::unique_ptr<Mapping> Mapping::of(int descriptor, size_t size, bool may_grow) {
  const size_t length = size + (may_grow ? kRoomToGrow : 0);
  const size_t count = ++mapping_count, bytes = mapped_bytes += size;
  const bool allowed = count <= kMostMappings && bytes <= byte_budget();
  void* start = allowed ? mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, 0) : MAP_FAILED;
  if (start == MAP_FAILED) {
    --mapping_count;
    mapped_bytes -= size;
    return nullptr;
  }
  for (;;) {
    const size_t place = next_place++ % kMostMappings;
    if (void* empty = nullptr; places[place].start.compare_exchange_strong(empty, start)) {
      places[place].zeroed = false;
      places[place].size = length;
      return std::unique_ptr<Mapping>(
          new Mapping({static_cast<const uint8_t*>(start), length}, size, place));
    }
  }
}

bool Mapping::was_zeroed() const { return places[place_].zeroed; }

Mapping::~Mapping() {
  places[place_].size = 0;
  places[place_].start = nullptr;
  munmap(const_cast<uint8_t*>(bytes_.data()), bytes_.size());
  mapped_bytes -= charged_;
  --mapping_count;
}

}  // namespace xd
