#include "jpeg_header.h"

#include <algorithm>
#include <numeric>

namespace xd {
namespace {

constexpr uint8_t kBaselineFrame = 0xc0, kExtendedFrame = 0xc1, kCodes = 0xc4, kScan = 0xda,
                  kQuantisers = 0xdb, kRestartInterval = 0xdd, kAdobe = 0xee, kComment = 0xfe;

size_t number_at(Span bytes, size_t at) { return size_t{bytes[at]} << 8 | bytes[at + 1]; }

}  // namespace

bool HuffmanCode::build(Span definition, bool is_dc) {
  short_codes_.fill({});
  int code = 0, place = 0;
  for (int length = 1; length <= 16; ++length, code <<= 1) {
    offsets_[length] = place - code;
    limits_[length] = code + definition[length - 1];
    if (limits_[length] >= 1 << length) return false;  // no code may be all ones
    for (; code < limits_[length]; ++code, ++place) {
      const int zeros = definition[16 + place] >> 4, value_bits = definition[16 + place] & 15;
      if (is_dc && zeros) return false;
      const bool ends = !is_dc && !value_bits && zeros < 15;
      symbols_[place] = {static_cast<uint8_t>(length + value_bits), static_cast<uint8_t>(length),
                         static_cast<uint8_t>(value_bits),
                         static_cast<uint8_t>(is_dc ? 0 : ends ? kEndOfBlock : zeros + 1)};
      if (const int spare = kShortBits - length; spare >= 0) {
        std::fill_n(&short_codes_[code << spare], 1 << spare, symbols_[place]);
      }
    }
  }
  return defined_ = true;
}

HuffmanCode::Symbol HuffmanCode::find_long(uint64_t word) const {
  for (int length = kShortBits + 1; length <= 16; ++length) {
    const auto code = static_cast<int>(word >> (64 - length));
    if (code < limits_[length]) return symbols_[code + offsets_[length]];
  }
  return {};
}

bool JpegHeader::read(Span file) {
  if (file.size() < 2 || number_at(file, 0) != 0xffd8) return false;
  for (Span rest = file.subspan(2); rest.size() >= 4 && rest[0] == 0xff;) {
    const uint8_t marker = rest[1];
    const size_t size = number_at(rest, 2);
    if (size < 2 || size + 2 > rest.size()) return false;
    const Span segment = rest.subspan(4, size - 2);
    scan = rest = rest.subspan(size + 2);
    bool plain;
    switch (marker) {
      case kScan: return read_scan(segment);
      case kBaselineFrame:
      case kExtendedFrame: plain = !count && read_frame(segment); break;
      case kQuantisers: plain = read_quantisers(segment); break;
      case kCodes: plain = read_codes(segment); break;
      case kRestartInterval: plain = segment.size() == 2 && !number_at(segment, 0); break;
      case kAdobe: plain = segment.size() >= 12 && segment[11] == 1; break;  // 1 is YCbCr
      default: plain = marker >> 4 == 0xe || marker == kComment;
    }
    if (!plain) return false;
  }
  return false;
}

bool JpegHeader::read_frame(Span segment) {
  if (segment.size() < 6 || segment[0] != 8) return false;
  height = number_at(segment, 1);
  width = number_at(segment, 3);
  count = segment[5];
  if ((count != 1 && count != 3) || segment.size() != 6 + 3 * count) return false;
  for (size_t i = 0; i < count; ++i) {
    const Span fields = segment.subspan(6 + 3 * i, 3);
    const size_t across = fields[1] >> 4, down = fields[1] & 15, most = i ? 1 : 2;
    if (!across || !down || across > most || down > most || fields[2] >= quantisers.size()) {
      return false;
    }
    // A lone component is never interleaved, whatever its factors say.
    components[i] = {fields[0], count > 1 ? across : 1, count > 1 ? down : 1, fields[2]};
  }
  return components[0].id != 'R';
}

bool JpegHeader::read_quantisers(Span segment) {
  for (; segment.size() >= 65 && segment[0] < quantisers.size(); segment = segment.subspan(65)) {
    quantisers[segment[0]] = &segment[1];
  }
  return segment.empty();
}

bool JpegHeader::read_codes(Span segment) {
  while (segment.size() >= 17 && !(segment[0] & ~0x11)) {
    const size_t symbols = std::accumulate(segment.begin() + 1, segment.begin() + 17, size_t{0});
    if (symbols > 256 || 17 + symbols > segment.size()) return false;
    const bool is_dc = segment[0] < 16;
    if (!(is_dc ? dc : ac)[segment[0] & 1].build(segment.subspan(1), is_dc)) return false;
    segment = segment.subspan(17 + symbols);
  }
  return segment.empty();
}

bool JpegHeader::read_scan(Span segment) {
  if (!count || segment.size() != 4 + 2 * count || segment[0] != count) return false;
  for (size_t i = 0; i < count; ++i) {
    JpegComponent& component = components[i];
    const uint8_t id = segment[1 + 2 * i], codes = segment[2 + 2 * i];
    if (id != component.id || codes & ~0x11 || !quantisers[component.quantiser]) return false;
    component.dc = codes >> 4;
    component.ac = codes & 1;
    if (!dc[component.dc].defined() || !ac[component.ac].defined()) return false;
  }
  return std::ranges::equal(segment.last(3), std::array{0, 63, 0});  // every coefficient, whole
}

}  // namespace xd
