#include "engine/snapshot/manifest.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/file.h"
#include "base/log.h"
#include "base/names.h"
#include "base/paths.h"
#include "base/status.h"

namespace embertier::snapshot {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kFormat = "embertier-snapshot";
// These keep every size and sum far from overflow.
constexpr uint64_t kMaxPartRows = uint64_t{1} << 32;
constexpr uint64_t kMaxErased = uint64_t{1} << 40;
constexpr uint64_t kMaxShards = uint64_t{1} << 20;
// The first member with this name holds the checksum of the text, taken with zeros in its place.
constexpr std::string_view kChecksumLead = R"("checksum": ")";
constexpr size_t kHexDigits = 16;
constexpr uint64_t kChainBits = ~uint64_t{UINT32_MAX};

template <typename Optimizer, typename Visit>
void ForEachOptimizerSetting(Optimizer& optimizer, const Visit& visit) {
  visit("lr", optimizer.lr);
  visit("eps", optimizer.eps);
  visit("weight_decay", optimizer.weight_decay);
  visit("initial_accumulator", optimizer.initial_accumulator);
  visit("momentum", optimizer.momentum);
  visit("beta1", optimizer.beta1);
  visit("beta2", optimizer.beta2);
  visit("l1", optimizer.l1);
  visit("l2", optimizer.l2);
  visit("beta", optimizer.beta);
}

template <typename Initializer, typename Visit>
void ForEachInitializerSetting(Initializer& initializer, const Visit& visit) {
  visit("value", initializer.value);
  visit("low", initializer.low);
  visit("high", initializer.high);
  visit("mean", initializer.mean);
  visit("stddev", initializer.stddev);
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json ShareToJson(const Share& share, const std::vector<std::string>& tensors) {
  Json json;
  json["rank"] = share.rank;
  json["id"] = Hex(share.id);
  json["step"] = share.step;
  if (share.save != 0) json["save"] = Hex(share.save);
  if (share.time_ms != 0) json["time_ms"] = share.time_ms;
  json["parts"] = Json::array();
  for (const Part& part : share.parts) {
    Json& each = json["parts"].emplace_back();
    each["file"] = part.file;
    each["rows"] = part.rows;
    each["erased"] = part.erased;
    for (size_t i = 0; i < tensors.size(); ++i) each["xxh3"][tensors[i]] = Hex(part.checksums[i]);
  }
  return json;
}

// Reads members, and remembers the first that is missing or wrong.
class Fields {
 public:
  const std::string& fault() const { return fault_; }
  void Require(bool condition, std::string_view name) {
    if (!condition && fault_.empty()) fault_ = name;
  }

  static const Json& Member(const Json& object, const std::string& name) {
    static const auto* const absent = new Json;
    const auto found = object.find(name);
    return found == object.end() ? *absent : *found;
  }
  uint64_t Count(const Json& object, const char* name, uint64_t low, uint64_t high) {
    const Json& json = Member(object, name);
    const uint64_t value = json.is_number_unsigned() ? json.get<uint64_t>() : low;
    Require(json.is_number_unsigned() && value >= low && value <= high, name);
    return std::clamp(value, low, high);
  }
  int64_t Step(const Json& object) { return Count(object, "step", 0, INT64_MAX); }
  std::string Text(const Json& json, std::string_view name) {
    Require(json.is_string(), name);
    return json.is_string() ? json.get<std::string>() : "";
  }
  uint64_t HexValue(const Json& json, std::string_view name) {
    const std::optional<uint64_t> value = FromHex(Text(json, name));
    Require(value.has_value(), name);
    return value.value_or(0);
  }
  template <typename Enum>
  Enum Named(const Json& json, std::string_view name) {
    const std::optional<Enum> value = FromName<Enum>(Text(json, name));
    Require(value.has_value(), name);
    return value.value_or(Enum{});
  }
  const Json::array_t& List(const Json& object, const char* name, size_t max_size) {
    static const auto* const none = new Json::array_t;
    const Json& json = Member(object, name);
    const bool good = json.is_array() && json.size() <= max_size;
    Require(good, name);
    return good ? json.get_ref<const Json::array_t&>() : *none;
  }

 private:
  std::string fault_;
};

Schema ParseSchema(Fields& fields, const Json& root) {
  Schema schema;
  schema.dim = fields.Count(root, "dim", 1, kMaxDim);
  schema.dtype = fields.Named<DType>(Fields::Member(root, "dtype"), "dtype");
  schema.delta = root.contains("parent");
  std::set<std::string> names;
  size_t offset = 0;
  for (const Json& json : fields.List(root, "slots", kMaxSlots)) {
    const Slot slot{fields.Text(Fields::Member(json, "name"), "slots"), offset,
                    fields.Count(json, "width", 1, schema.dim)};
    fields.Require(names.insert(slot.name).second, "slots");
    offset += slot.width;
    schema.slots.push_back(slot);
  }
  return schema;
}

void ParseSettings(Fields& fields, const Json& root, Manifest& manifest) {
  const auto reader = [&fields](const Json& object) {
    return [&fields, &object](const char* name, auto& setting) {
      const Json& json = Fields::Member(object, name);
      fields.Require(json.is_null() || json.is_number(), name);
      if (json.is_number()) setting = json.get<double>();
    };
  };
  const Json& optimizer = Fields::Member(root, "optimizer");
  manifest.optimizer.kind =
      fields.Named<OptimizerKind>(Fields::Member(optimizer, "kind"), "optimizer");
  ForEachOptimizerSetting(manifest.optimizer, reader(optimizer));
  manifest.optimizer.eps_inside_sqrt = Fields::Member(optimizer, "eps_inside_sqrt") == true;
  if (!root.contains("seed")) return;
  manifest.seed = fields.Count(root, "seed", 0, UINT64_MAX);
  const Json& initializer = Fields::Member(root, "initializer");
  manifest.initializer.kind =
      fields.Named<InitializerKind>(Fields::Member(initializer, "kind"), "initializer");
  ForEachInitializerSetting(manifest.initializer, reader(initializer));
}

// A part cannot lie outside the folder.
bool IsPartName(const std::string& name) {
  return name.ends_with(".safetensors") && name.size() < 256 &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") == std::string::npos;
}

void ParseShares(Fields& fields, const Json& root, Manifest& manifest) {
  const std::vector<std::string> tensors = TensorNames(manifest.schema);
  std::set<std::string> files;
  for (const Json& json : fields.List(root, "shares", manifest.shard_count)) {
    const int previous = manifest.shares.empty() ? -1 : manifest.shares.back().rank;
    Share& share = manifest.shares.emplace_back();
    share.rank = fields.Count(json, "rank", 0, manifest.shard_count - 1);
    share.id = fields.HexValue(Fields::Member(json, "id"), "id");
    share.step = fields.Step(json);
    if (json.contains("save")) share.save = fields.HexValue(json["save"], "save");
    if (json.contains("time_ms")) share.time_ms = fields.Count(json, "time_ms", 0, INT64_MAX);
    fields.Require(share.rank > previous && share.id != 0, "shares");
    for (const Json& each : fields.List(json, "parts", SIZE_MAX)) {
      if (!fields.fault().empty()) return;
      Part& part = share.parts.emplace_back();
      part.file = fields.Text(Fields::Member(each, "file"), "file");
      fields.Require(IsPartName(part.file) && files.insert(part.file).second, "file");
      part.rows = fields.Count(each, "rows", 0, kMaxPartRows);
      part.erased = fields.Count(each, "erased", 0, manifest.schema.delta ? kMaxErased : 0);
      const Json& checksums = Fields::Member(each, "xxh3");
      for (const std::string& tensor : tensors) {
        part.checksums.push_back(fields.HexValue(Fields::Member(checksums, tensor), "xxh3"));
      }
    }
  }
  fields.Require(!manifest.shares.empty(), "shares");
}

bool IsSealed(std::string_view text) {
  std::string sealed(text);
  Seal(sealed);
  return sealed == text && text.find(kChecksumLead) != std::string_view::npos;
}

// One flipped bit can make a known version read as a later one.
bool VersionIsDamaged(std::string_view text, uint64_t version) {
  const auto field = [](uint64_t number) { return absl::StrCat(R"("version": )", number); };
  for (uint64_t known = 1; known <= kVersion; ++known) {
    if (!std::has_single_bit(version ^ known)) continue;
    if (IsSealed(absl::StrReplaceAll(Absl(text), {{field(version), field(known)}}))) return true;
  }
  return false;
}

}  // namespace

bool Matches(const Identity& a, const Identity& b) {
  if (a.size() != b.size()) return false;
  bool any = false;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == 0 || b[i] == 0) continue;
    if (a[i] != b[i]) return false;
    any = true;
  }
  return any;
}

uint64_t NewShareId(const Identity& parent, int rank) {
  std::random_device random;
  const uint64_t inherited = parent.empty() ? 0 : parent[rank % parent.size()];
  for (;;) {
    const uint64_t id =
        (inherited != 0 ? inherited & kChainBits : uint64_t{random()} << 32) | random();
    if (id != 0 && id != inherited) return id;
  }
}

bool SameChain(const Identity& a, const Identity& b) {
  std::set<uint64_t> chains;
  for (const uint64_t id : a) {
    if (id != 0) chains.insert(id & kChainBits);
  }
  return std::ranges::any_of(
      b, [&](uint64_t id) { return id != 0 && chains.contains(id & kChainBits); });
}

std::string ShortName(const Identity& identity) {
  const auto known = std::find_if(identity.begin(), identity.end(), [](auto id) { return id; });
  return known == identity.end() ? "none" : Hex(*known);
}

RowLayout Schema::layout() const {
  const size_t state_dim = slots.empty() ? 0 : slots.back().offset + slots.back().width;
  return {static_cast<uint32_t>(dim), static_cast<uint32_t>(state_dim), dtype};
}

std::vector<std::string> TensorNames(const Schema& schema) {
  // Wider elements come first, so that every tensor is aligned.
  std::vector<std::string> names;
  if (schema.delta) names.emplace_back("erased");
  names.emplace_back("keys");
  names.emplace_back("steps");
  for (const Slot& slot : schema.slots) names.push_back("state." + slot.name);
  names.emplace_back("weights");
  return names;
}

Identity Manifest::identity() const {
  Identity ids(shard_count);
  for (const Share& share : shares) ids[share.rank] = share.id;
  return ids;
}

uint64_t Manifest::rows() const {
  uint64_t total = 0;
  for (const Share& share : shares) {
    for (const Part& part : share.parts) total += part.rows;
  }
  return total;
}

uint64_t Manifest::erased() const {
  uint64_t total = 0;
  for (const Share& share : shares) {
    for (const Part& part : share.parts) total += part.erased;
  }
  return total;
}

std::string FormatManifest(const Manifest& manifest) {
  const auto writer = [](Json& object) {
    return [&object](const char* name, std::optional<double> setting) {
      if (setting) object[name] = *setting;
    };
  };
  Json root;
  root["format"] = kFormat;
  root["version"] = manifest.placed_by_caller() || manifest.schema.dtype == DType::kInt8 ? 2 : 1;
  root["checksum"] = Hex(0);
  root["name"] = manifest.name;
  root["dim"] = manifest.schema.dim;
  root["dtype"] = NameOf(manifest.schema.dtype);
  root["slots"] = Json::array();
  for (const Slot& slot : manifest.schema.slots) {
    Json& each = root["slots"].emplace_back();
    each["name"] = slot.name;
    each["width"] = slot.width;
  }
  root["optimizer"]["kind"] = NameOf(manifest.optimizer.kind);
  root["optimizer"]["eps_inside_sqrt"] = manifest.optimizer.eps_inside_sqrt;
  ForEachOptimizerSetting(manifest.optimizer, writer(root["optimizer"]));
  if (manifest.seed) {
    root["seed"] = *manifest.seed;
    root["initializer"]["kind"] = NameOf(manifest.initializer.kind);
    ForEachInitializerSetting(manifest.initializer, writer(root["initializer"]));
  }
  root["step"] = manifest.step;
  root["accumulations"] = manifest.accumulations;
  root["rows"] = manifest.rows();
  root["erased"] = manifest.erased();
  for (const uint64_t id : manifest.parent) root["parent"].push_back(Hex(id));
  if (manifest.incomplete) root["incomplete"] = true;
  if (manifest.has_waiting) root["waiting"] = true;
  root["shard_count"] = manifest.shard_count;
  if (manifest.placed_by_caller()) root["shard_by"] = NameOf(manifest.shard_by);
  const std::vector<std::string> tensors = TensorNames(manifest.schema);
  for (const Share& share : manifest.shares) root["shares"].push_back(ShareToJson(share, tensors));
  std::string text = Dump(root, 1) + "\n";
  Seal(text);
  return text;
}

void Seal(std::string& text) {
  const size_t lead = text.find(kChecksumLead);
  if (lead == std::string::npos || text.size() < lead + kChecksumLead.size() + kHexDigits) return;
  const size_t at = lead + kChecksumLead.size();
  text.replace(at, kHexDigits, Hex(0));
  text.replace(at, kHexDigits, Hex(XXH3_64bits(text.data(), text.size())));
}

std::optional<std::string> MendOneBit(std::string text) {
  constexpr size_t kMostBytes = size_t{256} << 10;
  if (text.size() > kMostBytes) return std::nullopt;
  for (char& byte : text) {
    const char stored = byte;
    for (int bit = 0; bit < 8; ++bit) {
      byte = static_cast<char>(stored ^ 1 << bit);
      if (IsSealed(text)) return text;
    }
    byte = stored;
  }
  return std::nullopt;
}

absl::StatusOr<Manifest> ParseManifest(std::string_view text) {
  if (text.size() > kMaxManifestBytes) return absl::OutOfRangeError("too many parts are listed");
  const Json root = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!root.is_object()) return absl::DataLossError("damaged: not a JSON object");
  const bool ours = Fields::Member(root, "format") == kFormat;
  if (!ours && !root.contains("shares")) {
    return absl::FailedPreconditionError("not the manifest of an Embertier snapshot");
  }
  Fields fields;
  const uint64_t version = fields.Count(root, "version", 1, UINT64_MAX);
  if (version > kVersion && !VersionIsDamaged(text, version)) {
    return absl::FailedPreconditionError(absl::StrCat("the snapshot has format version ", version,
                                                      ", and this release reads up to ", kVersion,
                                                      "; upgrade Embertier"));
  }
  if (!IsSealed(text)) return absl::DataLossError("damaged or edited: its checksum does not match");
  fields.Require(ours, "format");

  Manifest manifest;
  manifest.name = fields.Text(Fields::Member(root, "name"), "name");
  manifest.schema = ParseSchema(fields, root);
  ParseSettings(fields, root, manifest);
  manifest.step = fields.Step(root);
  manifest.accumulations = fields.Count(root, "accumulations", 0, UINT64_MAX);
  if (manifest.schema.delta) {
    for (const Json& id : fields.List(root, "parent", kMaxShards)) {
      manifest.parent.push_back(fields.HexValue(id, "parent"));
    }
    fields.Require(!manifest.parent.empty(), "parent");
  }
  manifest.incomplete = Fields::Member(root, "incomplete") == true;
  manifest.has_waiting = Fields::Member(root, "waiting") == true;
  manifest.shard_count = fields.Count(root, "shard_count", 1, kMaxShards);
  if (root.contains("shard_by"))
    manifest.shard_by = fields.Named<ShardBy>(root["shard_by"], "shard_by");
  ParseShares(fields, root, manifest);
  fields.Count(root, "rows", manifest.rows(), manifest.rows());
  fields.Count(root, "erased", manifest.erased(), manifest.erased());
  if (!fields.fault().empty()) {
    return absl::DataLossError(
        absl::StrCat("damaged: \"", fields.fault(), "\" is missing or invalid"));
  }
  return manifest;
}

absl::StatusOr<Manifest> ReadManifestFile(const fs::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(file, kMaxManifestBytes));
  absl::StatusOr<Manifest> manifest = ParseManifest(text);
  if (!manifest.ok()) return Within(file.native(), manifest.status());
  return manifest;
}

absl::StatusOr<Manifest> ReadManifest(const fs::path& folder) {
  RETURN_IF_ERROR(CheckNotUrl(folder));
  const fs::path file = folder / kManifestFile;
  absl::StatusOr<Manifest> manifest = ReadManifestFile(file);
  if (absl::IsNotFound(manifest.status())) {
    std::error_code ignored;
    if (!fs::exists(folder, ignored)) {
      return absl::NotFoundError(absl::StrCat("there is no snapshot at ", folder.native()));
    }
    return absl::NotFoundError(absl::StrCat(
        file.native(), " is missing: the folder is not a snapshot, or a shard has not finished ",
        "saving into it"));
  }
  if (!manifest.ok()) return WithWayOut(manifest.status());
  if (std::cmp_not_equal(manifest->shares.size(), manifest->shard_count)) {
    return absl::DataLossError(absl::StrCat(file.native(), " lists ", manifest->shares.size(),
                                            " of ", manifest->shard_count, " shards"));
  }
  return manifest;
}

void WarnIfIncomplete(const fs::path& folder, const Manifest& manifest) {
  if (!manifest.incomplete) return;
  LogWarning(
      absl::StrCat(folder.native(), " was saved past damage, so rows may be missing or wrong"));
}

absl::Status WithWayOut(const absl::Status& status) {
  if (!absl::IsDataLoss(status) && !absl::IsNotFound(status)) return status;
  return {status.code(), absl::StrCat(status.message(), "; ", kWayOut)};
}

std::string JsonString(std::string_view text) { return Dump(std::string(text), -1); }

std::string Hex(uint64_t value) { return absl::StrCat(absl::Hex(value, absl::kZeroPad16)); }

std::optional<uint64_t> FromHex(std::string_view text) {
  if (text.size() != kHexDigits) return std::nullopt;
  uint64_t value = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.begin(), end, value, 16).ptr != end) return std::nullopt;
  return value;
}

}  // namespace embertier::snapshot
