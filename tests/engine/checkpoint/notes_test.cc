// What a home keeps for the engine, and the bound on it.
#include "engine/checkpoint/notes.h"

#include "engine/checkpoint/change_log.h"
#include "tests/support/allocations.h"
#include "tests/support/layouts.h"
#include "tests/support/warnings.h"

namespace embertier::test {
namespace {

class ChangeLogTest : public testing::Test {
 protected:
  ChangeLogTest() {
    log_.BeginSave(UINT64_MAX);
    log_.FinishSave({7});
  }
  std::string Stored() const { return WriteNotes({.changes = log_.Store()}); }

  RowCount count_;
  ChangeLog log_{count_};
};

TEST_F(ChangeLogTest, StoresErasedKeysButNotWrittenOnes) {
  const size_t empty = Stored().size();
  log_.NoteWritten(Range(0, 1000));
  log_.NoteErased(Range(1, 2));
  const std::string bytes = Stored();
  EXPECT_EQ(bytes.size(), empty + 2 * sizeof(Key));

  ChangeLog restored(count_);
  restored.Restore(Value(ReadNotes(bytes)).changes);
  EXPECT_EQ(restored.changes().erased, Range(1, 2));
  EXPECT_FALSE(restored.changes().written);
  EXPECT_EQ(restored.changes().since, log_.epoch());
  for (size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_TRUE(Fails(ReadNotes(bytes.substr(0, size)), Code::kDataLoss)) << size;
  }
}

TEST_F(ChangeLogTest, KeepsTheErasedKeysOfHalfTheTableAndNoMore) {
  const size_t empty = Stored().size();
  const uint64_t half = ChangeLog::kFewestErasedKept + 1000;
  count_.TryAdd(2 * half);
  count_.Remove(half);
  log_.NoteErased(Range(0, half));
  EXPECT_EQ(log_.lineage().gap, Gap::kNone);
  log_.NoteErased(Range(-1, 1));
  EXPECT_EQ(log_.lineage().gap, Gap::kOverflow);
  EXPECT_EQ(Stored().size(), empty);
}

TEST_F(ChangeLogTest, ALackOfMemoryLeavesAGapAndNoWrongDelta) {
  const std::vector<Key> keys = Range(0, 1000);
  {
    const FailingAllocation failing(0);
    log_.NoteErased(keys);
  }
  EXPECT_EQ(log_.lineage().gap, Gap::kOverflow);
}

TEST(NotesTest, Version1IsRead) {
  const uint32_t words[] = {5, 0, 9, 0, 1, 3, 2, 1, 1, 0, 1, 0, 77, 0, 42, 0};
  std::string bytes(reinterpret_cast<const char*>(words), sizeof(words));
  const Notes notes = Value(ReadNotes(bytes));
  EXPECT_EQ(notes.accumulations, 5U);
  EXPECT_EQ(notes.initial_rows, 9U);
  EXPECT_EQ(notes.changes.epoch, 3U);
  EXPECT_EQ(notes.changes.since, 2U);
  EXPECT_TRUE(notes.changes.modified);
  EXPECT_EQ(notes.changes.parent, std::vector<uint64_t>{77});
  EXPECT_EQ(notes.changes.erased, std::vector<Key>{42});
  EXPECT_FALSE(notes.origin);
  bytes[16] = 3;
  EXPECT_TRUE(Fails(ReadNotes(bytes), Code::kFailedPrecondition, "version 3"));
}

class StoredNotesTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(StoredNotesTest, Layouts{"host_ssd"});

TEST_P(StoredNotesTest, EndlessChurnEndsTheDeltasUntilAFullSave) {
  constexpr size_t kBatch = 50'000;
  const Config config = MakeConfig(1, 2 * kBatch);
  auto table = Open(config);
  ASSERT_OK(table->Save(folder() / "full"));
  const std::vector<float> rows(kBatch, 1);
  for (uint64_t first = 0; first <= ChangeLog::kFewestErasedKept; first += kBatch) {
    const std::vector<Key> keys = Range(static_cast<Key>(first), kBatch);
    ASSERT_OK(table->Upsert(keys, rows));
    ASSERT_OK(table->Erase(keys));
  }
  ASSERT_OK(table->Close());
  table = Open(config);
  EXPECT_TRUE(Fails(table->Save(folder() / "delta", {.delta = true}), Code::kFailedPrecondition,
                    "save a full snapshot"));
  ASSERT_OK(table->Save(folder() / "full"));
  EXPECT_OK(table->Save(folder() / "delta", {.delta = true}));
  EXPECT_OK(table->Close());
}

TEST_P(StoredNotesTest, AnotherTablesDirectoryIsNamedWithBothSeeds) {
  Config config = MakeConfig(1, 32, "users");
  config.initializer = {};
  auto table = Open(config);
  ASSERT_OK(table->SetStep(1));
  ASSERT_OK(table->Close());
  const Warnings warnings;
  ASSERT_OK(Open(config)->Close());
  EXPECT_EQ(warnings.text(), "");
  config.name = "items";
  config.seed = 8;
  ASSERT_OK(Open(config)->Close());
  EXPECT_TRUE(warnings.Has("\"items\" (seed 8)")) << warnings.text();
  EXPECT_TRUE(warnings.Has("\"users\" (seed 7)"));
}

}  // namespace
}  // namespace embertier::test
