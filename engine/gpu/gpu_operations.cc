// The calls that read and write rows. Each readies its arrays, and hands Run the kernels to queue
// once every key has a place.
#include <algorithm>

#include "base/status.h"
#include "engine/gpu/gpu_class.h"
#include "kernels/convert_rows.h"

namespace embertier {

using gpu::Columns;
using gpu::Touch;
using Lease = gpu::WorkspacePool::Lease;

namespace {

// For an int8 table, `floats` floats from `rows` as it stores them. Otherwise null.
absl::StatusOr<const std::byte*> Quantized(gpu::Batch& batch, const TableState& table,
                                           const float* rows, size_t floats) {
  const RowLayout& layout = table.spec.layout;
  if (layout.dtype != DType::kInt8 || floats == 0) return nullptr;
  gpu::Workspace& work = batch.work;
  const size_t count = floats / layout.dim;
  const gpu::Quantize quantize{layout, rows, work.Take<std::byte>(count * layout.weight_bytes()),
                               work.Take<uint32_t>(1)};
  work.Fill(quantize.first_unfit, 0xff, sizeof(uint32_t));
  work.Launch(quantize, count);
  const uint32_t* const unfit = work.Fetched(quantize.first_unfit, 1);
  RETURN_IF_ERROR(work.Finish());
  if (*unfit >= count) return quantize.stored;
  const Key* const key = work.Fetched(batch.view.keys + *unfit, 1);
  RETURN_IF_ERROR(work.Finish());
  return table.Named(Unstorable(*key, layout.dtype));
}

}  // namespace

absl::Status GpuClass::Lookup(const Batch& request, std::span<float> rows,
                              const LookupOptions& options) {
  const Timed timed(commons_.read_latency);
  ASSIGN_OR_RETURN(const Lease work, Borrow(request));
  GpuCall call(tier_, *work, commons_.features, request,
               rows.empty() ? Touch::kNone : Touch::kLookup, work->Output(options.found, "found"));
  gpu::Batch& batch = call.batch;
  const TableState& table = *request.parts.front().table;  // The only one, if there are options.
  const RowLayout& layout = table.spec.layout;
  const int64_t step = table.step;
  float* out = call.Output(rows, "rows");
  float* state = work->Output(options.state, "state");
  const float* defaults = work->Input(options.defaults, "defaults");
  const uint32_t stride = options.defaults.size() > layout.dim ? layout.dim : 0;
  const Columns columns = batch.ColumnsOf({out, defaults});
  ASSIGN_OR_RETURN(const std::byte* const stored,
                   Quantized(batch, table, defaults, options.insert ? options.defaults.size() : 0));
  batch.view.creates = options.insert;
  absl::Status status = Run(call, [&] {
    if (options.insert) {
      batch.ElectWriters();
      work->Launch(gpu::Assign{.table = batch.table,
                               .batch = batch.view,
                               .layout = layout,
                               .rows = defaults,
                               .stored = stored,
                               .step = step,
                               .row_stride = stride,
                               .only_absent = true,
                               .wide = columns.wide},
                   batch.view.size, columns.lanes);
    }
    if (rows.empty()) return;
    const size_t groups = DivideRoundingUp<size_t>(batch.view.size, gpu::kRowsInFlight);
    batch.Launch(groups, columns.lanes, [&]<typename Features>(const Features& features) {
      return gpu::Gather<Features>{batch.table, batch.view, features, out,
                                   state,       defaults,   stride,   columns.wide};
    });
  });
  if (!status.ok() && !call.applied) return status;
  work->Deliver(options.state, state);
  work->Deliver(options.found, batch.view.found);
  status.Update(call.Deliver(rows, out));
  return status;
}

absl::Status GpuClass::LookupPooled(const Batch& request, std::span<float> pooled) {
  const Timed timed(commons_.read_latency);
  ASSIGN_OR_RETURN(const Lease work, Borrow(request));
  GpuCall call(tier_, *work, commons_.features, request, Touch::kLookup);
  gpu::Batch& batch = call.batch;
  float* out = call.Output(pooled, "pooled");
  const GpuCall::Pooling pooling = call.ScaleBags();
  const Columns columns = batch.ColumnsOf({out});
  RETURN_IF_ERROR(Run(call, [&] {
    batch.Launch(pooling.bags, columns.lanes, [&]<typename Features>(const Features& features) {
      return gpu::Pool<Features>{batch.table,    batch.view, features,    pooling.offsets,
                                 pooling.scales, out,        columns.wide};
    });
  }));
  return call.Deliver(pooled, out);
}

absl::Status GpuClass::Upsert(TableState& table, std::span<const Key> keys,
                              const GivenWeights& rows, const UpsertOptions& options,
                              int64_t step) {
  const Timed timed(commons_.write_latency);
  Part part{.table = &table, .keys = keys.size()};
  const Batch request{.bags = {keys}, .parts = {&part, 1}, .placement = options.placement};
  ASSIGN_OR_RETURN(const Lease work, Borrow(request));
  GpuCall call(tier_, *work, commons_.features, request, Touch::kWrite);
  gpu::Assign assign{.layout = table.spec.layout,
                     .rows = work->Input(rows.floats, "rows"),
                     .stored = work->Input(rows.stored, "rows"),
                     .state = work->Input(options.state, "state"),
                     .steps = work->Input(options.steps, "steps"),
                     .scores = work->Input(options.scores, "scores"),
                     .step = step,
                     .row_stride = table.spec.layout.dim};
  if (rows.stored.empty()) {
    ASSIGN_OR_RETURN(assign.stored, Quantized(call.batch, table, assign.rows, rows.floats.size()));
  }
  const Columns columns = call.batch.ColumnsOf({assign.rows});
  assign.wide = columns.wide;
  call.batch.view.creates = true;
  call.batch.view.last_wins = true;
  call.sets_weights = true;
  return Run(call, [&] {
    call.batch.ElectWriters();
    assign.table = call.batch.table;
    assign.batch = call.batch.view;
    work->Launch(assign, keys.size(), columns.lanes);
  });
}

absl::Status GpuClass::Update(const Batch& request, std::span<const float> given,
                              std::span<const uint8_t> skip) {
  const Timed timed(commons_.write_latency);
  ASSIGN_OR_RETURN(const Lease work, Borrow(request));
  GpuCall call(tier_, *work, commons_.features, request, Touch::kWrite);
  gpu::Batch& batch = call.batch;
  batch.view.creates = true;
  call.Skip(skip);
  const float* values = call.Input(given, "grads");
  const GpuCall::Pooling pooling = request.pooled() ? call.ScaleBags() : GpuCall::Pooling{};
  const gpu::Terms terms = batch.MakeTerms(values, pooling.scales, pooling.bag_of);
  const bool rowwise = std::ranges::any_of(
      request.parts, [](const Part& part) { return part.params.rule == Rule::kRowwiseAdagrad; });
  const uint32_t lanes = rowwise ? gpu::kWarpLanes : batch.ColumnsOf({values}).lanes;
  return Run(call, [&] {
    batch.SumTerms(terms);
    batch.Launch(batch.view.size, lanes, [&]<typename Features>(const Features& features) {
      return gpu::Optimize<Features>{batch.table, batch.view, terms, features};
    });
  });
}

absl::Status GpuClass::Prefetch(const Batch& request) {
  ASSIGN_OR_RETURN(const Lease work, Borrow(request));
  GpuCall call(tier_, *work, commons_.features, request, Touch::kPrefetch);
  call.batch.asked_at = request.asked_at;
  return Run(call, [] {});
}

}  // namespace embertier
