// Python's view of the parsers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>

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
      .flat = nb::cast<bool>(spec.attr("flat")),
      .flat_pad_to = nb::cast<std::optional<uint32_t>>(spec.attr("flat_pad_to")),
      .dense_shape = nb::cast<std::optional<std::vector<int64_t>>>(spec.attr("dense_shape")),
  };
  if (const nb::object values = spec.attr("fallback"); !values.is_none()) {
    column.fallback.emplace();
    for (nb::handle value : values) column.fallback->push_back(string_of(value));
  }
  return column;
}

nb::object to_arrays(const Column& column, ColumnValues& out) {
  return nb::make_tuple(
      column.kind == Kind::kBytes ? to_bytes_list(out) : to_array<uint8_t>(std::move(out.values)),
      column.ragged && !column.pad_to ? to_array<int64_t>(std::move(out.lengths)) : nb::none(),
      column.is_list ? to_array<int64_t>(std::move(out.steps)) : nb::none());
}

nb::list parse(const Parser& parser, const Selection& selection) {
  auto parsed = without_gil([&] { return parser.parse(selection); });
  nb::list result;
  for (size_t i = 0; i < parsed.size(); ++i) {
    result.append(to_arrays(parser.columns()[i], parsed[i]));
  }
  return result;
}

struct Tensors {
  std::unique_ptr<Exported> values, offsets;
};

Tensors to_tensors(const Column& column, ColumnValues& out, size_t rows) {
  if (!column.dense_shape) return {};
  Tensors tensors;
  if (column.flat) {
    flatten(column, out);
    tensors.offsets = std::make_unique<Exported>(std::move(out.lengths), dtype_named("int64"),
                                                 rows + 1, std::span<const int64_t>());
    rows = out.values.size() / (column.unit * column.dtype->size);
  }
  tensors.values =
      std::make_unique<Exported>(std::move(out.values), *column.dtype, rows, *column.dense_shape);
  return tensors;
}

nb::list batches(const Parser& parser, const Selection& selection, const std::vector<size_t>& sizes,
                 nb::list names, nb::list finishers) {
  const std::vector<Column>& columns = parser.columns();
  if (std::reduce(sizes.begin(), sizes.end()) != selection.size()) {
    throw nb::value_error("the sizes must add up to the selection's");
  }
  std::vector<std::vector<ColumnValues>> parsed;
  std::vector<Tensors> tensors;
  without_gil([&] {
    parsed = parser.parse(selection, sizes);
    for (size_t number = 0; number < sizes.size(); ++number) {
      for (size_t i = 0; i < columns.size(); ++i) {
        tensors.push_back(to_tensors(columns[i], parsed[number][i], sizes[number]));
      }
    }
  });
  nb::list result;
  for (size_t number = 0; number < sizes.size(); ++number) {
    nb::dict batch;
    for (size_t i = 0; i < columns.size(); ++i) {
      auto& [values, offsets] = tensors[number * columns.size() + i];
      nb::object made =
          values ? Exported::capsule(std::move(values)) : to_arrays(columns[i], parsed[number][i]);
      if (offsets) made = nb::make_tuple(made, Exported::capsule(std::move(offsets)));
      batch[names[i]] = finishers[i](made);
    }
    result.append(batch);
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
      .def("parse", parse)
      .def("batches", batches);
  module.def("decode", decode_all);
  module.def("survey", survey_all);
}

}  // namespace xd
