// Which kernels run the calls that matter to users. The other tests accept any refusal that a
// forced family gives, so these are what fails if a kernel stops taking something.
#include <gtest/gtest.h>

#include <string>

#include "attention/plan.hpp"
#include "base/failure.hpp"
#include "support/attention_problem.hpp"

namespace attentile {
namespace {

using enum ElementType;
using enum Pass;

constexpr const char* kHopper = "kernel: cuda sm90";
constexpr const char* kPortable = "kernel: cuda sm80";
constexpr const char* kDecode = "kernel: cuda decode";

// The plan's description, or the refusal.
std::string outcome(const AttentionProblem& problem, const GpuTarget& target = {kH100, ""}) {
  try {
    return describe(plan_for(problem, target));
  } catch (const Failure& failure) {
    return failure.what();
  }
}

#define EXPECT_SAYS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

AttentionProblem with_every_option(AttentionProblem problem) {
  const int64_t tokens = problem.keys;
  AttentionLayouts& layouts = problem.layouts;
  problem.scale = -1;
  problem.softcap = 50;
  problem.dropout_p = 0.1;
  problem.deterministic = true;
  problem.aligns_ends = false;
  problem.batch = {2, {2, 2, 1, 1, 1}};
  layouts.key_ranges = contiguous(int32, 8, tokens, 2);
  layouts.mask = contiguous(boolean, 8, tokens, tokens);
  layouts.bias = contiguous(problem.type(), 8, tokens, tokens);
  layouts.alibi_slopes = layouts.sinks = contiguous(float32, 8, 1, 1);
  (problem.pass == forward ? layouts.weights : layouts.grad_bias) = layouts.bias;
  return problem;
}

AttentionProblem packed(AttentionProblem problem) {
  problem.query_layout = QueryLayout::packed;
  problem.key_source = KeySource::packed;
  problem.batch = {};
  problem.packed_sequences = 3;
  problem.longest_queries = problem.longest_keys = problem.keys;
  return problem;
}

AttentionProblem over_cache(ElementType type, int64_t queries, int64_t page_size = 0) {
  AttentionProblem problem = make_problem(forward, type, 4096, 128, 128);
  problem.queries = problem.longest_queries = queries;
  problem.key_source = page_size > 0 ? KeySource::pages : KeySource::cache;
  problem.page_size = page_size;
  problem.pages = page_size > 0 ? 1000 : 0;
  return problem;
}

TEST(Capabilities, HopperTakesBothHalfTypesAndEveryOption) {
  for (const Pass pass : {forward, backward}) {
    for (const ElementType type : {float16, bfloat16}) {
      EXPECT_SAYS(outcome(make_problem(pass, type, 1024, 256, 256)), kHopper);
      EXPECT_SAYS(outcome(with_every_option(make_problem(pass, type, 1024, 128, 128))), kHopper);
    }
  }
}

TEST(Capabilities, ThePortableKernelsTakeWhatHopperDeclinesAndExplainSaysWhy) {
  const auto expect_declined = [](const AttentionProblem& problem, const std::string& reason) {
    EXPECT_SAYS(outcome(problem), kPortable);
    EXPECT_SAYS(outcome(problem), "declined: sm90: " + reason);
    EXPECT_SAYS(outcome(problem, {kH100, "sm90"}), "sm90, which declines: " + reason);
  };
  expect_declined(make_problem(forward, float32, 1024, 64, 64), "q is float32; expected float16");

  AttentionProblem problem = with_every_option(make_problem(backward, bfloat16, 1024, 64, 64));
  problem.softcap = 1000;
  expect_declined(problem, "softcap is 1000; expected 1e-20 to 256");
  problem.softcap = 0;
  problem.layouts.bias.column = 0;
  expect_declined(problem, "the bias broadcasts over the keys");
  problem.layouts.grad_weights = problem.layouts.grad_bias;
  expect_declined(problem, "the returned weights have a gradient");
}

TEST(Capabilities, EveryCardSinceAmpereTakesEveryOption) {
  for (const GpuInfo& gpu : {kA100, kRtx}) {
    for (const Pass pass : {forward, backward}) {
      for (const ElementType type : {float32, float16, bfloat16}) {
        EXPECT_SAYS(outcome(with_every_option(make_problem(pass, type, 1024, 512, 512)), {gpu, ""}),
                    kPortable);
      }
    }
  }
}

TEST(Capabilities, TheForwardPassTakes576Features) {
  for (const ElementType type : {float32, float16, bfloat16}) {
    const AttentionProblem wide = with_every_option(make_problem(forward, type, 1024, 576, 576));
    for (const GpuInfo& gpu : {kA100, kRtx, kH100})
      EXPECT_SAYS(outcome(wide, {gpu, ""}), kPortable);
  }
  EXPECT_SAYS(outcome(with_every_option(make_problem(forward, float16, 1024, 576, 512))), "panels");
}

TEST(Capabilities, ValuesInTheKeysHaveTheirOwnKernelOnHopper) {
  AttentionProblem problem = make_problem(forward, bfloat16, 4096, 576, 512);
  problem.values_in_keys = true;
  problem.softcap = 30;
  problem.layouts.alibi_slopes = problem.layouts.sinks = contiguous(float32, 8, 1, 1);
  EXPECT_SAYS(outcome(problem), "sm90 (latent)");
  problem.key_source = KeySource::pages;
  problem.longest_queries = problem.queries;
  problem.page_size = 1;
  problem.pages = 1000;
  problem.batch_invariant = true;
  problem.layouts.k.type = problem.layouts.v.type = float8;
  EXPECT_SAYS(outcome(problem), "sm90 (latent)");
  EXPECT_SAYS(outcome(problem, {kA100, ""}), kDecode);
}

TEST(Capabilities, ARefusalNamesTheLimit) {
  const AttentionProblem plain = make_problem(forward, float16, 1024, 64, 64);
  EXPECT_SAYS(outcome(plain, {{75, 40, 64 << 10, 0}, ""}), "7.5; expected 8.0");
  EXPECT_SAYS(outcome(plain, {{80, 40, 64 << 10, 0}, ""}), "65536 bytes of shared memory");
  EXPECT_SAYS(outcome(make_problem(forward, float64, 64, 64, 64)), "this call: q is float64");
  EXPECT_SAYS(outcome(make_problem(forward, float16, 64, 64, 577)),
              "this call: v has 577 features; the limit is 576");
  EXPECT_SAYS(outcome(make_problem(backward, float16, 64, 513, 64)),
              "this call: q has 513 features; the limit is 512 in the backward pass");
  EXPECT_SAYS(outcome(make_problem(forward, float16, (1 << 30) + 1, 64, 64)),
              "1073741825 tokens; the limit is 2^30");
}

TEST(Capabilities, BothTiledFamiliesReadPackedSequencesWhereTheyLie) {
  for (const Pass pass : {forward, backward}) {
    AttentionProblem problem = packed(make_problem(pass, bfloat16, 4096, 256, 256));
    problem.aligns_ends = false;
    problem.softcap = 50;
    problem.dropout_p = 0.1;
    problem.deterministic = true;
    EXPECT_SAYS(outcome(problem), kHopper);
    EXPECT_SAYS(outcome(problem, {kA100, ""}), kPortable);
    for (const std::string& text : {outcome(problem), outcome(problem, {kA100, ""})})
      EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "copy: q", text);
  }
}

TEST(Capabilities, ShortRowsHaveTheirOwnKernelsOnHopper) {
  constexpr const char* kShort = "kernel: cuda sm90 (short rows)";
  constexpr const char* kTiled = "kernel: cuda sm90 (TMA";
  for (const Pass pass : {forward, backward}) {
    AttentionProblem problem = make_problem(pass, float16, 128, 128, 128);
    EXPECT_SAYS(outcome(problem), kShort);
    EXPECT_SAYS(outcome(packed(problem)), kShort);
    EXPECT_SAYS(outcome(problem, {kH100, "sm90"}), kTiled);
    EXPECT_SAYS(outcome(problem, {kA100, ""}), kPortable);
    problem.layouts.k.row = int64_t{1} << 32;
    EXPECT_SAYS(outcome(problem), kTiled);
  }
  EXPECT_SAYS(outcome(make_problem(backward, bfloat16, 256, 64, 64)), kShort);
  EXPECT_SAYS(outcome(make_problem(backward, bfloat16, 257, 64, 64)), kTiled);
}

TEST(Capabilities, OneQueryDecodesUnlessItNeedsTheTiledKernels) {
  for (const ElementType type : {float32, bfloat16}) {
    AttentionProblem problem = with_every_option(make_problem(forward, type, 4096, 512, 512));
    problem.queries = 1;
    problem.batch = {};
    problem.layouts.weights = {};
    EXPECT_SAYS(outcome(problem), type == float32 ? kPortable : kHopper);
    problem.dropout_p = 0;
    EXPECT_SAYS(outcome(problem), kDecode);
    problem.layouts.row_stats = contiguous(float32, 8, 1, 2);
    EXPECT_SAYS(outcome(problem), type == float32 ? kPortable : kDecode);
  }
}

TEST(Capabilities, ManyQueriesOverACacheRunOnTheTiledKernelsWhereTheyCan) {
  EXPECT_SAYS(outcome(over_cache(bfloat16, 4096)), kHopper);
  EXPECT_SAYS(outcome(over_cache(bfloat16, 4096, 16)), kHopper);
  EXPECT_SAYS(outcome(over_cache(bfloat16, 4096), {kA100, ""}), kPortable);

  EXPECT_SAYS(outcome(over_cache(bfloat16, 4096, 8)), "cuda sm90 prefill");
  EXPECT_SAYS(outcome(over_cache(bfloat16, 4096, 16), {kA100, ""}), "cuda sm80 prefill");

  EXPECT_SAYS(outcome(over_cache(bfloat16, 1)), kDecode);
  EXPECT_SAYS(outcome(over_cache(float32, 4096), {kH100, "sm90"}), kDecode);
}

}  // namespace
}  // namespace attentile
