// Local files, shared by threads and opened on first use.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <memory>

#include "mapping.h"

namespace xd {

struct File {
  std::string path;
  int64_t size = -1;  // with mtime_ns, compared at each opening unless negative
  int64_t mtime_ns = -1;
  Span memory;                       // its bytes, where it has no path
  std::span<const int64_t> offsets;  // the bounds of its records, if known
  int64_t start = 0, stride = 0;     // in place of offsets, for records of one size
  int64_t tag = 0;                   // the caller's name for it
  std::shared_ptr<const void> owner;  // of `memory` and `offsets`
  mutable std::atomic<int> kept_descriptor{-1};
  mutable std::atomic<const Mapping*> mapping{nullptr};
  mutable std::atomic<bool> mapping_tried{false};
  mutable std::atomic<bool> is_users_own{false};  // known once it is mapped

  ~File();
};

// Fails if the file is no longer as it was attached, even if it has stayed open since.
void check_unchanged(const File& file);

// One thread's access to files, one at a time. The first files that a process reads stay open,
// up to a quarter of its limit; the rest are opened for each use. Under a shuffle no policy of
// eviction would score more hits, and this one needs no lock.
class OpenFile {
 public:
  OpenFile() = default;
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(); }

  void open(const File& file);
  size_t size() const;
  // The file's mapping, made on the first call. Empty if it has none; `open` then tells any cause.
  Span map(const File& file);
  // Fills the parts, which it edits, and returns the bytes read: fewer only at the file's end.
  size_t read(std::span<iovec> parts, size_t offset) const;

 private:
  void close();

  const File* file_ = nullptr;
  int descriptor_ = -1;
  bool owned_ = false;
  size_t most_kept_ = 0;
};

}  // namespace xd
