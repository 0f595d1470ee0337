// What kernels know of the tables in a batch. A kernel that needs it is compiled twice: for
// OneFeature, whose settings are among its arguments, and for ManyFeatures, which reads an array.
#ifndef EMBERTIER_KERNELS_GPU_FEATURES_H_
#define EMBERTIER_KERNELS_GPU_FEATURES_H_

#include <cstddef>
#include <cstdint>

#include "kernels/gpu/views.h"
#include "kernels/initializer.h"
#include "kernels/optimizer.h"

namespace embertier::gpu {

// A stretch of a batch's positions that belong to one table.
struct Feature {
  RowLayout layout;
  TableId table = 0;
  bool wide = false;  // The layout lets rows move 16 bytes at a time.
  Initializer initializer = {};
  const float* initial_state = nullptr;
  UpdateParams params = {};

  // The rest is for ManyFeatures.
  uint32_t first = 0;     // Its first position.
  uint32_t from_key = 0;  // Where its keys and its bags start in the caller's arrays.
  uint32_t from_bag = 0;
  // The floats of position or bag r start at origin + r * stride. The origin may have wrapped.
  size_t origin = 0;
  size_t stride = 0;
};

struct OneFeature {
  EMBERTIER_DEVICE const Feature& OfPosition(uint32_t /*i*/) const { return feature; }
  EMBERTIER_DEVICE const Feature& OfBag(uint32_t /*bag*/) const { return feature; }
  EMBERTIER_DEVICE const Feature& OfMiss(const MissView& /*misses*/, uint32_t /*miss*/) const {
    return feature;
  }
  // Where a position's or a bag's floats start in the caller's array.
  EMBERTIER_DEVICE static size_t Start(const Feature& own, uint32_t row) {
    return size_t{row} * own.layout.dim;
  }
  // `wide` is that of the batch's Columns.
  EMBERTIER_DEVICE static bool Wide(const Feature& /*own*/, bool wide) { return wide; }

  Feature feature;
};

struct ManyFeatures {
  EMBERTIER_DEVICE const Feature& OfPosition(uint32_t i) const { return all[feature_of[i]]; }
  EMBERTIER_DEVICE const Feature& OfBag(uint32_t bag) const { return all[bag / samples]; }
  EMBERTIER_DEVICE const Feature& OfMiss(const MissView& misses, uint32_t miss) const {
    return OfPosition(misses.leaders[miss]);
  }
  EMBERTIER_DEVICE static size_t Start(const Feature& own, uint32_t row) {
    return own.origin + row * own.stride;
  }
  EMBERTIER_DEVICE static bool Wide(const Feature& own, bool wide) { return wide && own.wide; }

  const Feature* all;
  uint32_t* feature_of;  // [positions]
  uint32_t count;
  uint32_t samples;  // The bags of each feature.
};

// For each position: takes its key out of the caller's array, and notes whose it is.
struct CollectKeys {
  EMBERTIER_DEVICE int64_t First(uint32_t feature) const {
    return offsets != nullptr ? offsets[size_t{feature} * features.samples]
                              : features.all[feature].first;
  }

  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    uint32_t number = 0;  // The last to start at or before i, which skips those without keys.
    for (uint32_t end = features.count; end - number > 1;) {
      const uint32_t middle = number + (end - number) / 2;
      if (First(middle) <= i) {
        number = middle;
      } else {
        end = middle;
      }
    }
    const Feature& own = features.all[number];
    keys[i] = from[offsets != nullptr ? i : own.from_key + (i - own.first)];
    tables[i] = own.table;
    features.feature_of[i] = number;
  }

  ManyFeatures features;
  const Key* from;
  // Null, or the caller's: then the features are all of the call's, and only these say where they
  // start.
  const int64_t* offsets;
  Key* keys;
  TableId* tables;
};

// For each offset and each position, whichever are more: makes the features' bags one list.
struct CollectBags {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    const uint32_t bags = features.count * features.samples;
    if (i == bags) offsets[i] = size;
    if (i < bags) {
      const Feature& own = features.OfBag(i);
      // Unsigned, because nobody has checked these yet.
      const auto* given = reinterpret_cast<const uint64_t*>(from_offsets + own.from_bag);
      offsets[i] = static_cast<int64_t>(given[i % features.samples] - given[0] + own.first);
    }
    if (i < size && weights != nullptr) {
      const Feature& own = features.OfPosition(i);
      weights[i] = from_weights[own.from_key + (i - own.first)];
    }
  }

  ManyFeatures features;
  const int64_t* from_offsets;
  const float* from_weights;
  int64_t* offsets;
  float* weights;  // May be null.
  uint32_t size;
};

// For each offset: keeps every `stride`th, and counts those that fall as `bad_offsets`.
struct PickOffsets {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (i % stride == 0) picked[i / stride] = offsets[i];
    if (i > 0 && offsets[i] < offsets[i - 1]) AtomicAdd(counters->bad_offsets, 1);
  }

  const int64_t* offsets;
  int64_t* picked;
  Counters* counters;
  uint32_t stride;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_FEATURES_H_
