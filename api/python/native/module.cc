// embertier._native: the C++ API over flat arrays. The Python package checks shapes and converts.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "api/python/native/arguments.h"
#include "api/python/native/call.h"
#include "api/python/native/collection.h"
#include "api/python/native/handle.h"
#include "api/python/native/mirrors.h"
#include "api/python/native/routes.h"
#include "api/python/native/text_ids.h"
#include "base/dtype_named.h"
#include "embertier/table.h"

namespace embertier::python {
namespace {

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

template <typename Target>
std::unique_ptr<Target> Open(const nb::bytes& source, bool is_path) {
  return Get([&, text = Text(source)]() -> absl::StatusOr<std::unique_ptr<Target>> {
    absl::StatusOr<Config> config = ReadConfig(text, is_path);
    if (!config.ok()) return config.status();
    config->interrupted = Interrupted;
    return Target::Open(*config);
  });
}

void BindReads(nb::class_<TableHandle>& table) {
  table.def(
      "lookup",
      [](TableHandle& self, const Ints& keys, const Array<float>& rows, const Floats& defaults,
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
      [](TableHandle& self, const Ints& keys, const Ints& offsets, int combiner,
         const Floats& weights, const Array<float>& pooled, Stream stream) {
        const Bags bags{Span(keys), Span(offsets), static_cast<Combiner>(combiner), Span(weights)};
        Run([&] { return self->LookupPooled(bags, Span(pooled), On(stream)); });
      },
      InPlace("keys"), InPlace("offsets"), nb::arg("combiner"), InPlace("weights"),
      InPlace("pooled"), nb::arg("stream").none());
  table.def(
      "contains",
      [](TableHandle& self, const Ints& keys, const Array<uint8_t>& found, Stream stream) {
        Run([&] { return self->Contains(Span(keys), Span(found), On(stream)); });
      },
      InPlace("keys"), InPlace("found"), nb::arg("stream").none());
  table.def(
      "prefetch",
      [](TableHandle& self, const Ints& keys, Stream stream) {
        return Get([&] { return self->Prefetch(Span(keys), On(stream)); });
      },
      InPlace("keys"), nb::arg("stream").none());
  table.def(
      "export",
      [](TableHandle& self, bool state, size_t batch_rows) {
        return Get([&] { return self->Export({state, batch_rows}); });
      },
      nb::keep_alive<0, 1>());
  table.def("size", [](TableHandle& self) { return Get([&] { return self->Size(); }); });
  table.def("step", [](TableHandle& self) { return self->step(); });
  table.def("dim", [](TableHandle& self) { return self->dim(); });
  table.def("slots", [](TableHandle& self) {
    nb::list slots;
    for (const Slot& slot : self->slots()) {
      slots.append(nb::make_tuple(slot.name, slot.offset, slot.width));
    }
    return slots;
  });
}

void BindWrites(nb::class_<TableHandle>& table) {
  table.def(
      "upsert",
      [](TableHandle& self, const Ints& keys, const Floats& rows, const Floats& state,
         const Ints& steps, const Ints& scores, Stream stream) {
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
      [](TableHandle& self, const Ints& keys, const Floats& deltas, Stream stream) {
        Run([&] { return self->Accumulate(Span(keys), Span(deltas), On(stream)); });
      },
      InPlace("keys"), InPlace("deltas"), nb::arg("stream").none());
  table.def(
      "apply_gradients",
      [](TableHandle& self, const Ints& keys, const Floats& grads, std::optional<double> lr,
         std::optional<int64_t> step, const Array<const uint8_t>& skip, Stream stream) {
        Run([&] {
          return self->ApplyGradients(Span(keys), Span(grads), {lr, step, Span(skip), On(stream)});
        });
      },
      InPlace("keys"), InPlace("grads"), nb::arg("lr").none(), nb::arg("step").none(),
      InPlace("skip"), nb::arg("stream").none());
  table.def(
      "apply_pooled_gradients",
      [](TableHandle& self, const Ints& keys, const Ints& offsets, int combiner,
         const Floats& weights, const Floats& grads, std::optional<double> lr,
         std::optional<int64_t> step, const Array<const uint8_t>& skip, Stream stream) {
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
      [](TableHandle& self, const Ints& keys, Stream stream) {
        Run([&] { return self->Erase(Span(keys), On(stream)); });
      },
      InPlace("keys"), nb::arg("stream").none());
  table.def("clear", [](TableHandle& self) { Run([&] { return self->Clear(); }); });
  table.def("erase_older_than", [](TableHandle& self, int64_t step) {
    return Get([&] { return self->EraseOlderThan(step); });
  });
  table.def("set_step",
            [](TableHandle& self, int64_t step) { Run([&] { return self->SetStep(step); }); });
}

// What a table and a collection both have.
template <typename Self>
void BindTiered(nb::class_<Self>& tiered) {
  tiered.def("name", [](Self& self) { return self->config().name; });
  tiered.def("config", [](Self& self) { return Bytes(FormatConfig(self->config())); });
  tiered.def("address", &Self::address);
  tiered.def("stats", [](Self& self) { return Get([&] { return self->GetStats(); }); });
  tiered.def("flush", [](Self& self) { Run([&] { return self->Flush(); }); });
  tiered.def("commit", [](Self& self, const nb::bytes& tag) {
    return Get([&, text = Text(tag)] { return self->Commit(text); });
  });
  tiered.def("commits", [](Self& self) {
    nb::list commits;
    for (const CommitInfo& commit : Get([&] { return self->Commits(); })) {
      commits.append(nb::make_tuple(commit.id, commit.step, Bytes(commit.tag)));
    }
    return commits;
  });
  tiered.def("rollback", [](Self& self, uint64_t id) { Run([&] { return self->Rollback(id); }); });
  tiered.def("save", [](Self& self, const nb::bytes& folder, bool delta, const nb::bytes& run_id) {
    Run([&, path = Text(folder), run = Text(run_id)] { return self->Save(path, {delta, run}); });
  });
  tiered.def("load", [](Self& self, const nb::bytes& folder, bool state, uint64_t version) {
    Run([&, path = Text(folder)] { return self->Load(path, {state, version}); });
  });
  tiered.def(
      "publish",
      [](Self& self, const nb::bytes& root, std::optional<std::string> dtype, int keep, bool full,
         const nb::bytes& run_id, const nb::bytes& dense,
         const std::vector<std::string>& model_tables) {
        const std::string path = Text(root), run = Text(run_id);
        PublishOptions options{{}, keep, full, run, {dense.c_str(), dense.size()}, model_tables};
        if (dtype) options.dtype = Get([&] { return DTypeNamed(*dtype); });
        return Get([&] { return self->Publish(path, options); });
      },
      nb::arg("root"), nb::arg("dtype").none(), nb::arg("keep"), nb::arg("full"), nb::arg("run_id"),
      nb::arg("dense"), nb::arg("model_tables"));
  tiered.def("loaded_version",
             [](Self& self) { return Get([&] { return self->LoadedVersion(); }); });
  tiered.def("close", [](Self& self, bool commit) { Run([&] { return self->Close({commit}); }); });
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
  nb::class_<Stats>(module, "Stats")
      .def("json", [](Stats& self) { return Bytes(ToJson(self)); })
      .def("prometheus", [](Stats& self) {
        return Bytes(ToPrometheus({&self, 1}));
      });
}

void BindFunctions(nb::module_& module) {
  module.def("version", [] { return std::string(Version()); });
  module.def("set_log_pipe", SetLogPipe);
  module.def("format_config", [](const nb::bytes& source, bool is_path) {
    return Bytes(FormatConfig(Get([&, text = Text(source)] { return ReadConfig(text, is_path); })));
  });
  module.def("open", [](const nb::bytes& source, bool is_path) {
    return TableHandle(new embertier_table(Open<Table>(source, is_path)));
  });
  module.def("open_collection", [](const nb::bytes& source, bool is_path) {
    return CollectionHandle(new embertier_collection(Open<Collection>(source, is_path)));
  });
  module.def("shard_of", [](const Ints& keys, int shards) {
    std::vector<int64_t> owners(keys.size());
    Run([&] {
      for (size_t i = 0; i < owners.size(); ++i) owners[i] = ShardOf(keys.data()[i], shards);
      return absl::OkStatus();
    });
    return ToNumpy(std::move(owners));
  });
  module.def(
      "route",
      [](const Ints& keys, int shards, const Ints& tables, const Ints& sizes) {
        const std::array<int64_t, 1> one_table = {0}, all = {std::ssize(Span(keys))};
        Routes routes = Get([&] {
          return tables.is_valid() ? Route(Span(keys), shards, Span(tables), Span(sizes))
                                   : Route(Span(keys), shards, one_table, all);
        });
        return nb::make_tuple(ToNumpy(std::move(routes.distinct)),
                              ToNumpy(std::move(routes.inverse)),
                              ToNumpy(std::move(routes.counts)));
      },
      nb::arg("keys"), nb::arg("shards"), nb::arg("tables") = nb::none(),
      nb::arg("sizes") = nb::none());
}

void Bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // A table may stay open until the process ends.
  InstallHooks();
  BindResults(module);
  nb::class_<TableHandle> table(module, "Table");
  BindReads(table);
  BindWrites(table);
  BindTiered(table);
  nb::class_<CollectionHandle> collection(module, "Collection");
  BindCollection(collection);
  BindTiered(collection);
  BindFunctions(module);
  BindMirrors(module);
  BindTextIds(module);
}

}  // namespace
}  // namespace embertier::python

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_native, module) { embertier::python::Bind(module); }
