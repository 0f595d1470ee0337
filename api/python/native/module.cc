// embertier._native: the C++ API over flat arrays. The Python package checks shapes and converts.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "api/c/handle.h"
#include "api/python/native/call.h"
#include "embertier/table.h"

namespace embertier::python {
namespace {

namespace nb = nanobind;

template <typename T>
using Array = nb::ndarray<T, nb::c_contig>;
using Ints = Array<const int64_t>;
using Floats = Array<const float>;
using Stream = std::optional<uintptr_t>;  // Given for arrays in device memory.

// Empty for None.
template <typename T>
std::span<T> Span(const Array<T>& array) {
  return {array.data(), array.size()};
}

Placement On(Stream stream) {
  return {.on_device = stream.has_value(), .stream = reinterpret_cast<void*>(stream.value_or(0))};
}

std::string Text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes Bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

template <typename T>
nb::object ToNumpy(std::vector<T> values) {
  auto* kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return nb::ndarray<nb::numpy, T>(kept->data(), {kept->size()}, owner).cast();
}

// An array argument, which is never copied: a copy would swallow the results.
auto InPlace(const char* name) { return nb::arg(name).noconvert().none(); }

absl::StatusOr<Config> ReadConfig(const std::string& source, bool is_path) {
  absl::StatusOr<Config> config = is_path ? LoadConfig(source) : ParseConfig(source);
  if (!config.ok()) return config;
  const auto make_absolute = [](std::filesystem::path& path) {
    std::error_code error;
    std::filesystem::path absolute = std::filesystem::absolute(path, error);
    if (!path.empty() && !error) path = std::move(absolute);
  };
  if (config->ssd) make_absolute(config->ssd->path);
  if (config->redis) {
    make_absolute(config->redis->tls_ca);
    make_absolute(config->redis->tls_cert);
    make_absolute(config->redis->tls_key);
  }
  return config;
}

struct Routes {
  std::vector<Key> distinct;     // By owner, then by first appearance.
  std::vector<int64_t> inverse;  // Where each key is in `distinct`.
  std::vector<int64_t> counts;   // For each owner.
};

Routes Route(std::span<const Key> keys, int shards) {
  Routes routes{.inverse = std::vector<int64_t>(keys.size()),
                .counts = std::vector<int64_t>(shards)};
  absl::flat_hash_map<Key, int64_t> seen(keys.size());
  std::vector<std::pair<Key, int>> owned;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto [entry, is_new] = seen.try_emplace(keys[i], owned.size());
    if (is_new) ++routes.counts[owned.emplace_back(keys[i], ShardOf(keys[i], shards)).second];
    routes.inverse[i] = entry->second;
  }
  std::vector<int64_t> next(shards);
  for (int shard = 1; shard < shards; ++shard) {
    next[shard] = next[shard - 1] + routes.counts[shard - 1];
  }
  std::vector<int64_t> places(owned.size());
  routes.distinct.resize(owned.size());
  for (size_t i = 0; i < owned.size(); ++i) {
    places[i] = next[owned[i].second]++;
    routes.distinct[places[i]] = owned[i].first;
  }
  for (int64_t& place : routes.inverse) place = places[place];
  return routes;
}

// Holds the table through a C handle, which other extensions can share.
class Handle {
 public:
  explicit Handle(std::unique_ptr<Table> table)
      : handle_(new embertier_table(std::move(table)), embertier_release) {}

  Table* operator->() const { return handle_->table.get(); }
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(handle_.get()); }

 private:
  std::shared_ptr<embertier_table> handle_;
};

void BindReads(nb::class_<Handle>& table) {
  table.def(
      "lookup",
      [](Handle& self, const Ints& keys, const Array<float>& rows, const Floats& defaults,
         bool insert, const Array<uint8_t>& found, const Array<float>& state, Stream stream) {
        Run([&] {
          return self->Lookup(Span(keys), Span(rows),
                              {Span(defaults), insert, Span(found), Span(state), On(stream)});
        });
      },
      InPlace("keys"), InPlace("rows"), InPlace("defaults"), nb::arg("insert"), InPlace("found"),
      InPlace("state"), nb::arg("stream").none());
  table.def(
      "lookup_pooled",
      [](Handle& self, const Ints& keys, const Ints& offsets, int combiner, const Floats& weights,
         const Array<float>& pooled, Stream stream) {
        const Bags bags{Span(keys), Span(offsets), static_cast<Combiner>(combiner), Span(weights)};
        Run([&] { return self->LookupPooled(bags, Span(pooled), On(stream)); });
      },
      InPlace("keys"), InPlace("offsets"), nb::arg("combiner"), InPlace("weights"),
      InPlace("pooled"), nb::arg("stream").none());
  table.def(
      "contains",
      [](Handle& self, const Ints& keys, const Array<uint8_t>& found, Stream stream) {
        Run([&] { return self->Contains(Span(keys), Span(found), On(stream)); });
      },
      InPlace("keys"), InPlace("found"), nb::arg("stream").none());
  table.def("prefetch", [](Handle& self, const Ints& keys) {
    return Get([&] { return self->Prefetch(Span(keys)); });
  });
  table.def(
      "export",
      [](Handle& self, bool state, size_t batch_rows) {
        return Get([&] { return self->Export({state, batch_rows}); });
      },
      nb::keep_alive<0, 1>());
  table.def("size", [](Handle& self) { return Get([&] { return self->Size(); }); });
  table.def("stats", [](Handle& self) { return Get([&] { return self->GetStats(); }); });
  table.def("step", [](Handle& self) { return self->step(); });
  table.def("config", [](Handle& self) { return Bytes(FormatConfig(self->config())); });
  table.def("slots", [](Handle& self) {
    nb::list slots;
    for (const Slot& slot : self->slots()) {
      slots.append(nb::make_tuple(slot.name, slot.offset, slot.width));
    }
    return slots;
  });
  table.def("address", &Handle::address);
}

void BindWrites(nb::class_<Handle>& table) {
  table.def(
      "upsert",
      [](Handle& self, const Ints& keys, const Floats& rows, const Floats& state, const Ints& steps,
         const Ints& scores, Stream stream) {
        const std::span unsigned_scores(reinterpret_cast<const uint64_t*>(scores.data()),
                                        scores.size());
        Run([&] {
          return self->Upsert(Span(keys), Span(rows),
                              {Span(state), Span(steps), unsigned_scores, On(stream)});
        });
      },
      InPlace("keys"), InPlace("rows"), InPlace("state"), InPlace("steps"), InPlace("scores"),
      nb::arg("stream").none());
  table.def(
      "accumulate",
      [](Handle& self, const Ints& keys, const Floats& deltas, Stream stream) {
        Run([&] { return self->Accumulate(Span(keys), Span(deltas), On(stream)); });
      },
      InPlace("keys"), InPlace("deltas"), nb::arg("stream").none());
  table.def(
      "apply_gradients",
      [](Handle& self, const Ints& keys, const Floats& grads, std::optional<double> lr,
         std::optional<int64_t> step, const Array<const uint8_t>& skip, Stream stream) {
        Run([&] {
          return self->ApplyGradients(Span(keys), Span(grads), {lr, step, Span(skip), On(stream)});
        });
      },
      InPlace("keys"), InPlace("grads"), nb::arg("lr").none(), nb::arg("step").none(),
      InPlace("skip"), nb::arg("stream").none());
  table.def(
      "apply_pooled_gradients",
      [](Handle& self, const Ints& keys, const Ints& offsets, int combiner, const Floats& weights,
         const Floats& grads, std::optional<double> lr, std::optional<int64_t> step,
         const Array<const uint8_t>& skip, Stream stream) {
        const Bags bags{Span(keys), Span(offsets), static_cast<Combiner>(combiner), Span(weights)};
        Run([&] {
          return self->ApplyPooledGradients(bags, Span(grads), {lr, step, Span(skip), On(stream)});
        });
      },
      InPlace("keys"), InPlace("offsets"), nb::arg("combiner"), InPlace("weights"),
      InPlace("grads"), nb::arg("lr").none(), nb::arg("step").none(), InPlace("skip"),
      nb::arg("stream").none());
  table.def(
      "erase",
      [](Handle& self, const Ints& keys, Stream stream) {
        Run([&] { return self->Erase(Span(keys), On(stream)); });
      },
      InPlace("keys"), nb::arg("stream").none());
  table.def("clear", [](Handle& self) { Run([&] { return self->Clear(); }); });
  table.def("erase_older_than", [](Handle& self, int64_t step) {
    return Get([&] { return self->EraseOlderThan(step); });
  });
  table.def("set_step",
            [](Handle& self, int64_t step) { Run([&] { return self->SetStep(step); }); });
}

void BindDurability(nb::class_<Handle>& table) {
  table.def("flush", [](Handle& self) { Run([&] { return self->Flush(); }); });
  table.def("commit", [](Handle& self, const nb::bytes& tag) {
    return Get([&, text = Text(tag)] { return self->Commit(text); });
  });
  table.def("commits", [](Handle& self) {
    nb::list commits;
    for (const CommitInfo& commit : Get([&] { return self->Commits(); })) {
      commits.append(nb::make_tuple(commit.id, commit.step, Bytes(commit.tag)));
    }
    return commits;
  });
  table.def("rollback", [](Handle& self, uint64_t id) { Run([&] { return self->Rollback(id); }); });
  table.def("save", [](Handle& self, const nb::bytes& folder, bool delta, const nb::bytes& run_id) {
    Run([&, path = Text(folder), run = Text(run_id)] { return self->Save(path, {delta, run}); });
  });
  table.def("load", [](Handle& self, const nb::bytes& folder) {
    Run([&, path = Text(folder)] { return self->Load(path); });
  });
  table.def("close", [](Handle& self, bool commit) { Run([&] { return self->Close({commit}); }); });
}

void BindResults(nb::module_& module) {
  nb::class_<PendingPrefetch>(module, "Prefetch").def("wait", [](PendingPrefetch& self) {
    Run([&] { return self.Wait(); });
  });
  nb::class_<Exporter>(module, "Exporter").def("next", [](Exporter& self) -> nb::object {
    ExportBatch batch;
    if (!Get([&] { return self.Next(batch); })) return nb::none();
    return nb::make_tuple(ToNumpy(std::move(batch.keys)), ToNumpy(std::move(batch.weights)),
                          ToNumpy(std::move(batch.state)), ToNumpy(std::move(batch.steps)));
  });
  nb::class_<Stats>(module, "Stats").def("json", [](Stats& self) { return Bytes(ToJson(self)); });
  module.def("prometheus", [](const nb::list& tables) {
    std::vector<Stats> stats;
    for (const nb::handle each : tables) stats.push_back(nb::cast<const Stats&>(each));
    return Bytes(ToPrometheus(stats));
  });
}

void BindFunctions(nb::module_& module) {
  module.def("version", [] { return std::string(Version()); });
  module.def("set_log_pipe", SetLogPipe);
  module.def("format_config", [](const nb::bytes& source, bool is_path) {
    return Bytes(FormatConfig(Get([&, text = Text(source)] { return ReadConfig(text, is_path); })));
  });
  module.def("open", [](const nb::bytes& source, bool is_path) {
    return Handle(Get([&, text = Text(source)]() -> absl::StatusOr<std::unique_ptr<Table>> {
      absl::StatusOr<Config> config = ReadConfig(text, is_path);
      if (!config.ok()) return config.status();
      config->interrupted = Interrupted;
      return Table::Open(*config);
    }));
  });
  module.def("shard_of", [](const Ints& keys, int shards) {
    std::vector<int64_t> owners(keys.size());
    Run([&] {
      for (size_t i = 0; i < owners.size(); ++i) owners[i] = ShardOf(keys.data()[i], shards);
      return absl::OkStatus();
    });
    return ToNumpy(std::move(owners));
  });
  module.def("route", [](const Ints& keys, int shards) {
    Routes routes = Get([&] { return absl::StatusOr<Routes>(Route(Span(keys), shards)); });
    return nb::make_tuple(ToNumpy(std::move(routes.distinct)), ToNumpy(std::move(routes.inverse)),
                          ToNumpy(std::move(routes.counts)));
  });
}

void Bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // A table may stay open until the process ends.
  InstallHooks();
  BindResults(module);
  nb::class_<Handle> table(module, "Table");
  BindReads(table);
  BindWrites(table);
  BindDurability(table);
  BindFunctions(module);
}

}  // namespace
}  // namespace embertier::python

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_native, module) { embertier::python::Bind(module); }
