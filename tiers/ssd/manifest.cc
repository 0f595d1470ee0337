#include "tiers/ssd/manifest.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/names.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {
namespace {

constexpr char kFormatPrefix[] = "embertier ssd format ";
constexpr uint64_t kPlainFormat = 1;
constexpr uint64_t kCollectionFormat = 2;
constexpr uint64_t kMaxCommitId = uint64_t{1} << 62;

}  // namespace

std::string EncodeManifest(const Manifest& manifest) {
  Encoder out(
      absl::StrCat(kFormatPrefix, manifest.collection ? kCollectionFormat : kPlainFormat, "\n"));
  out.Text(NameOf(manifest.engine));
  out.Number(manifest.shard.rank);
  out.Number(manifest.shard.count);
  if (!manifest.collection) {
    out.Text(manifest.layout);
    out.Text(manifest.weights_layout);
    out.Number(manifest.row_bytes);
  }
  out.Number(manifest.segment_bytes);
  out.Number(manifest.next_id);
  for (const CommitRecord& commit : manifest.commits) {
    out.Number(commit.info.id);
    out.Number(commit.info.step);
    out.Number(commit.rows);
    out.Text(commit.info.tag);
  }
  return std::move(out).Seal();
}

absl::StatusOr<Manifest> DecodeManifest(std::string bytes, const std::filesystem::path& path) {
  const size_t line_end = bytes.find('\n');
  absl::string_view line = absl::string_view(bytes).substr(0, line_end);
  uint64_t version = 0;
  if (line_end == std::string::npos || !absl::ConsumePrefix(&line, kFormatPrefix) ||
      !absl::SimpleAtoi(line, &version) || version == 0) {
    return Damaged(path, "it does not start with a format version");
  }
  if (version > kCollectionFormat) {
    if (MendSealed(bytes)) return Damaged(path, "its checksum is wrong");
    return absl::FailedPreconditionError(absl::StrCat(
        path.native(), " has format version ", version, ", and this release reads up to ",
        kCollectionFormat, "; use a newer Embertier"));
  }
  ASSIGN_OR_RETURN(Decoder in, Decoder::Unseal(bytes, path, line_end + 1));
  Manifest manifest = {.collection = version == kCollectionFormat};
  const std::optional<SsdEngine> engine = FromName<SsdEngine>(in.Text());
  if (!engine) return Damaged(path, "it names an unknown engine");
  manifest.engine = *engine;
  manifest.shard.rank = static_cast<int>(in.Number());
  manifest.shard.count = static_cast<int>(in.Number());
  if (!manifest.collection) {
    manifest.layout = in.Text();
    manifest.weights_layout = in.Text();
    manifest.row_bytes = in.Number();
  }
  manifest.segment_bytes = in.Number();
  manifest.next_id = in.Number();
  for (uint64_t last_id = 0; in.more();) {
    CommitRecord& commit = manifest.commits.emplace_back();
    commit.info.id = in.Number();
    commit.info.step = static_cast<int64_t>(in.Number());
    commit.rows = in.Number();
    commit.info.tag = in.Text();
    if (commit.info.id <= last_id || commit.info.id >= manifest.next_id) {
      return Damaged(path, "its commits are out of order");
    }
    last_id = commit.info.id;
  }
  if (!in.ok() || (manifest.row_bytes == 0 && !manifest.collection) ||
      manifest.row_bytes > kMaxRowBytes || manifest.next_id == 0 ||
      manifest.next_id > kMaxCommitId) {
    return Damaged(path, "a field is missing or out of range");
  }
  return manifest;
}

}  // namespace embertier::ssd
