// Decodes one part of a baseline JPEG.
//
// A random crop keeps under half of an image, but libjpeg-turbo spends most of its time on the
// Huffman codes of all that precedes the crop's last row. This decoder takes no branch that depends
// on a coefficient, and outside the crop it only counts bits. Every other kind of JPEG it leaves to
// libjpeg-turbo, as it does one whose codes are invalid or run out before the crop's end.
#pragma once

#include <optional>

#include "buffer.h"

namespace xd {

struct JpegHeader;

struct Area {
  size_t top, left, bottom, right;
};

struct JpegPart {
  Buffer pixels;  // rows x columns x RGB
  Area area;      // whole MCUs, so it may reach past the image's edges
};

// At least the wanted area. Colour of half the resolution is repeated, not interpolated.
std::optional<JpegPart> decode_jpeg_part(Span file, Area wanted);
std::optional<JpegPart> decode_jpeg_part(const JpegHeader& header, Area wanted);

}  // namespace xd
