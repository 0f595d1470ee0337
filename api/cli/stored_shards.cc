#include "api/cli/stored_shards.h"

#include <algorithm>

#include "api/cli/terminal.h"
#include "base/status.h"
#include "engine/probe.h"
#include "tiers/ssd/directory.h"

namespace embertier::cli {
namespace {

// Commits that were made together agree in tag and step, and in id until a crash or a rollback. A
// tag may be reused, and a table that is only upserted to stays at step 0, so it takes two of the
// three, or a tag that the user has `named`.
std::optional<CommitInfo> Counterpart(const CommitInfo& commit, const StoredShard& own,
                                      const StoredShard& other, bool named) {
  if (std::ranges::count(other.commits, commit) > 0) return commit;
  const auto only_one = [&](bool any_step) -> std::optional<CommitInfo> {
    const auto alike = [&](const CommitInfo& each) {
      return each.tag == commit.tag && (any_step || each.step == commit.step);
    };
    if (std::ranges::count_if(own.commits, alike) != 1 ||
        std::ranges::count_if(other.commits, alike) != 1) {
      return std::nullopt;
    }
    return *std::ranges::find_if(other.commits, alike);
  };
  if (commit.tag.empty()) return commit.step > 0 ? only_one(/*any_step=*/false) : std::nullopt;
  const std::optional<CommitInfo> tagged = only_one(/*any_step=*/true);
  return tagged && (named || tagged->id == commit.id) ? tagged : only_one(/*any_step=*/false);
}

std::optional<std::vector<CommitInfo>> Counterparts(const CommitInfo& commit,
                                                    const StoredShard& own,
                                                    const std::vector<StoredShard>& shards,
                                                    bool named) {
  std::vector<CommitInfo> all;
  for (const StoredShard& shard : shards) {
    const auto found = shard.status.ok() ? Counterpart(commit, own, shard, named) : CommitInfo();
    if (!found) return std::nullopt;
    all.push_back(*found);
  }
  return all;
}

absl::Status NoneInCommon(const std::vector<StoredShard>& shards,
                          const std::optional<std::string>& wanted) {
  std::string text = wanted ? absl::StrCat("no commit \"", Printable(*wanted), "\"") : "no commit";
  if (shards.size() > 1) {
    text += " is one instant of all shards";
    if (!wanted)
      text +=
          "; to take them as they are, commit each under one new tag, and give that as --commit";
  } else {
    text += " can be read";
  }
  for (const StoredShard& shard : shards) {
    absl::StrAppend(&text, "\n  ", shard.folder, " has", shard.commits.empty() ? " none" : "");
    for (const CommitInfo& commit : shard.commits) absl::StrAppend(&text, " ", Describe(commit));
  }
  return absl::FailedPreconditionError(text);
}

}  // namespace

absl::StatusOr<std::vector<StoredShard>> ListShards(const Config& config, DamageList& damage) {
  ASSIGN_OR_RETURN(const int count, StoredShardCount(*config.ssd));
  std::vector<StoredShard> shards(count, {StoreSpecOf(config)});
  for (int rank = 0; rank < count; ++rank) {
    StoredShard& shard = shards[rank];
    shard.spec.shard = {rank, count};
    shard.folder = ssd::Directory::PathFor(*config.ssd, shard.spec.shard);
    auto commits = StoredCommits(*config.ssd, shard.spec, damage.sink());
    if (!commits.ok() && !IsDamage(commits.status())) return commits.status();
    shard.status = commits.status();
    shard.commits = std::move(commits).value_or(std::vector<CommitInfo>());
  }
  return shards;
}

Parameter CommitFlag() {
  return {"--commit", "The commit to read, by its tag or id; by default the newest"};
}

absl::StatusOr<std::vector<CommitInfo>> CommonCommit(const std::vector<StoredShard>& shards,
                                                     const std::optional<std::string>& wanted) {
  const auto first =
      std::ranges::find_if(shards, [](const auto& each) { return each.status.ok(); });
  if (first == shards.end()) return shards.front().status;
  const bool by_tag = wanted && std::ranges::any_of(shards, [&](const StoredShard& shard) {
                        return std::ranges::count(shard.commits, *wanted, &CommitInfo::tag) > 0;
                      });
  for (size_t i = first->commits.size(); i-- > 0;) {
    const CommitInfo& commit = first->commits[i];
    if (wanted && *wanted != (by_tag ? commit.tag : absl::StrCat(commit.id))) continue;
    if (auto all = Counterparts(commit, *first, shards, by_tag)) return *std::move(all);
  }
  return NoneInCommon(shards, wanted);
}

std::string Describe(const CommitInfo& commit) {
  const std::string tag = commit.tag.empty() ? "" : "\"" + Printable(commit.tag) + "\", ";
  return absl::StrCat(commit.id, " (", tag, "step ", commit.step, ")");
}

}  // namespace embertier::cli
