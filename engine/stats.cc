// Stats as JSON and as Prometheus text.
#include "embertier/stats.h"

#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace embertier {
namespace {

using Json = nlohmann::ordered_json;

struct TierField {
  const char* name;
  uint64_t TierStats::*value;
  bool counter;
  const char* help;
};

constexpr std::array<TierField, 12> kTierFields = {{
    {"hits", &TierStats::hits, true, "Keys that the tier answered."},
    {"misses", &TierStats::misses, true, "Keys that the tier did not have."},
    {"rows", &TierStats::rows, false, "Rows in the tier."},
    {"bytes", &TierStats::bytes, false, "Bytes that the tier uses."},
    {"capacity_rows", &TierStats::capacity_rows, false, "Rows that fit; 0 if unbounded."},
    {"dirty_rows", &TierStats::dirty_rows, false, "Rows that the tiers below do not have yet."},
    {"evictions", &TierStats::evictions, true, "Rows that left to make room."},
    {"bytes_read", &TierStats::bytes_read, true, "Bytes moved up, out of the tier."},
    {"bytes_written", &TierStats::bytes_written, true, "Bytes moved down, into the tier."},
    {"errors", &TierStats::errors, true, "Calls of the tier that failed."},
    {"compactions", &TierStats::compactions, true, "Compactions finished."},
    {"compaction_bytes", &TierStats::compaction_bytes, true, "Bytes that compaction wrote."},
}};

constexpr char kWaitingHelp[] = "Keys that have a count, and no row yet.";
constexpr char kAdmittedHelp[] = "Keys that waited, and got their row.";
constexpr char kExpiredHelp[] = "Rows that were erased for their age.";

struct TableField {
  const char* name;
  uint64_t TableStats::*value;
  const char* help;
};

constexpr std::array<TableField, 5> kTableCounters = {{
    {"keys_looked_up", &TableStats::keys_looked_up, "Keys that lookups asked for."},
    {"store_reads", &TableStats::store_reads, "Keys that no cache had."},
    {"nonfinite_gradients", &TableStats::nonfinite_gradients,
     "Rows updated with a NaN or an infinity."},
    {"keys_admitted", &TableStats::keys_admitted, kAdmittedHelp},
    {"keys_expired", &TableStats::keys_expired, kExpiredHelp},
}};

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json JsonOf(const Latency& latency) {
  return {
      {"count", latency.count}, {"p50", latency.p50}, {"p90", latency.p90}, {"p99", latency.p99}};
}

Json JsonOf(const std::optional<CheckpointStats>& checkpoint) {
  if (!checkpoint) return nullptr;
  return {{"step", checkpoint->step}, {"age_seconds", checkpoint->age_seconds}};
}

void AddVersion(Json& json, const std::string& name, const std::optional<VersionStats>& version) {
  json[name] = version ? Json(version->number) : Json();
  json[name + "_age_seconds"] = version ? Json(version->age_seconds) : Json();
}

// Their names are distinct. Looking each up first, as operator[] does, would take quadratic time.
Json JsonOf(const std::vector<TableStats>& tables) {
  Json::object_t by_name;
  by_name.reserve(tables.size());
  for (const TableStats& table : tables) {
    Json json = {{"rows", table.rows}, {"step", table.step}, {"keys_waiting", table.keys_waiting}};
    for (const TableField& field : kTableCounters) json[field.name] = table.*field.value;
    by_name.emplace_back(table.name, std::move(json));
  }
  return by_name;
}

// The format needs UTF-8, and three characters escaped.
std::string Label(const char* name, const std::string& value) {
  const auto valid = Json::parse(Dump(value)).get<std::string>();
  return absl::StrCat(name, "=\"",
                      absl::StrReplaceAll(valid, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
                      "\"");
}

// Writes one metric at a time, with the samples of all tables together as the format demands.
class Exposition {
 public:
  explicit Exposition(std::span<const Stats> tables) : tables_(tables) {
    // A scrape with two series alike is refused whole.
    std::map<std::string, int> seen;
    for (const Stats& table : tables) {
      std::string& labels = labels_.emplace_back(
          absl::StrCat(Label("table", table.name), ",shard=\"", table.shard, "\""));
      const int earlier = seen[labels]++;
      const std::string duplicate = earlier > 0 ? absl::StrCat(",duplicate=\"", earlier, "\"") : "";
      labels += duplicate;
      for (const TableStats& member : table.tables) {
        members_.emplace_back(
            &member, absl::StrCat(Label("collection", table.name), ",", Label("table", member.name),
                                  ",shard=\"", table.shard, "\"", duplicate));
      }
    }
  }

  template <typename Each>
  void ForTables(const std::string& name, const char* type, const char* help, Each each) {
    Begin(name, type, help);
    for (size_t i = 0; i < tables_.size(); ++i) each(tables_[i], labels_[i]);
  }

  template <typename T>
  void Totals(const std::string& name, const char* type, const char* help, T Stats::*field) {
    ForTables(name, type, help,
              [&](const Stats& table, const std::string& labels) { Sample(labels, table.*field); });
  }

  // The tables of collections have metrics of their own, so that no sum counts a row twice.
  template <typename T>
  void Members(const std::string& name, const char* type, const char* help, T TableStats::*field) {
    if (members_.empty()) return;
    Begin("table_" + name, type, help);
    for (const auto& [member, labels] : members_) Sample(labels, member->*field);
  }

  template <typename Each>
  void ForTiers(const std::string& name, const char* type, const char* help, Each each) {
    ForTables("tier_" + name, type, help, [&](const Stats& table, const std::string& labels) {
      for (const TierStats& tier : table.tiers) each(tier, labels + "," + Label("tier", tier.name));
    });
  }

  void Sample(const std::string& labels, const absl::AlphaNum& value, const char* suffix = "") {
    absl::StrAppend(&text_, name_, suffix, "{", labels, "} ", value, "\n");
  }

  void Latencies(const std::string& name, const char* help, Latency TierStats::*field) {
    ForTiers(name, "summary", help, [&](const TierStats& tier, const std::string& labels) {
      const Latency& latency = tier.*field;
      Sample(labels + ",quantile=\"0.5\"", latency.p50);
      Sample(labels + ",quantile=\"0.9\"", latency.p90);
      Sample(labels + ",quantile=\"0.99\"", latency.p99);
      Sample(labels, latency.count, "_count");
    });
  }

  void Checkpoints(const std::string& kind, std::optional<CheckpointStats> Stats::*field) {
    ForTables("last_" + kind + "_step", "gauge", ("The step of the last " + kind + ".").c_str(),
              [&](const Stats& table, const std::string& labels) {
                if (const auto& last = table.*field) Sample(labels, last->step);
              });
    ForTables("last_" + kind + "_age_seconds", "gauge",
              ("Time since the last " + kind + ".").c_str(),
              [&](const Stats& table, const std::string& labels) {
                if (const auto& last = table.*field)
                  Sample(labels, absl::StrFormat("%.3f", last->age_seconds));
              });
  }

  void Versions(const std::string& name, const std::string& which,
                std::optional<VersionStats> Stats::*field) {
    ForTables(name, "gauge", ("The last version that was " + which + ".").c_str(),
              [&](const Stats& table, const std::string& labels) {
                if (const auto& version = table.*field) Sample(labels, version->number);
              });
    ForTables(name + "_age_seconds", "gauge", "Time since that version was published.",
              [&](const Stats& table, const std::string& labels) {
                if (const auto& version = table.*field)
                  Sample(labels, absl::StrFormat("%.3f", version->age_seconds));
              });
  }

  const std::string& text() const { return text_; }

 private:
  void Begin(const std::string& name, const char* type, const char* help) {
    name_ = "embertier_" + name;
    absl::StrAppend(&text_, "# HELP ", name_, " ", help, "\n# TYPE ", name_, " ", type, "\n");
  }

  std::span<const Stats> tables_;
  std::vector<std::string> labels_;                                 // Of each table.
  std::vector<std::pair<const TableStats*, std::string>> members_;  // With their labels.
  std::string name_;
  std::string text_;
};

}  // namespace

std::string ToJson(const Stats& stats) {
  Json tiers = Json::object();
  for (const TierStats& tier : stats.tiers) {
    Json& json = tiers[tier.name];
    json["detail"] = tier.detail;
    for (const TierField& field : kTierFields) json[field.name] = tier.*field.value;
    json["read_latency"] = JsonOf(tier.read_latency);
    json["write_latency"] = JsonOf(tier.write_latency);
  }
  Json json = {{"name", stats.name},
               {"shard", stats.shard},
               {"rows", stats.rows},
               {"step", stats.step},
               {"tiers", tiers},
               {"stall_seconds", stats.stall_seconds},
               {"last_commit", JsonOf(stats.last_commit)},
               {"last_save", JsonOf(stats.last_save)},
               {"nonfinite_gradients", stats.nonfinite_gradients},
               {"keys_waiting", stats.keys_waiting},
               {"keys_admitted", stats.keys_admitted},
               {"keys_expired", stats.keys_expired},
               {"outage_seconds", stats.outage_seconds}};
  AddVersion(json, "version", stats.version);
  AddVersion(json, "published_version", stats.published);
  json["load_failures"] = stats.load.failures;
  json["load_error"] = stats.load.error.empty() ? Json() : Json(stats.load.error);
  json["load_unfinished"] = stats.load.unfinished;
  if (!stats.tables.empty()) json["tables"] = JsonOf(stats.tables);
  return Dump(json);
}

std::string ToPrometheus(std::span<const Stats> tables) {
  Exposition out(tables);
  using Labels = const std::string&;
  out.Totals("rows", "gauge", "Rows in the table.", &Stats::rows);
  out.Totals("step", "gauge", "The table's step.", &Stats::step);
  out.ForTables("stall_seconds_total", "counter", "Time that callers waited.",
                [&](const Stats& table, Labels labels) {
                  for (const auto& [cause, seconds] : table.stall_seconds) {
                    out.Sample(labels + "," + Label("cause", cause),
                               absl::StrFormat("%.6f", seconds));
                  }
                });
  out.Checkpoints("commit", &Stats::last_commit);
  out.Checkpoints("save", &Stats::last_save);
  out.Versions("version", "loaded whole", &Stats::version);
  out.Versions("published_version", "published", &Stats::published);
  out.ForTables(
      "load_failures_total", "counter", "Loads that failed.",
      [&](const Stats& table, Labels labels) { out.Sample(labels, table.load.failures); });
  out.ForTables("load_unfinished", "gauge", "1 while a load has changed rows and not ended.",
                [&](const Stats& table, Labels labels) {
                  out.Sample(labels, table.load.unfinished ? 1 : 0);
                });
  out.Totals("nonfinite_gradients_total", "counter", "Rows updated with a NaN or an infinity.",
             &Stats::nonfinite_gradients);
  out.Totals("keys_waiting", "gauge", kWaitingHelp, &Stats::keys_waiting);
  out.Totals("keys_admitted_total", "counter", kAdmittedHelp, &Stats::keys_admitted);
  out.Totals("keys_expired_total", "counter", kExpiredHelp, &Stats::keys_expired);
  out.Totals("outage_seconds", "gauge",
             "How long a reader has gone without Redis; 0 if it answers.", &Stats::outage_seconds);
  for (const TierField& field : kTierFields) {
    out.ForTiers(
        absl::StrCat(field.name, field.counter ? "_total" : ""),
        field.counter ? "counter" : "gauge", field.help,
        [&](const TierStats& tier, Labels labels) { out.Sample(labels, tier.*field.value); });
  }
  out.Latencies("read_seconds", "Time for one batch of reads.", &TierStats::read_latency);
  out.Latencies("write_seconds", "Time for one batch of writes.", &TierStats::write_latency);
  out.Members("rows", "gauge", "Rows in a table of a collection.", &TableStats::rows);
  out.Members("step", "gauge", "The step of a table of a collection.", &TableStats::step);
  out.Members("keys_waiting", "gauge", kWaitingHelp, &TableStats::keys_waiting);
  for (const TableField& field : kTableCounters) {
    out.Members(absl::StrCat(field.name, "_total"), "counter", field.help, field.value);
  }
  return out.text();
}

}  // namespace embertier
