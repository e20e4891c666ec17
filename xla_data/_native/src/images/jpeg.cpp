#include "jpeg.h"

#include <algorithm>
#include <vector>

#include "cpu.h"
#include "idct.h"
#include "jpeg_header.h"
#include "painter.h"

namespace xd {
namespace {

#define XD_INLINE [[gnu::always_inline]] inline

constexpr size_t kLongestMcu = 2048;  // bytes: six blocks of 64 symbols of up to 31 bits

// Where each coefficient of the zigzag lies in a block that is stored column by column. Those past
// the end, which the last symbol of a block gives, go to a spare place.
constexpr auto kPlaces = [] {
  std::array<uint8_t, 256> places{};
  places.fill(64);
  for (int diagonal = 0, next = 0; diagonal < 15; ++diagonal) {
    for (int step = std::max(0, diagonal - 7); step <= std::min(diagonal, 7); ++step) {
      const int row = diagonal % 2 ? step : diagonal - step;
      places[next++] = static_cast<uint8_t>(8 * (diagonal - row) + row);
    }
  }
  return places;
}();

// The scan up to the next marker, without the zero that follows each 0xff, and then padding.
Buffer unstuffed(Span scan) {
  Buffer plain;
  plain.reserve(scan.size() + kLongestMcu);
  while (!scan.empty()) {
    const auto* found = static_cast<const uint8_t*>(std::memchr(scan.data(), 0xff, scan.size()));
    const size_t size = found ? static_cast<size_t>(found - scan.data()) : scan.size();
    const bool stuffed = size + 1 < scan.size() && !scan[size + 1];
    plain.append(scan.first(size + stuffed));
    if (!stuffed) break;
    scan = scan.subspan(size + 2);
  }
  std::memset(plain.data() + plain.size(), 0, kLongestMcu);
  return plain;
}

class Bits {
 public:
  explicit Bits(Span data) : at_(data.data()), end_(at_ + data.size()) { refill(); }

  bool overran() const { return at_ - count_ / 8 > end_; }

  // Reads a symbol and the signed value after it.
  XD_INLINE HuffmanCode::Symbol next(const HuffmanCode& code, int& value) {
    // At least 25 bits are always left, so the lookup need not wait for the refill.
    const HuffmanCode::Symbol symbol = code.find(word_);
    refill();
    const uint64_t rest = word_ << symbol.code_bits;
    // A value that starts with a zero is negative, and stored with its bits flipped.
    const int64_t negative = ~static_cast<int64_t>(rest) >> 63;
    const auto size = static_cast<int64_t>((rest ^ negative) >> 1 >> (63 - symbol.value_bits));
    value = static_cast<int>((size ^ negative) - negative);
    word_ <<= symbol.bits;
    count_ -= symbol.bits;
    return symbol;
  }

 private:
  XD_INLINE void refill() {
    word_ |= __builtin_bswap64(load<uint64_t>(at_)) >> count_;
    at_ += (63 - count_) / 8;
    count_ |= 56;
  }

  const uint8_t *at_, *end_;
  uint64_t word_ = 0;
  size_t count_ = 0;
};

using Block = std::array<int16_t, 72>;  // with the spare place

// One component, in the wanted part of the current row of MCUs.
struct Plane {
  const HuffmanCode *dc, *ac;
  size_t across, down;
  std::array<float, 64> multipliers;
  size_t stride;
  std::vector<Block> blocks;  // in the order of the scan
  std::vector<uint8_t> pixels;
  int16_t last_dc = 0;
};

// Without kKeep, the compiler drops all that the values cost.
template <bool kKeep>
XD_INLINE bool read_block(Bits& bits, Plane& plane, int16_t* block) {
  int value;
  size_t reached = bits.next(*plane.dc, value).advance;
  plane.last_dc = static_cast<int16_t>(plane.last_dc + value);
  if (kKeep) block[0] = plane.last_dc;
  for (const HuffmanCode& ac = *plane.ac; reached < 63;) {
    reached += bits.next(ac, value).advance;
    if (kKeep) block[kPlaces[reached]] = static_cast<int16_t>(value);
  }
  return reached == 63 || reached >= HuffmanCode::kEndOfBlock;
}

template <bool kKeep>
XD_INLINE bool read_mcus(Bits& state, std::span<Plane> planes, size_t count) {
  Bits bits = state;  // a copy can stay in registers
  for (size_t mcu = 0; mcu < count; ++mcu) {
    for (Plane& plane : planes) {
      const size_t blocks = plane.across * plane.down;
      for (size_t i = mcu * blocks; i < (mcu + 1) * blocks; ++i) {
        if (!read_block<kKeep>(bits, plane, kKeep ? plane.blocks[i].data() : nullptr)) return false;
      }
    }
    if (bits.overran()) return false;
  }
  state = bits;
  return true;
}

// Turns the blocks into pixels, and clears them for the next row.
void transform(Plane& plane) {
  const Block* block = plane.blocks.data();
  for (size_t left = 0; left < plane.stride; left += 8 * plane.across) {
    for (size_t y = 0; y < 8 * plane.down; y += 8) {
      for (size_t x = left; x < left + 8 * plane.across; x += 8, ++block) {
        inverse_dct(block->data(), plane.multipliers.data(), &plane.pixels[y * plane.stride + x],
                    plane.stride);
      }
    }
  }
  std::memset(plane.blocks.data(), 0, plane.blocks.size() * sizeof(Block));
}

XD_INLINE void append_rows(std::span<const Plane> planes, Painter& painter, Buffer& out) {
  const Plane& luma = planes[0];
  for (size_t y = 0; y < 8 * luma.down; ++y) {
    if (planes.size() == 3 && y % luma.down == 0) {
      const size_t at = y / luma.down * planes[1].stride;
      painter.set_colour(&planes[1].pixels[at], &planes[2].pixels[at], luma.across == 2);
    }
    painter.paint(&luma.pixels[y * luma.stride], out.extend(3 * luma.stride));
  }
}

std::vector<Plane> planes_of(const JpegHeader& header, size_t mcus) {
  std::vector<Plane> planes;
  for (const JpegComponent& each : std::span(header.components).first(header.count)) {
    Plane& plane = planes.emplace_back(
        Plane{&header.dc[each.dc], &header.ac[each.ac], each.across, each.down});
    for (size_t i = 0; i < 64; ++i) {
      plane.multipliers[kPlaces[i]] = header.quantisers[each.quantiser][i];
    }
    plane.stride = 8 * each.across * mcus;
    plane.blocks.resize(each.across * each.down * mcus);
    plane.pixels.resize(8 * each.down * plane.stride);
  }
  return planes;
}

XD_INLINE std::optional<JpegPart> decode_scan(const JpegHeader& header, Area wanted) {
  const size_t tall = 8 * header.components[0].down, wide = 8 * header.components[0].across;
  const size_t top = wanted.top / tall, bottom = (wanted.bottom + tall - 1) / tall;
  const size_t left = wanted.left / wide, right = (wanted.right + wide - 1) / wide;
  const size_t per_row = (header.width + wide - 1) / wide, kept = right - left;
  JpegPart part{{}, {top * tall, left * wide, bottom * tall, right * wide}};
  part.pixels.reserve((bottom - top) * tall * kept * wide * 3);

  std::vector<Plane> planes = planes_of(header, kept);
  Painter painter(kept * wide);
  const Buffer scan = unstuffed(header.scan);
  Bits bits(scan.span());
  for (size_t row = top; row < bottom; ++row) {
    const size_t passed = row == top ? top * per_row + left : per_row - kept;
    if (!read_mcus<false>(bits, planes, passed) || !read_mcus<true>(bits, planes, kept)) return {};
    for (Plane& plane : planes) transform(plane);
    append_rows(planes, painter, part.pixels);
  }
  return part;
}

#if defined(__x86_64__)
__attribute__((target("avx2,bmi,bmi2"))) std::optional<JpegPart> decode_scan_avx2(
    const JpegHeader& header, Area wanted) {
  return decode_scan(header, wanted);
}
#endif

}  // namespace

std::optional<JpegPart> decode_jpeg_part(Span file, Area wanted) {
  JpegHeader header;
  if (!header.read(file)) return {};
  return decode_jpeg_part(header, wanted);
}

std::optional<JpegPart> decode_jpeg_part(const JpegHeader& header, Area wanted) {
  wanted.bottom = std::min(wanted.bottom, header.height);
  wanted.right = std::min(wanted.right, header.width);
  if (wanted.top >= wanted.bottom || wanted.left >= wanted.right) return {};
  // A block takes at least two bits, so a header cannot make us allocate for absent pixels.
  if (header.height * header.width / 256 > header.scan.size()) return {};
#if defined(__x86_64__)
  if (uses(Simd::kAvx2)) return decode_scan_avx2(header, wanted);
#endif
  return decode_scan(header, wanted);
}

}  // namespace xd
