#include "scalars.h"

#include <algorithm>

#include "cpu.h"
#include "names.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace xd {
namespace {

constexpr size_t kFramingBytes = 10;  // of an entry, around its name and before its number
constexpr size_t kShortName = 12;     // two words hash it, and its entry lies in one half
constexpr uint64_t kFloatBits = 0xffffffff;

struct Portable {
  static bool matches(const uint8_t* entry, const MaskedBytes& wanted) {
    uint64_t differences = 0;
    for (size_t at = 0; at < kHalf; at += 8) {
      differences |= (load<uint64_t>(entry + at) ^ load<uint64_t>(&wanted.bytes[at])) &
                     load<uint64_t>(&wanted.mask[at]);
    }
    return !differences;
  }

  static uint64_t extract(uint64_t word, uint64_t bits) {
    const uint64_t integer = -uint64_t{bits != kFloatBits};
    word &= bits;
    return word ^ ((word ^ join_septets(word)) & integer);
  }
};

#if defined(__x86_64__)
#define XD_AVX2 __attribute__((target("avx2,bmi,bmi2")))

struct Avx2 {
  XD_AVX2 static __m256i vector_at(const uint8_t* at) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
  }

  XD_AVX2 static bool matches(const uint8_t* entry, const MaskedBytes& wanted) {
    return _mm256_testz_si256(vector_at(entry) ^ vector_at(wanted.bytes), vector_at(wanted.mask));
  }

  XD_AVX2 static uint64_t extract(uint64_t word, uint64_t bits) { return _pext_u64(word, bits); }
};
#endif

}  // namespace

// Of the sizes and the name. Whatever the entry holds, this stays within a Buffer's slack.
[[gnu::always_inline]] inline size_t ScalarTable::Hash::operator()(const uint8_t* entry) const {
  const size_t name_size = entry[3] % (2 * kHalf), last = std::max<size_t>(name_size, 4) - 4;
  uint64_t hash = load<uint64_t>(entry) + std::rotl(load<uint64_t>(entry + last), 29);
  if (name_size > kShortName) {
    for (size_t at = 8; at < last; at += 8) {
      hash = std::rotl(hash * multiplier, 29) + load<uint64_t>(entry + at);
    }
  }
  return hash * multiplier >> shift;
}

ScalarTable::Pattern ScalarTable::pattern_of(const Column& column, size_t number_size) {
  const size_t name = column.name.size(), number = kFramingBytes + name;
  const auto byte = [](size_t value) { return static_cast<uint8_t>(value); };
  uint8_t bytes[2 * kHalf] = {0x0a, byte(number + number_size - 2), 0x0a, byte(name)};
  std::ranges::copy(column.name, bytes + 4);
  const uint8_t list_tag = byte(static_cast<size_t>(column.kind) << 3 | 2);
  const uint8_t framing[] = {0x12, byte(number_size + 4), list_tag, byte(number_size + 2),
                             0x0a, byte(number_size)};
  std::ranges::copy(framing, bytes + 4 + name);
  uint8_t mask[2 * kHalf] = {};
  std::fill_n(mask, number, 0xff);
  const bool is_float = column.kind == Kind::kFloat;
  for (size_t i = 0; !is_float && i < number_size; ++i) {
    // The mask covers the continuation bit, and those that would overflow the dtype.
    const int fitting = std::clamp(column.dtype->digits - 7 * static_cast<int>(i), 0, 7);
    mask[number + i] = byte(0xff << fitting);
    bytes[number + i] = i + 1 < number_size ? 0x80 : 0;
  }
  Pattern pattern{
      .number_bits = is_float ? kFloatBits : kFirstBytes[number_size] & ~kContinuationBits,
      .row_bytes = byte(column.dtype->size)};
  for (size_t half = 0; half < 2; ++half) {
    std::copy_n(bytes + half * kHalf, kHalf, pattern.halves[half].bytes);
    std::copy_n(mask + half * kHalf, kHalf, pattern.halves[half].mask);
  }
  return pattern;
}

ScalarTable::ScalarTable(const std::vector<Column>& columns) {
  for (uint32_t index = 0; index < columns.size(); ++index) {
    const Column& column = columns[index];
    if (column.is_list || column.ragged || column.unit != 1) continue;
    for (size_t size = 1; size <= 8; ++size) {
      const bool possible = column.kind == Kind::kFloat
                                ? size == 4 && !column.dtype->convert
                                : 7 * static_cast<int>(size - 1) < column.dtype->digits;
      if (!possible || kFramingBytes + column.name.size() + size > 2 * kHalf) continue;
      patterns_.emplace_back(pattern_of(column, size)).column = index;
    }
  }
  slots_.resize(std::bit_ceil(32 * patterns_.size() + 2));
  hash_.shift = 64 - std::countr_zero(slots_.size());
  choose_multiplier(hash_.multiplier, [&] { return fill(); });
}

size_t ScalarTable::fill() {
  std::ranges::fill(slots_, 0);
  size_t collisions = 0;
  for (uint32_t place = 0; place < patterns_.size(); ++place) {
    uint8_t entry[2 * kHalf];
    std::copy_n(patterns_[place].halves[0].bytes, kHalf, entry);
    std::copy_n(patterns_[place].halves[1].bytes, kHalf, entry + kHalf);
    uint32_t& slot = slots_[hash_(entry)];
    collisions += slot != 0;
    slot = place;
  }
  return collisions;
}

template <class Kernel>
[[gnu::always_inline]] inline const uint8_t* ScalarTable::store_with(Span map,
                                                                     Destination* destinations,
                                                                     size_t row,
                                                                     size_t& stored) const {
  // Copies stay in registers, although a store of bytes might alias anything.
  const Pattern* const patterns = patterns_.data();
  const uint32_t* const slots = slots_.data();
  const Hash hash = hash_;
  const uint8_t *at = map.data(), *const end = at + map.size();
  size_t count = 0;
  // The next entry's place comes from the record, so that it need not wait for the lookup.
  for (const uint8_t* next; (next = at + 2 + at[1]) <= end; at = next, ++count) {
    const size_t name_size = at[3];
    const Pattern& pattern = patterns[slots[hash(at)]];
    if (!Kernel::matches(at, pattern.halves[0])) break;
    if (name_size > kShortName && !Kernel::matches(at + kHalf, pattern.halves[1])) break;
    Destination& to = destinations[pattern.column];
    if (to.row == row) break;
    const auto word = load<uint64_t>(at + kFramingBytes + name_size);
    to.row = row;
    uint8_t* const place = to.rows + row * pattern.row_bytes;
    __builtin_prefetch(place + kSlack, 1);  // the hardware follows only a few columns
    xd::store(place, Kernel::extract(word, pattern.number_bits));
  }
  stored += count;
  return at;
}

#if defined(__x86_64__)
XD_AVX2 const uint8_t* ScalarTable::store_avx2(Span map, Destination* destinations, size_t row,
                                               size_t& stored) const {
  return store_with<Avx2>(map, destinations, row, stored);
}
#endif

const uint8_t* ScalarTable::store(Span map, Destination* destinations, size_t row,
                                  size_t& stored) const {
  if (patterns_.empty()) return map.data();
#if defined(__x86_64__)
  // PEXT is microcoded and slow on the AMD processors before Zen 3, which many TPU hosts have.
  if (uses(Simd::kAvx2) && !__builtin_cpu_is("amdfam17h")) {
    return store_avx2(map, destinations, row, stored);
  }
#endif
  return store_with<Portable>(map, destinations, row, stored);
}

}  // namespace xd
