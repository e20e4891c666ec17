#include "parser.h"

#include <algorithm>
#include <array>

#include "shortcut.h"

namespace xd {
namespace {

constexpr size_t kMostReserved = size_t{1} << 28;  // a wrong shape should fail, not allocate

// An absent ragged feature or feature list reads as empty, which would hide a spec that looks for
// it in the wrong half of the record.
void refuse_if_in_other_map(const Column& column, Span record) {
  each_map(record, [&](Span map, bool is_list) {
    if (is_list == column.is_list) return;
    each_message(map, 1, [&](Span entry) {
      if (as_text(name_of(entry)) != column.name) return;
      throw Failure{"schema", "'" + column.name +
                                  (is_list ? "' is a feature list. Describe it with Sequence(...)"
                                           : "' is no feature list. Leave out Sequence, and use "
                                             "shape=(None,) if its length varies")};
    });
  });
}

// The columns of one batch, as they fill.
class Batch {
 public:
  Batch(const std::vector<Column>& columns, size_t rows)
      : columns_(columns),
        rows_(rows),
        out_(columns.size()),
        found_(columns.size()),
        destinations_(columns.size()) {
    for (size_t i = 0; i < columns.size(); ++i) {
      const Column& column = columns[i];
      if (column.is_list || column.kind == Kind::kBytes) continue;
      const size_t per_row = column.ragged ? column.pad_to.value_or(0) : column.unit;
      const size_t size = rows * std::min(per_row, kMostReserved) * column.dtype->size;
      out_[i].values.reserve(std::min(size, kMostReserved));
      if (!column.ragged && (size < kMostReserved || column.unit == 1)) {
        out_[i].values.reserve(size);
        destinations_[i].rows = out_[i].values.data();
        found_[i].shortcut = {column, destinations_[i].rows};
      }
    }
  }

  // Notes the entries of a Features or FeatureLists message, and stores the simple ones.
  void read_map(Span map, const NameTable& names, const ScalarTable* scalars, size_t row) {
    for (const uint8_t *at = map.data(), *end = at + map.size(); at != end;) {
      if (scalars && (at = scalars->store({at, end}, destinations_.data(), row, stored_)) == end) {
        break;
      }
      at = read_wanted({at, end}, names, row);
    }
  }

  // Takes the general path for each column that no shortcut has stored.
  void finish_row(Span record, bool has_lists, size_t row) {
    if (std::exchange(stored_, 0) == columns_.size()) return;
    for (size_t i = 0; i < columns_.size(); ++i) {
      if (destinations_[i].row == row && !found_[i].pending.data()) continue;
      const Span entry = std::exchange(found_[i].pending, {});
      const Column& column = columns_[i];
      ColumnValues& out = out_[i];
      if (!entry.data() && (column.is_list || (has_lists && !column.fallback))) {
        refuse_if_in_other_map(column, record);
      }
      if (column.is_list) {
        size_t steps = 0;
        feature_.each_step(entry, [&] {
          append_feature(column, feature_, out, scratch_);
          ++steps;
        });
        out.steps.append_int64(steps);
      } else {
        keep_rows(i, row);
        feature_.read_entry(entry);
        append_feature(column, feature_, out, scratch_);
      }
    }
  }

  std::vector<ColumnValues> finish() {
    for (size_t i = 0; i < columns_.size(); ++i) keep_rows(i, rows_);
    return std::move(out_);
  }

 private:
  struct Found {
    Shortcut shortcut;
    Span pending;  // the current row's last entry, unless it is stored already
  };

  // Reads the fields of `rest` up to the first that a column wants, and returns its end.
  const uint8_t* read_wanted(Span rest, const NameTable& names, size_t row) {
    const uint8_t *at = rest.data(), *end = at + rest.size();
    while (at != end) {
      // The usual entry is short and needs no walk: 0x0a size { 0x0a size { name } 0x12 size {} }
      // Its first bytes are loaded before `end` is checked, which the Buffer's slack allows.
      const size_t size = at[1], name_size = at[3];
      if ((load<uint32_t>(at) & 0x00ff80ff) != 0x000a000a || name_size + 4 > size ||
          size + 2 > static_cast<size_t>(end - at) ||
          load<uint16_t>(at + 4 + name_size) != ((size - name_size - 4) << 8 | 0x12)) [[unlikely]] {
        return read_field({at, end}, names, row);
      }
      const Span entry{at + 2, size};
      at += size + 2;
      if (const size_t index = names.find(entry.subspan(2, name_size)); index != NameTable::kNone) {
        note(index, entry, row);
        break;
      }
    }
    return at;
  }

  // Reads the first field of `rest`, however it is spelled, and returns its end.
  [[gnu::noinline]] const uint8_t* read_field(Span rest, const NameTable& names, size_t row) {
    const Field field = Fields(rest).next();
    if (field.is_message(1)) {
      const size_t index = names.find(name_of(field.bytes));
      if (index != NameTable::kNone) note(index, field.bytes, row);
    }
    return field.bytes.data() + field.bytes.size();
  }

  // By protobuf's rules, an entry replaces any earlier one of its name.
  [[gnu::noinline]] void note(size_t index, Span entry, size_t row) {
    Found& column = found_[index];
    if (std::exchange(destinations_[index].row, row) == row && !column.pending.data()) --stored_;
    const bool stored = column.shortcut.store_list(entry, row, scratch_);
    column.pending = stored ? Span{} : entry;
    stored_ += stored;
  }

  // A shortcut writes rows without telling their Buffer.
  void keep_rows(size_t i, size_t rows) {
    if (const Shortcut& shortcut = found_[i].shortcut) {
      out_[i].values.resize(rows * shortcut.row_bytes());
    }
  }

  const std::vector<Column>& columns_;
  size_t rows_;
  std::vector<ColumnValues> out_;
  std::vector<Found> found_;
  std::vector<Destination> destinations_;
  size_t stored_ = 0;  // columns of the current row that shortcuts hold
  Feature feature_;
  Buffer scratch_;
};

}  // namespace

Parser::Parser(std::vector<Column> columns)
    : columns_(std::move(columns)),
      features_(columns_, false),
      feature_lists_(columns_, true),
      scalars_(columns_) {}

std::vector<ColumnValues> Parser::parse(const Selection& selection) const {
  return std::move(parse(selection, std::array{selection.size()})[0]);
}

std::vector<std::vector<ColumnValues>> Parser::parse(const Selection& selection,
                                                     std::span<const size_t> sizes) const {
  std::vector<Batch> batches;
  batches.reserve(sizes.size());
  for (size_t size : sizes) batches.emplace_back(columns_, size);
  size_t number = 0, row = 0;
  RecordReader reader(selection);
  reader.each_row([&](size_t place) {
    for (; row == sizes[number]; row = 0) ++number;
    Batch& batch = batches[number];
    const Span record = reader.payload(place);
    bool has_lists = false;
    each_map(record, [&](Span map, bool is_list) {
      has_lists |= is_list;
      const NameTable& names = is_list ? feature_lists_ : features_;
      if (!names.empty()) batch.read_map(map, names, is_list ? nullptr : &scalars_, row);
    });
    batch.finish_row(record, has_lists, row++);
  });
  std::vector<std::vector<ColumnValues>> parsed;
  for (Batch& batch : batches) parsed.push_back(batch.finish());
  return parsed;
}

}  // namespace xd
