// Matches a config's tables with those that its home has.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_ROSTER_H_
#define EMBERTIER_ENGINE_CHECKPOINT_ROSTER_H_

#include <string_view>
#include <vector>

#include "engine/checkpoint/catalog.h"
#include "engine/table_state.h"

namespace embertier {

// A plain table's home has its state as it is, and one for several has a Catalog of them. The
// caller keeps writers away, but for Follow.
class Roster {
 public:
  // The referents outlive it.
  Roster(const Config& config, Tables tables, bool has_catalog)
      : config_(config), tables_(tables), has_catalog_(has_catalog) {}

  bool has_catalog() const { return has_catalog_; }

  // Gives each table its stored state, and an id. With `opening`, logs what differs from the
  // config.
  absl::Status Adopt(const HomeState& stored, bool opening);
  // The same for the new ones of `grown`, which starts with the earlier tables.
  absl::Status Add(Tables grown);
  // For a reader whose writer goes on: takes the steps, sizes and any versions, or with `notes` all
  // the state.
  absl::Status Follow(const HomeState& stored, bool notes);
  HomeState Stored() const;

  // Whether the last Adopt or Add gave out an id that the home does not know.
  bool has_new_tables() const { return has_new_tables_; }
  // The config's tables in its order, and then the others.
  std::vector<StoredTable> stored_tables() const;
  // The stored tables that the config lacks.
  std::vector<Catalog::Entry>& others() { return others_; }

 private:
  absl::StatusOr<TableId> NewId(std::vector<bool>& taken);
  // `stored` is the entry with the table's name, if there is one.
  absl::Status Enrol(TableState& table, Catalog::Entry* stored, std::vector<bool>& taken,
                     bool opening);

  const Config& config_;
  Tables tables_;
  bool has_catalog_;
  std::vector<Catalog::Entry> own_;  // Beside `tables_`, without their state.
  std::vector<Catalog::Entry> others_;
  uint32_t next_id_ = 0;
  bool has_new_tables_ = false;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_ROSTER_H_
