// A sequence's keys, and the rows of one of its tasks.
#pragma once

#include <cstdint>

#include "attention/hopper/latent/parameters.hpp"
#include "base/cuda/ptx/threads.cuh"

namespace attentile::cuda::hopper::latent {

inline constexpr int kRows = LatentPlan::kRows;
inline constexpr int kKeys = LatentPlan::kKeys;

struct Sequence {
  int first_token;
  int queries;
  int keys;
  bool spoiled;  // its length is bad, and it is given no keys
  int64_t query_offset;
  Range<int> first_band;  // of query 0, reaching below key 0 as far as that matters

  ATTENTILE_DEVICE static Sequence at(const Parameters& call, int item) {
    const CacheIndex& cache = call.cache;
    Sequence own{0, call.queries, 0, false, call.query_offset, {}};
    const int length = cache.present() ? static_cast<int>(cache.length(item)) : call.keys;
    const int own_offset = call.query_offsets.present() ? call.query_offsets.at(item, 0, 0) : 0;
    int appended = call.new_keys;
    if (cache.packed()) {
      const auto [begin, end] = cache.query_tokens(item);
      own.first_token = static_cast<int>(begin);
      own.queries = static_cast<int>(end - begin);
      appended = smaller(appended, own.queries);
    }
    own.spoiled = length < 0 || length > call.keys - appended;
    own.keys = own.spoiled ? 0 : length + appended;
    own.query_offset += cache.places_queries ? own.keys - own.queries : own_offset;
    const auto narrow = [&](int64_t key) {
      return static_cast<int>(clamped<int64_t>(key, -own.queries, own.keys));
    };
    own.first_band = {narrow(own.query_offset - call.band.left),
                      narrow(own.query_offset + call.band.right + 1)};
    return own;
  }

  // The keys that the band leaves to any of these queries.
  ATTENTILE_DEVICE Range<int> band_of(int first_query, int last_query) const {
    return {clamped(first_band.begin + first_query, 0, keys),
            clamped(first_band.end + last_query, 0, keys)};
  }
};

// Some rows of one group, among which the head varies fastest.
struct Task {
  Sequence sequence;
  int item;
  int group;
  int first_row;
  int rows;

  struct Place {
    int head;
    int query;
    int token;
  };

  ATTENTILE_DEVICE Place place(const auto& call, int row) const {
    const auto [query, head] = call.group_heads.divide(first_row + row);
    return {group * call.group_heads.value() + head, query, sequence.first_token + query};
  }

  // Empty if the row lies past the last.
  ATTENTILE_DEVICE Range<int> keys_of(const auto& call, int row) const {
    const int query = place(call, row).query;
    return row < rows ? sequence.band_of(query, query) : Range<int>{};
  }
};

// Where the parts of a task leave the partial results of its first row.
struct Parts {
  int count;
  int own;
  int step;  // in floats, from each of the later ones to the next
  float* first;
  float* second;

  ATTENTILE_DEVICE float* at(int part, int row) const {
    return (part == 0 ? first : second + int64_t{part - 1} * step) +
           row * LatentPlan::kPartialPitch;
  }
};

// A block's rows of a task, and its part of their keys.
struct Segment {
  Task task;
  Range<int> keys;  // the same for the whole team
  Parts parts;

  ATTENTILE_DEVICE bool whole() const { return parts.count == 1; }
};

// What a block of the first kernel tells the second.
struct Report {
  unsigned long long alarm;  // not 0 if a result of a whole task is not finite
  int splits;
  Segment segments[2];  // that were not whole, unless the call is batch_invariant
};
static_assert(sizeof(Report) <= LatentPlan::kReportBytes);

ATTENTILE_DEVICE Report& report_of(const auto& call, int block) {
  return *reinterpret_cast<Report*>(call.reports + block * LatentPlan::kReportBytes);
}

}  // namespace attentile::cuda::hopper::latent
