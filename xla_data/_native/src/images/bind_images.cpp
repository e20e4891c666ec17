// The Python face of the image kernels. See _core.pyi.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "jpeg.h"
#include "python.h"
#include "random_crop.h"
#include "resize.h"

namespace xd {
namespace {

using Pixels = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;
using Planes = nb::ndarray<uint8_t, nb::shape<3, -1, -1>, nb::c_contig, nb::device::cpu>;
using Crops = nb::ndarray<uint8_t, nb::shape<-1, 3, -1, -1>, nb::c_contig, nb::device::cpu>;
using Draws = nb::ndarray<const double, nb::shape<-1, Uniforms::extent>, nb::c_contig>;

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

nb::tuple random_box(const RandomCrop& crop, size_t height, size_t width,
                     const std::array<double, Uniforms::extent>& uniforms) {
  if (!height || !width) throw nb::value_error("the image has no pixels");
  const Box box = crop.box({height, width}, uniforms);
  const auto whole = [](double pixels) { return static_cast<size_t>(pixels); };
  return nb::make_tuple(whole(box.top), whole(box.left), whole(box.height), whole(box.width),
                        crop.flips(uniforms));
}

std::vector<size_t> render_all(const RandomCrop& crop, nb::tuple images, const Draws& draws,
                               size_t most_pixels, const std::vector<Crops>& outs) {
  std::vector<std::pair<uint8_t*, Size>> places;
  for (const Crops& out : outs) {
    const Size size{out.shape(2), out.shape(3)};
    for (size_t row = 0; row < out.shape(0); ++row) {
      places.emplace_back(out.data() + row * 3 * size.height * size.width, size);
    }
  }
  if (images.size() != draws.shape(0) || images.size() != places.size()) {
    throw nb::value_error("images, uniforms and outs differ in length");
  }
  std::vector<Span> files;  // neither the tuple nor a bytes object can change
  for (nb::handle image : images) {
    files.push_back(PyBytes_CheckExact(image.ptr()) ? HeldBytes(image).span() : Span());
  }
  return without_gil([&] {
    std::vector<size_t> declined;
    for (size_t row = 0; row < files.size(); ++row) {
      const Uniforms uniforms(draws.data() + row * Uniforms::extent, Uniforms::extent);
      const auto [planes, size] = places[row];
      if (!crop.render(files[row], uniforms, most_pixels, planes, size)) declined.push_back(row);
    }
    return declined;
  });
}

}  // namespace

void bind_images(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<RandomCrop>(module, "RandomCrop")
      .def(nb::init<std::array<double, 2>, std::array<double, 2>, bool>())
      .def("box", random_box)
      .def("render", render_all, "images"_a, "uniforms"_a, "most_pixels"_a, "outs"_a.noconvert());
  module.def("decode_jpeg_part", decode_part, "file"_a, "top"_a, "left"_a, "bottom"_a, "right"_a);
  module.def("resize", resize_arrays, "pixels"_a, "top"_a, "left"_a, "height"_a, "width"_a,
             "flip"_a, "out"_a.noconvert());
}

}  // namespace xd
