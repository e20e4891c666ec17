// The Python face of jpeg.h and resize.h. See _core.pyi.
#include "jpeg.h"
#include "python.h"
#include "resize.h"

namespace xd {
namespace {

using Pixels = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;
using Planes = nb::ndarray<uint8_t, nb::shape<3, -1, -1>, nb::c_contig, nb::device::cpu>;

void resize_arrays(const Pixels& pixels, double top, double left, double height, double width,
                   bool flip, const Planes& out) {
  without_gil([&] {
    resize(pixels.data(), {pixels.shape(0), pixels.shape(1)}, {top, left, height, width}, flip,
           out.data(), {out.shape(1), out.shape(2)});
  });
}

nb::object decode_part(nb::handle file, size_t top, size_t left, size_t bottom, size_t right) {
  const HeldBytes held(file);
  const Area wanted{top, left, bottom, right};
  auto part = without_gil([&] { return decode_jpeg_part(held.span(), wanted); });
  if (!part) return nb::none();
  const Area area = part->area;
  return nb::make_tuple(to_array<uint8_t>(std::move(part->pixels)), area.top, area.left,
                        area.right - area.left);
}

}  // namespace

void bind_images(nb::module_& module) {
  using namespace nb::literals;
  module.def("decode_jpeg_part", decode_part, "file"_a, "top"_a, "left"_a, "bottom"_a, "right"_a);
  module.def("resize", resize_arrays, "pixels"_a, "top"_a, "left"_a, "height"_a, "width"_a,
             "flip"_a, "out"_a.noconvert());
}

}  // namespace xd
