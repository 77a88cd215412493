// Each bad call ends in a status and a message, with nothing written.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/attention_case.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

using Call = AttentionCase;
using Args = attentile_attention_args;

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

struct Mistake {
  const char* message;
  void (*make)(Call&);
};

// q is [2, 4, 3, 8], k is [2, 2, 5, 8] and v is [2, 2, 5, 6].
AttentionSizes small() { return {.queries = 3, .keys = 5, .key_features = 8, .value_features = 6}; }

attentile_status forward(const Call& call) { return attentile_attention(&call.args, nullptr); }

attentile_status backward(const Call& call) {
  return attentile_attention_backward(&call.args, &call.gradients, nullptr);
}

void expect_refused(std::initializer_list<attentile_status (*)(const Call&)> passes,
                    attentile_status status, std::initializer_list<Mistake> mistakes) {
  for (const Mistake& mistake : mistakes) {
    Call call(ATTENTILE_FLOAT32, small());
    mistake.make(call);
    const auto before = call.arena.blocks();
    for (const auto pass : passes) EXPECT_TRUE(failed_with(pass(call), status, mistake.message));
    EXPECT_TRUE(call.arena.blocks() == before) << mistake.message;
  }
}

void expect_invalid(std::initializer_list<Mistake> mistakes) {
  expect_refused({forward, backward}, ATTENTILE_INVALID_ARGUMENT, mistakes);
}

TEST(AttentionErrors, NameTheOperation) {
  Call call(ATTENTILE_FLOAT32, {.query_heads = 32, .key_heads = 5});
  EXPECT_EQ(forward(call), ATTENTILE_INVALID_ARGUMENT);
  EXPECT_STREQ(attentile_last_error(),
               "attention: q has 32 heads and k has 5; the query heads must be a multiple of the "
               "key heads");
  EXPECT_TRUE(failed_with(backward(call), ATTENTILE_INVALID_ARGUMENT, "attention backward: q has"));
}

TEST(AttentionErrors, MalformedTensors) {
  expect_invalid({
      {"q is absent", [](Call& c) { c.args.q = {}; }},
      {"v is absent", [](Call& c) { c.args.v = {}; }},
      {"out is absent", [](Call& c) { c.args.out = {}; }},
      {"k has 9 axes; expected 0 to 8", [](Call& c) { c.args.k.rank = 9; }},
      {"k has -1 axes", [](Call& c) { c.args.k.rank = -1; }},
      {"v has device_type 2", [](Call& c) { c.args.v.device_type = 2; }},
      {"q has device_index -1",
       [](Call& c) {
         c.args.q.device_type = ATTENTILE_CUDA;
         c.args.q.device_index = -1;
       }},
      {"q is on cpu and k is on cuda:0", [](Call& c) { c.args.k.device_type = ATTENTILE_CUDA; }},
      {"k has shape [2, 2, 5, 8] and null data", [](Call& c) { c.args.k.data = nullptr; }},
      {"past a multiple of 4 bytes; expected an aligned address for float32",
       [](Call& c) { c.args.v.data = static_cast<char*>(c.args.v.data) + 2; }},
      {"q has shape [2, 4, -3, 8]; expected no negative", [](Call& c) { c.args.q.shape[2] = -3; }},
      {"expected at most 2^58 elements", [](Call& c) { c.args.q.shape[2] = kHuge; }},
      {"expected at most 2^58 elements",
       [](Call& c) { std::fill_n(c.args.k.shape, 4, int64_t{1} << 16); }},
      {"span at most 2^58 bytes", [](Call& c) { c.args.k.strides[2] = kHuge / 2; }},
      {"span at most 2^58 bytes", [](Call& c) { c.args.k.strides[0] = -kHuge - 1; }},
      {"within the address space", [](Call& c) { c.args.k.strides[0] = -(int64_t{1} << 55); }},
  });
}

TEST(AttentionErrors, Shapes) {
  expect_invalid({
      {"q has shape [2]; expected at least 2 axes", [](Call& c) { c.args.q.rank = 1; }},
      {"q has 4 heads and v has 3",
       [](Call& c) {
         c.args.v = c.normal({2, 3, 5, 6});
       }},
      {"q has 4 heads and k has 0", [](Call& c) { c.args.k.shape[1] = 0; }},
      {"q has 8 features and k has 7", [](Call& c) { c.args.k.shape[3] = 7; }},
      {"k has 5 tokens and v has 6",
       [](Call& c) {
         c.args.v = c.normal({2, 2, 6, 6});
       }},
      {"q has batch shape [2] and v has [3]",
       [](Call& c) {
         c.args.v = c.normal({3, 2, 5, 6});
       }},
      {"together broadcast to",
       [](Call& c) {
         c.args.q.shape[1] = c.args.k.shape[2] = c.args.v.shape[2] = int64_t{1} << 30;
       }},
      {"out has shape [1, 4, 3, 6]; expected [2, 4, 3, 6]",
       [](Call& c) { c.args.out.shape[0] = 1; }},
      {"row_stats has shape [2, 4, 3]", [](Call& c) { c.args.row_stats.rank = 3; }},
      {"mask has shape [5, 3]; expected a shape that broadcasts to [2, 4, 3, 5]",
       [](Call& c) {
         c.args.mask = c.result({5, 3}, ATTENTILE_BOOL);
       }},
      {"bias has shape [7, 2, 4, 3, 5]",
       [](Call& c) {
         c.args.bias = c.normal({7, 2, 4, 3, 5});
       }},
      {"key_ranges has shape [3, 1]; expected a last axis of 2",
       [](Call& c) {
         c.args.key_ranges = c.result({3, 1}, ATTENTILE_INT32);
       }},
      {"key_ranges has shape [4, 2]",
       [](Call& c) {
         c.args.key_ranges = c.result({4, 2}, ATTENTILE_INT32);
       }},
      {"query_offsets has shape [3]",
       [](Call& c) { c.args.query_offsets = c.result({3}, ATTENTILE_INT32); }},
      {"alibi_slopes has shape [2]", [](Call& c) { c.args.alibi_slopes = c.normal({2}); }},
      {"sinks has shape [2, 4]",
       [](Call& c) {
         c.args.sinks = c.normal({2, 4});
       }},
      {"dropout_seed has shape [2]",
       [](Call& c) { c.args.dropout_seed = c.result({2}, ATTENTILE_INT64); }},
  });
}

TEST(AttentionErrors, Types) {
  expect_refused(
      {forward, backward}, ATTENTILE_INVALID_TYPE,
      {
          {"k has dtype 99", [](Call& c) { c.args.k.dtype = 99; }},
          {"q has type int32; expected float32, float16, bfloat16 or float64",
           [](Call& c) { c.args.q.dtype = ATTENTILE_INT32; }},
          {"v has type float16 and q has float32",
           [](Call& c) { c.args.v.dtype = ATTENTILE_FLOAT16; }},
          {"out has type bfloat16", [](Call& c) { c.args.out.dtype = ATTENTILE_BFLOAT16; }},
          {"row_stats has type float16; expected float32",
           [](Call& c) { c.args.row_stats.dtype = ATTENTILE_FLOAT16; }},
          {"mask has type float32; expected bool", [](Call& c) { c.args.mask = c.normal({5}); }},
          {"bias has type float64; expected float32",
           [](Call& c) { c.args.bias = c.normal({5}, ATTENTILE_FLOAT64); }},
          {"key_ranges has type int64; expected int32",
           [](Call& c) { c.args.key_ranges = c.result({2}, ATTENTILE_INT64); }},
          {"query_offsets has type float32", [](Call& c) { c.args.query_offsets = c.normal({2}); }},
          {"dropout_seed has type float32", [](Call& c) { c.args.dropout_seed = c.normal({1}); }},
      });
}

TEST(AttentionErrors, Options) {
  expect_invalid({
      {"scale is inf",
       [](Call& c) {
         c.args.has_scale = 1;
         c.args.scale = INFINITY;
       }},
      {"softcap is -1", [](Call& c) { c.args.softcap = -1; }},
      {"softcap is nan", [](Call& c) { c.args.softcap = NAN; }},
      {"dropout_p is 1.5; expected a number from 0 to 1", [](Call& c) { c.drop_out(1.5); }},
      {"dropout_p is -0.1", [](Call& c) { c.drop_out(-0.1); }},
      {"dropout_p is nan", [](Call& c) { c.drop_out(NAN); }},
      {"dropout_seed is absent", [](Call& c) { c.args.dropout_p = 0.5; }},
      {"window has a left side of -1",
       [](Call& c) { c.args.has_window_left = c.args.window_left = -1; }},
      {"window has a right side of -2",
       [](Call& c) { c.args.causal = c.args.has_window_right = c.args.window_right = -2; }},
      {"query_offsets is given too",
       [](Call& c) {
         c.args.has_query_offset = 1;
         c.args.query_offsets = c.result({2}, ATTENTILE_INT32);
       }},
      {"with alibi_slopes, expected -2^58 to 2^58",
       [](Call& c) {
         c.args.has_query_offset = 1;
         c.args.query_offset = kHuge;
         c.args.alibi_slopes = c.normal({4});
       }},
  });
}

TEST(AttentionErrors, ForwardResults) {
  expect_refused(
      {forward}, ATTENTILE_INVALID_ARGUMENT,
      {
          {"lse has shape [2, 4, 2]", [](Call& c) { c.args.lse.shape[2] = 2; }},
          {"weights has shape [3, 5]",
           [](Call& c) {
             c.args.weights = c.result({3, 5});
           }},
          {"so it overlaps itself", [](Call& c) { c.args.out.strides[0] = 0; }},
          {"so it overlaps itself", [](Call& c) { c.args.out.strides[2] = 5; }},
          {") overlaps q (", [](Call& c) { c.args.out.data = c.args.q.data; }},
          {") overlaps row_stats (", [](Call& c) { c.args.lse.data = c.args.row_stats.data; }},
      });
}

TEST(AttentionErrors, Gradients) {
  expect_refused(
      {backward}, ATTENTILE_INVALID_ARGUMENT,
      {
          {"row_stats is absent", [](Call& c) { c.args.row_stats = {}; }},
          {"the gradient of out is absent", [](Call& c) { c.gradients.out = {}; }},
          {"the gradient of out has shape [2, 1, 3, 6]",
           [](Call& c) { c.gradients.out.shape[1] = 1; }},
          {"the gradient of lse has shape [3]", [](Call& c) { c.gradients.lse = c.normal({3}); }},
          {"the gradient of weights has shape [5]",
           [](Call& c) { c.gradients.weights = c.normal({5}); }},
          {"the gradient of k has shape [2, 4, 5, 8]; expected [2, 2, 5, 8]",
           [](Call& c) {
             c.gradients.k = c.result({2, 4, 5, 8});
           }},
          {"the gradient of bias is asked for, but bias is absent",
           [](Call& c) {
             c.gradients.bias = c.result({3, 5});
           }},
          {"so it overlaps itself", [](Call& c) { c.gradients.v.strides[1] = 0; }},
          {") overlaps the gradient of k (",
           [](Call& c) { c.gradients.k.data = c.gradients.q.data; }},
          {") overlaps out (", [](Call& c) { c.gradients.v.data = c.args.out.data; }},
      });
  expect_refused({backward}, ATTENTILE_INVALID_TYPE,
                 {
                     {"the gradient of out has type float16",
                      [](Call& c) { c.gradients.out.dtype = ATTENTILE_FLOAT16; }},
                     {"the gradient of q has type float16 and q has float32",
                      [](Call& c) { c.gradients.q.dtype = ATTENTILE_FLOAT16; }},
                 });
}

TEST(AttentionErrors, StructSizes) {
  expect_invalid({
      {"args->size is 0", [](Call& c) { c.args.size = 0; }},
      {"args->size is", [](Call& c) { c.args.size = offsetof(Args, out); }},
      {"args->size is", [](Call& c) { c.args.size = offsetof(Args, mask.strides); }},
      {"args->size is", [](Call& c) { c.args.size = offsetof(Args, scale) + 3; }},
      {"args->size is", [](Call& c) { c.args.size = size_t{1} << 40; }},
  });
  expect_refused({backward}, ATTENTILE_INVALID_ARGUMENT,
                 {{"gradients->size is 8", [](Call& c) { c.gradients.size = 8; }}});
}

TEST(AttentionErrors, NullPointers) {
  const Call call(ATTENTILE_FLOAT32, small());
  const auto refused = [](attentile_status status, const char* words) {
    return failed_with(status, ATTENTILE_INVALID_ARGUMENT, words);
  };
  EXPECT_TRUE(refused(attentile_attention(nullptr, nullptr), "args is null"));
  EXPECT_TRUE(
      refused(attentile_attention_backward(&call.args, nullptr, nullptr), "gradients is null"));
  EXPECT_TRUE(
      refused(attentile_attention_workspace(&call.args, nullptr, nullptr), "bytes is null"));
  EXPECT_TRUE(refused(attentile_attention_explain(&call.args, nullptr, nullptr), "text is null"));
  EXPECT_TRUE(refused(attentile_info(nullptr), "info: text is null"));
}

}  // namespace
}  // namespace attentile::test
