// How a C function runs, and the bodies of those that tables and collections both have.
#ifndef EMBERTIER_API_C_CALLS_H_
#define EMBERTIER_API_C_CALLS_H_

#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api/c/arguments.h"
#include "api/c/handle.h"
#include "base/dtype_named.h"
#include "base/status.h"

struct embertier_error {
  int code = EMBERTIER_UNKNOWN;
  std::string message;
  std::optional<std::vector<uint8_t>> applied;
};

struct embertier_pending_prefetch {
  std::shared_ptr<void> owner;  // First, so that it is destroyed last.
  std::shared_ptr<embertier::PendingPrefetch> prefetch;
};

struct embertier_commit_list {
  std::vector<embertier::CommitInfo> commits;
};

namespace embertier::c {

// The one error that needs no allocation: its message fits inside the string.
inline embertier_error* OutOfMemory() {
  static embertier_error error{.code = EMBERTIER_RESOURCE_EXHAUSTED, .message = "out of memory"};
  return &error;
}

inline embertier_error* NewError(const absl::Status& status) {
  return new embertier_error{.code = static_cast<int>(status.code()),
                             .message = std::string(status.message()),
                             .applied = AppliedMask(status)};
}

// Call inside a catch block.
inline embertier_error* CaughtError() noexcept {
  try {
    try {
      throw;
    } catch (const std::bad_alloc&) {
      return OutOfMemory();
    } catch (const std::exception& exception) {
      return NewError(absl::InternalError(exception.what()));
    } catch (...) {
      return NewError(absl::InternalError("a callback threw an exception"));
    }
  } catch (...) {
    return OutOfMemory();
  }
}

// Every function that can fail runs inside this, so that no exception reaches C.
template <typename Body>
embertier_error* Guarded(const Body& body) noexcept {
  try {
    CArguments check;
    const absl::Status status = body(check);
    return status.ok() ? nullptr : NewError(status);
  } catch (...) {
    return CaughtError();
  }
}

// The same, and `body` also gets the handle's Table or Collection.
template <typename Handle, typename Body>
embertier_error* With(const Handle* handle, const Body& body) noexcept {
  return Guarded([&](CArguments& check) {
    check.Need(Handle::kName, handle);
    return handle == nullptr ? check.status() : body(*handle->target, check);
  });
}

inline char* NewText(const std::string& text) {
  char* copy = new char[text.size() + 1];
  std::memcpy(copy, text.c_str(), text.size() + 1);
  return copy;
}

inline const char* OrEmpty(const char* text) { return text == nullptr ? "" : text; }

template <typename T>
void GiveIfWanted(T* result, T value) {
  if (result != nullptr) *result = value;
}

template <typename Handle, typename ReadConfig>
embertier_error* Open(const char* name, const char* source, const embertier_open_options* options,
                      Handle** handle, const ReadConfig& read) {
  return Guarded([&](CArguments& check) -> absl::Status {
    check.Need(name, source);
    check.Result(Handle::kName, handle);
    const auto given = check.Struct("options", options);
    if (given.shard_count == 0 && given.shard_rank != 0) {
      check.Refuse("shard_rank is set without shard_count");
    }
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(Config config, read(source));
    if (given.shard_count != 0)
      config.shard = {given.shard_rank, given.shard_count, config.shard.by};
    if (given.interrupted != nullptr) {
      config.interrupted = [given] { return given.interrupted(given.interrupted_context); };
    }
    ASSIGN_OR_RETURN(auto opened, Handle::Target::Open(config));
    *handle = new Handle(std::move(opened));
    return absl::OkStatus();
  });
}

template <typename Handle>
embertier_error* Close(Handle* handle, bool commit) {
  return With(handle, [&](auto& self, CArguments&) { return self.Close({.commit = commit}); });
}

template <typename Handle>
embertier_error* ConfigToml(const Handle* handle, char** toml) {
  return With(handle, [&](auto& self, CArguments& check) -> absl::Status {
    check.Result("toml", toml);
    RETURN_IF_ERROR(check.status());
    *toml = NewText(FormatConfig(self.config()));
    return absl::OkStatus();
  });
}

template <typename Handle>
embertier_error* StatsJson(Handle* handle, char** json) {
  return With(handle, [&](auto& self, CArguments& check) -> absl::Status {
    check.Result("json", json);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(const Stats stats, self.GetStats());
    *json = NewText(ToJson(stats));
    return absl::OkStatus();
  });
}

template <typename Handle>
embertier_error* StatsPrometheus(const char* name, Handle* const* first, size_t count,
                                 char** text) {
  return Guarded([&](CArguments& check) -> absl::Status {
    check.Result("text", text);
    const auto handles = check.Array(name, first, count);
    const std::string one = absl::StrCat("one of the ", name);
    for (const Handle* handle : handles) check.Need(one.c_str(), handle);
    RETURN_IF_ERROR(check.status());
    std::vector<Stats> stats;
    for (const Handle* handle : handles) {
      ASSIGN_OR_RETURN(stats.emplace_back(), handle->target->GetStats());
    }
    *text = NewText(ToPrometheus(stats));
    return absl::OkStatus();
  });
}

template <typename Handle>
embertier_error* Flush(Handle* handle) {
  return With(handle, [](auto& self, CArguments&) { return self.Flush(); });
}

template <typename Handle>
embertier_error* Commit(Handle* handle, const char* tag, uint64_t* id) {
  return With(handle, [&](auto& self, CArguments&) -> absl::Status {
    ASSIGN_OR_RETURN(const uint64_t made, self.Commit(OrEmpty(tag)));
    GiveIfWanted(id, made);
    return absl::OkStatus();
  });
}

template <typename Handle>
embertier_error* Rollback(Handle* handle, uint64_t id) {
  return With(handle, [&](auto& self, CArguments&) { return self.Rollback(id); });
}

template <typename Handle>
embertier_error* Commits(Handle* handle, embertier_commit_list** list) {
  return With(handle, [&](auto& self, CArguments& check) -> absl::Status {
    check.Result("list", list);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(auto commits, self.Commits());
    *list = new embertier_commit_list{std::move(commits)};
    return absl::OkStatus();
  });
}

template <typename Handle>
embertier_error* Save(Handle* handle, const char* folder, const embertier_save_options* options) {
  return With(handle, [&](auto& self, CArguments& check) -> absl::Status {
    check.Need("folder", folder);
    const auto given = check.Struct("options", options);
    RETURN_IF_ERROR(check.status());
    return self.Save(folder, {.delta = given.delta != 0, .run_id = OrEmpty(given.run_id)});
  });
}

template <typename Handle>
embertier_error* Load(Handle* handle, const char* folder, const embertier_load_options* options) {
  return With(handle, [&](auto& self, CArguments& check) -> absl::Status {
    check.Need("folder", folder);
    const auto given = check.Struct("options", options);
    RETURN_IF_ERROR(check.status());
    return self.Load(folder, {.state = given.without_state == 0, .version = given.version});
  });
}

template <typename Handle>
embertier_error* Publish(Handle* handle, const char* root, const embertier_publish_options* options,
                         uint64_t* version) {
  return With(handle, [&](auto& self, CArguments& check) -> absl::Status {
    check.Need("root", root);
    const auto given = check.Struct("options", options);
    const auto dense =
        check.Array("dense", static_cast<const char*>(given.dense), given.dense_count);
    std::vector<std::string> names;
    for (const char* name :
         check.Array("model_tables", given.model_tables, given.model_tables_count)) {
      check.Need("a name in model_tables", name);
      names.emplace_back(OrEmpty(name));
    }
    PublishOptions wanted{.full = given.full != 0,
                          .run_id = OrEmpty(given.run_id),
                          .dense = {dense.data(), dense.size()},
                          .model_tables = names};
    if (given.keep != 0) wanted.keep = static_cast<int>(std::min<size_t>(given.keep, INT32_MAX));
    RETURN_IF_ERROR(check.status());
    if (given.dtype != nullptr) {
      ASSIGN_OR_RETURN(wanted.dtype, DTypeNamed(given.dtype));
    }
    ASSIGN_OR_RETURN(const uint64_t made, self.Publish(root, wanted));
    GiveIfWanted(version, made);
    return absl::OkStatus();
  });
}

template <typename Handle>
embertier_error* LoadedVersion(Handle* handle, uint64_t* version) {
  return With(handle, [&](auto& self, CArguments& check) -> absl::Status {
    check.Need("version", version);
    RETURN_IF_ERROR(check.status());
    ASSIGN_OR_RETURN(*version, self.LoadedVersion());
    return absl::OkStatus();
  });
}

}  // namespace embertier::c

#endif  // EMBERTIER_API_C_CALLS_H_
