#include "api/python/native/collection.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "api/python/native/arguments.h"
#include "api/python/native/call.h"

namespace embertier::python {
namespace {

using Self = CollectionHandle;
using Schedules = std::vector<std::tuple<size_t, std::optional<double>, std::optional<int64_t>>>;

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  throw nb::value_error(absl::StrCat(parts...).c_str());
}

// The library refuses whatever was negative, as too large.
std::span<const size_t> Indexes(const Ints& tables) {
  return {reinterpret_cast<const size_t*>(tables.data()), tables.size()};
}

const Config& TableOf(const Self& self, const Ints& tables, size_t feature) {
  const size_t index = Indexes(tables)[feature];
  if (index < self->table_count()) return self->table(index).config();
  Refuse("feature ", feature, " names table ", tables.data()[feature], "; the collection has 0 to ",
         self->table_count() - 1);
}

// Checks a batch as far as it takes to size its rows.
std::vector<Feature> Features(const Self& self, const Ints& tables, const Ints& counts,
                              size_t keys) {
  if (tables.size() != counts.size()) {
    Refuse("tables has ", tables.size(), " entries and counts has ", counts.size(),
           "; give each one for each feature");
  }
  std::vector<Feature> features(tables.size());
  size_t left = keys;
  for (size_t i = 0; i < features.size(); ++i) {
    const Config& table = TableOf(self, tables, i);
    features[i] = {Indexes(tables)[i], Indexes(counts)[i]};
    if (features[i].keys > left) {
      Refuse("feature ", i, " of table \"", table.name, "\" has a count of ", counts.data()[i],
             ", and ", left, " keys are left");
    }
    left -= features[i].keys;
  }
  if (left != 0) Refuse("counts add up to ", keys - left, ", and there are ", keys, " keys");
  return features;
}

std::vector<TableSchedule> ByTable(const Schedules& schedules) {
  std::vector<TableSchedule> by_table;
  by_table.reserve(schedules.size());
  for (const auto& [table, lr, step] : schedules) by_table.push_back({table, lr, step});
  return by_table;
}

void BindTables(nb::class_<Self>& collection) {
  collection.def("tables", [](Self& self) {
    nb::list tables;
    for (size_t i = 0; i < self->table_count(); ++i) {
      tables.append(nb::make_tuple(self->table(i).config().name, self->table(i).dim()));
    }
    return tables;
  });
  collection.def("table", [](Self& self, size_t index) {
    if (index >= self->table_count()) throw nb::index_error("the collection has no such table");
    embertier_table* table = &self.c().table(index);
    embertier_retain(table);
    return TableHandle(table);
  });
  collection.def("row_floats", [](Self& self, const Ints& tables, const Ints& counts, size_t keys) {
    size_t floats = 0;
    for (const Feature& feature : Features(self, tables, counts, keys)) {
      floats += feature.keys * self->table(feature.table).dim();
    }
    return floats;
  });
  collection.def("width", [](Self& self, const Ints& tables) {
    size_t floats = 0;
    for (size_t i = 0; i < tables.size(); ++i) floats += TableOf(self, tables, i).dim;
    return floats;
  });
  collection.def("add", [](Self& self, const nb::bytes& name, const nb::bytes& toml) {
    if (Text(name).find('\0') != std::string::npos || Text(toml).find('\0') != std::string::npos)
      Refuse("a table's name and config cannot hold a NUL character");
    // The library exports its reader of a table's keys only through C.
    Run([&] {
      embertier_error* error = embertier_collection_add(&self.c(), name.c_str(), toml.c_str(), {});
      if (error == nullptr) return absl::OkStatus();
      const absl::Cleanup free = [error] { embertier_error_free(error); };
      return absl::Status(static_cast<absl::StatusCode>(embertier_error_code(error)),
                          embertier_error_message(error));
    });
  });
  collection.def("drop", [](Self& self, const nb::bytes& name) {
    Run([&, text = Text(name)] { return self->Drop(text); });
  });
}

void BindReads(nb::class_<Self>& collection) {
  collection.def(
      "lookup",
      [](Self& self, const Ints& keys, const Ints& tables, const Ints& counts,
         const Array<float>& rows, Stream stream) {
        const std::vector<Feature> features = Features(self, tables, counts, keys.size());
        Run([&] { return self->Lookup(features, Span(keys), Span(rows), On(stream)); });
      },
      InPlace("keys"), InPlace("tables"), InPlace("counts"), InPlace("rows"),
      nb::arg("stream").none());
  collection.def(
      "lookup_pooled",
      [](Self& self, const Ints& tables, const Ints& keys, const Ints& offsets, int combiner,
         const Floats& weights, const Array<float>& pooled, Stream stream) {
        const Bags bags{Span(keys), Span(offsets), static_cast<Combiner>(combiner), Span(weights)};
        Run([&] { return self->LookupPooled(Indexes(tables), bags, Span(pooled), On(stream)); });
      },
      InPlace("tables"), InPlace("keys"), InPlace("offsets"), nb::arg("combiner"),
      InPlace("weights"), InPlace("pooled"), nb::arg("stream").none());
  collection.def(
      "prefetch",
      [](Self& self, const Ints& keys, const Ints& tables, const Ints& counts, Stream stream) {
        const std::vector<Feature> features = Features(self, tables, counts, keys.size());
        return Get([&] { return self->Prefetch(features, Span(keys), On(stream)); });
      },
      InPlace("keys"), InPlace("tables"), InPlace("counts"), nb::arg("stream").none());
}

void BindGradients(nb::class_<Self>& collection) {
  collection.def(
      "apply_gradients",
      [](Self& self, const Ints& keys, const Ints& tables, const Ints& counts, const Floats& grads,
         std::optional<double> lr, std::optional<int64_t> step, const Array<const uint8_t>& skip,
         const Schedules& by_table, Stream stream) {
        const std::vector<Feature> features = Features(self, tables, counts, keys.size());
        Run([&] {
          return self->ApplyGradients(features, Span(keys), Span(grads),
                                      {lr, step, Span(skip), On(stream), ByTable(by_table)});
        });
      },
      InPlace("keys"), InPlace("tables"), InPlace("counts"), InPlace("grads"), nb::arg("lr").none(),
      nb::arg("step").none(), InPlace("skip"), nb::arg("by_table"), nb::arg("stream").none());
  collection.def(
      "apply_pooled_gradients",
      [](Self& self, const Ints& tables, const Ints& keys, const Ints& offsets, int combiner,
         const Floats& weights, const Floats& grads, std::optional<double> lr,
         std::optional<int64_t> step, const Array<const uint8_t>& skip, const Schedules& by_table,
         Stream stream) {
        const Bags bags{Span(keys), Span(offsets), static_cast<Combiner>(combiner), Span(weights)};
        Run([&] {
          return self->ApplyPooledGradients(Indexes(tables), bags, Span(grads),
                                            {lr, step, Span(skip), On(stream), ByTable(by_table)});
        });
      },
      InPlace("tables"), InPlace("keys"), InPlace("offsets"), nb::arg("combiner"),
      InPlace("weights"), InPlace("grads"), nb::arg("lr").none(), nb::arg("step").none(),
      InPlace("skip"), nb::arg("by_table"), nb::arg("stream").none());
}

}  // namespace

void BindCollection(nb::class_<Self>& collection) {
  BindTables(collection);
  BindReads(collection);
  BindGradients(collection);
}

}  // namespace embertier::python
