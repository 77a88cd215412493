// Cuts a CPU call, or one of its sequences, into blocks of rows and splits of keys.
#pragma once

#include <cstdint>

#include "attention/plans/cpu_plan.hpp"

namespace attentile {

// Sequences of equal lengths, or the queries of each list of keys.
struct CpuExtent {
  int64_t items;
  int64_t queries;
  int64_t keys;            // that the queries may see
  int64_t list_heads = 0;  // the neighbouring query heads that share a list, if there are lists
};

// In multiply-adds, roughly.
double cpu_work(const AttentionProblem& problem, const CpuExtent& extent);
int64_t useful_threads(double work, int64_t available);

// `threads` is the extent's share of the call's, and may be a fraction.
void choose_blocks(const AttentionProblem& problem, const CpuExtent& extent, double threads,
                   CpuAttentionPlan& plan);

// Going forward, once the blocks are chosen. The splits' totals take at most `room` bytes.
void choose_key_splits(const AttentionProblem& problem, const CpuExtent& extent, double threads,
                       int64_t room, CpuAttentionPlan& plan);

// The same for a whole call, whose plan is left with the room and the threads that they need.
void split_keys(const AttentionProblem& problem, const CpuExtent& extent, double threads,
                CpuAttentionPlan& plan);

// What the totals take.
int64_t split_bytes(const AttentionProblem& problem, const CpuAttentionPlan& plan);

// Room for the splits that the plan's threads can use, however the keys are shared among sequences.
int64_t split_room(const AttentionProblem& problem, const CpuAttentionPlan& plan);

}  // namespace attentile
