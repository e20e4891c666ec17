// Python's view of the parsers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bytes_list.h"
#include "dlpack.h"
#include "parser.h"
#include "python.h"
#include "schemaless.h"

namespace xd {
namespace {

std::string string_of(nb::handle bytes) { return std::string(as_text(HeldBytes(bytes).span())); }

Column column_of(nb::handle spec) {
  Column column{
      .name = nb::cast<std::string>(spec.attr("name")),
      .is_list = nb::cast<bool>(spec.attr("is_list")),
      .kind = static_cast<Kind>(nb::cast<uint8_t>(spec.attr("kind"))),
      .dtype = &dtype_named(nb::cast<std::string>(spec.attr("dtype"))),
      .unit = nb::cast<uint32_t>(spec.attr("unit")),
      .ragged = nb::cast<bool>(spec.attr("ragged")),
      .required = nb::cast<bool>(spec.attr("required")),
      .pad_to = nb::cast<std::optional<uint32_t>>(spec.attr("pad_to")),
      .truncate = nb::cast<bool>(spec.attr("truncate")),
      .padding = string_of(spec.attr("padding")),
      .fallback = {},
      .dense_shape = nb::cast<std::optional<std::vector<int64_t>>>(spec.attr("dense_shape")),
  };
  if (const nb::object values = spec.attr("fallback"); !values.is_none()) {
    column.fallback.emplace();
    for (nb::handle value : values) column.fallback->push_back(string_of(value));
  }
  return column;
}

nb::list parse(const Parser& parser, const Selection& selection, bool export_dense) {
  auto parsed = without_gil([&] { return parser.parse(selection); });
  nb::list result;
  for (size_t i = 0; i < parsed.size(); ++i) {
    const Column& column = parser.columns()[i];
    ColumnValues& out = parsed[i];
    if (export_dense && column.dense_shape) {
      std::vector<int64_t> shape(1 + column.dense_shape->size(), std::ssize(selection));
      std::ranges::copy(*column.dense_shape, shape.begin() + 1);
      result.append(Exported::capsule(std::move(out.values), *column.dtype, std::move(shape)));
      continue;
    }
    result.append(nb::make_tuple(
        column.kind == Kind::kBytes ? to_bytes_list(out) : to_array<uint8_t>(std::move(out.values)),
        column.ragged && !column.pad_to ? to_array<int64_t>(std::move(out.lengths)) : nb::none(),
        column.is_list ? to_array<int64_t>(std::move(out.steps)) : nb::none()));
  }
  return result;
}

nb::object to_name(const std::string& name, size_t row) {
  PyObject* text = PyUnicode_DecodeUTF8(name.data(), static_cast<Py_ssize_t>(name.size()), nullptr);
  if (text) return nb::steal(text);
  PyErr_Clear();
  throw Failure{"malformed", "a feature's name is not UTF-8", row};
}

nb::object to_values(DecodedFeature& feature) {
  switch (feature.kind) {
    case Kind::kBytes: return to_bytes_list(feature.values);
    case Kind::kFloat: return to_array<float>(std::move(feature.values.values));
    case Kind::kInt64: return to_array<int64_t>(std::move(feature.values.values));
    default: return nb::none();
  }
}

nb::list decode_all(const Selection& selection) {
  auto records = without_gil([&] { return decode(selection); });
  nb::list result;
  for (size_t row = 0; row < records.size(); ++row) {
    nb::dict features, feature_lists;
    for (DecodedEntry& entry : records[row]) {
      if (entry.is_list) {
        nb::list steps;
        for (DecodedFeature& step : entry.steps) steps.append(to_values(step));
        feature_lists[to_name(entry.name, row)] = steps;
      } else {
        features[to_name(entry.name, row)] = to_values(entry.steps[0]);
      }
    }
    result.append(nb::make_tuple(features, feature_lists));
  }
  return result;
}

nb::list survey_all(const Selection& selection) {
  nb::list result;
  for (const auto& [key, tally] : without_gil([&] { return survey(selection); })) {
    const auto& [name, is_list, kind] = key;
    result.append(nb::make_tuple(to_name(name, tally.first_row), is_list, static_cast<int>(kind),
                                 tally.entries, tally.values, std::min(tally.fewest, tally.most),
                                 tally.most));
  }
  return result;
}

}  // namespace

void bind_parsing(nb::module_& module) {
  module.attr("MAX_NESTING") = kMaxNesting;
  nb::class_<Parser>(module, "Parser")
      .def("__init__",
           [](Parser* self, nb::iterable specs) {
             std::vector<Column> columns;
             for (nb::handle spec : specs) columns.push_back(column_of(spec));
             new (self) Parser(std::move(columns));
           })
      .def("parse", parse, nb::arg("selection"), nb::arg("export_dense") = false);
  module.def("decode", decode_all);
  module.def("survey", survey_all);
}

}  // namespace xd
