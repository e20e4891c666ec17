#include "file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

namespace xd {
namespace {

std::atomic<size_t> kept_count;

[[noreturn]] void fail_with_errno() {
  const int error = errno;
  throw Failure{error == ENOENT ? "gone" : "io", std::generic_category().message(error)};
}

struct stat status_of(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status)) fail_with_errno();
  return status;
}

void check_status(const File& file, const struct stat& status) {
#if defined(__APPLE__)
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  if (file.size >= 0 && status.st_size != file.size) {
    const std::string change = status.st_size < file.size ? "it was cut short" : "it grew";
    throw Failure{"changed", change + " from " + std::to_string(file.size) + " to " +
                                 std::to_string(status.st_size) + " bytes"};
  }
  if (file.mtime_ns >= 0 && time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec != file.mtime_ns) {
    throw Failure{"changed", "it was written again"};
  }
}

size_t descriptor_budget() {
  rlimit limit;
  return getrlimit(RLIMIT_NOFILE, &limit) ? 64 : std::min<rlim_t>(limit.rlim_cur / 4, 16384);
}

}  // namespace

File::~File() {
  delete mapping.load();
  if (kept_descriptor >= 0) {
    ::close(kept_descriptor);
    --kept_count;
  }
}

void OpenFile::open(const File& file) {
  if (&file == file_) return;
  close();
  descriptor_ = file.kept_descriptor.load(std::memory_order_acquire);
  if (descriptor_ < 0) {
    do descriptor_ = ::open(file.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    while (descriptor_ < 0 && errno == EINTR);
    if (descriptor_ < 0) fail_with_errno();
    owned_ = true;
    if (file.size >= 0 || file.mtime_ns >= 0) check_status(file, status_of(descriptor_));
    if (!most_kept_) most_kept_ = descriptor_budget();
    int none = -1;
    if (++kept_count <= most_kept_ &&
        file.kept_descriptor.compare_exchange_strong(none, descriptor_)) {
      owned_ = false;
    } else {
      --kept_count;
    }
  }
  file_ = &file;
}

void check_unchanged(const File& file) {
  if (file.mtime_ns >= 0) {
    const int descriptor = file.kept_descriptor.load(std::memory_order_acquire);
    struct stat status;
    if (descriptor >= 0 ? fstat(descriptor, &status) : stat(file.path.c_str(), &status)) {
      fail_with_errno();
    }
    check_status(file, status);
  }
  const Mapping* mapping = file.mapping.load(std::memory_order_acquire);
  if (mapping && mapping->was_zeroed()) throw Failure{"changed", "it was cut short"};
}

Span OpenFile::map(const File& file) {
  if (!file.mapping_tried.load(std::memory_order_relaxed) && !file.mapping_tried.exchange(true)) {
    try {
      open(file);
      file.is_users_own = !geteuid() || status_of(descriptor_).st_uid == geteuid();
      file.mapping = Mapping::of(descriptor_, size(), file.size < 0).release();
    } catch (const Failure&) {
      file.mapping_tried = false;
    }
  }
  const Mapping* mapping = file.mapping.load(std::memory_order_acquire);
  return mapping ? mapping->bytes() : Span{};
}

void OpenFile::close() {
  if (owned_) ::close(descriptor_);
  owned_ = false;
  file_ = nullptr;
}

size_t OpenFile::size() const { return static_cast<size_t>(status_of(descriptor_).st_size); }

size_t OpenFile::read(std::span<iovec> parts, size_t offset) const {
  size_t done = 0;
  while (!parts.empty()) {
    const auto at = static_cast<off_t>(offset + done);
    const int count = static_cast<int>(std::min<size_t>(parts.size(), IOV_MAX));
    const ssize_t got = count == 1 ? pread(descriptor_, parts[0].iov_base, parts[0].iov_len, at)
                                   : preadv(descriptor_, parts.data(), count, at);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_with_errno();
    if (got == 0) break;
    auto left = static_cast<size_t>(got);
    done += left;
    for (; !parts.empty() && left >= parts[0].iov_len; parts = parts.subspan(1)) {
      left -= parts[0].iov_len;
    }
    if (left) parts[0] = {static_cast<uint8_t*>(parts[0].iov_base) + left, parts[0].iov_len - left};
  }
  return done;
}

}  // namespace xd
