// What precedes the scan of a baseline JPEG (ITU T.81, annexes B and C).
#pragma once

#include <array>

#include "span.h"

namespace xd {

// Decodes the symbols of one Huffman code, from the top bits of a word.
class HuffmanCode {
 public:
  // How far the end of a block moves on among its 64 coefficients. Invalid bits overshoot less.
  static constexpr uint8_t kEndOfBlock = 128, kInvalid = 64;

  struct Symbol {
    uint8_t bits = 0;  // of the code and the value after it
    uint8_t code_bits = 0, value_bits = 0;
    uint8_t advance = kInvalid;  // to the coefficient that it gives
  };

  // `definition` is 16 counts of codes, by length, and then their symbols.
  bool build(Span definition, bool is_dc);
  bool defined() const { return defined_; }

  [[gnu::always_inline]] Symbol find(uint64_t word) const {
    const Symbol symbol = short_codes_[word >> (64 - kShortBits)];
    return symbol.bits ? symbol : find_long(word);
  }

 private:
  static constexpr int kShortBits = 11;

  [[gnu::cold]] Symbol find_long(uint64_t word) const;

  bool defined_ = false;
  std::array<Symbol, 1 << kShortBits> short_codes_;
  std::array<Symbol, 256> symbols_;
  // By length: the first code that is too large, and what takes a code to its place in symbols_.
  std::array<int, 17> limits_, offsets_;
};

struct JpegComponent {
  uint8_t id;
  size_t across, down;  // blocks in an MCU
  size_t quantiser, dc, ac;
};

struct JpegHeader {
  size_t height = 0, width = 0;
  size_t count = 0;  // of components
  std::array<JpegComponent, 3> components;
  std::array<const uint8_t*, 4> quantisers{};  // 64 each, in zigzag order
  std::array<HuffmanCode, 2> dc, ac;
  Span scan;  // to the end of the file

  // True only for a sound, 8-bit, grey or YCbCr image in one scan without restart markers, whose
  // colour has the full resolution or half of it.
  bool read(Span file);

 private:
  bool read_frame(Span segment);
  bool read_quantisers(Span segment);
  bool read_codes(Span segment);
  bool read_scan(Span segment);
};

}  // namespace xd
