// The operators of softmax attention: dense, packed, sparse and cached, and merging.
#include <algorithm>

#include "call.hpp"

namespace attentile::torch {
namespace {

using Args = attentile_attention_args;
using Gradients = attentile_attention_gradients;

void read_qkv(Call& call, Args& args) {
  call.input("q", args.q);
  call.input("k", args.k);
  call.input("v", args.v);
}

Call::Operand& read_hiding(Call& call, Args& args) {
  Call::Operand& key_ranges = call.optional_input("key_ranges", args.key_ranges);
  call.optional_input("mask", args.mask);
  return key_ranges;
}

void read_saved(Call& call, Args& args, Gradients& gradients) {
  call.input("out", args.out);
  call.input("row_stats", args.row_stats);
  call.input("grad_out", gradients.out);
}

void qkv_gradients(Call& call, const Args& args, Gradients& gradients) {
  call.read_wanted_gradients();
  call.gradient(gradients.q, args.q);
  call.gradient(gradients.k, args.k);
  call.gradient(gradients.v, args.v);
}

struct Returns {
  bool lse;
  bool weights;
};

// A call over a cache takes the same options, of which Python has refused those that it lacks.
template <typename Struct>
Returns read_options(Call& call, Struct& args) {
  args.has_scale = call.optional_real("scale", args.scale);
  const double dropout_p = call.real("dropout_p");
  args.causal = call.flag("causal");
  args.has_query_offset = call.optional_integer("query_offset", args.query_offset);
  args.has_window_left = call.optional_integer("window_left", args.window_left);
  args.has_window_right = call.optional_integer("window_right", args.window_right);
  args.softcap = call.real("softcap");
  const bool deterministic = call.optional_flag("deterministic").value_or(false);
  if constexpr (std::is_same_v<Struct, Args>) {
    args.dropout_p = dropout_p;
    args.deterministic = deterministic;
  }
  const Returns returns{call.flag("return_lse"), call.flag("return_weights")};
  args.batch_invariant = call.flag("batch_invariant");
  return returns;
}

enum class Kind { dense, packed, sparse };

// What both passes read.
template <Kind kKind>
struct Attention {
  Args args = sized_struct<Args>();
  // Where the keys of each query lie. A dense call does not use it.
  using Keys = std::conditional_t<kKind == Kind::sparse, attentile_key_lists, attentile_sequences>;
  Keys keys = sized_struct<Keys>();

  explicit Attention(Call& call) {
    read_qkv(call, args);
    call.optional_input("bias", args.bias);
    call.optional_input("sinks", args.sinks);
    call.optional_input("query_offsets", args.query_offsets);
    read_hiding(call, args);
    call.optional_input("alibi_slopes", args.alibi_slopes);
    call.optional_input("dropout_seed", args.dropout_seed);
    if constexpr (kKind == Kind::packed) {
      call.input("cu_seqlens_q", keys.cu_seqlens_q);
      call.optional_input("cu_seqlens_k", keys.cu_seqlens_k);
    } else if constexpr (kKind == Kind::sparse) {
      call.input("indices", keys.indices);
    }
  }

  Returns options(Call& call) {
    const Returns returns = read_options(call, args);
    if constexpr (kKind == Kind::packed) {
      keys.max_seqlen_q = call.integer("max_seqlen_q");
      keys.max_seqlen_k = call.integer("max_seqlen_k");
    } else if constexpr (kKind == Kind::sparse) {
      keys.block_queries = call.integer("block_queries");
      keys.block_keys = call.integer("block_keys");
    }
    return returns;
  }
};

template <Kind kKind>
void forward(Call& call) {
  Attention<kKind> inputs(call);
  auto& [args, keys] = inputs;
  const Returns returns = inputs.options(call);
  call.result("out", args.out);
  call.result("lse", args.lse, returns.lse);
  call.result("weights", args.weights, returns.weights);
  call.result("row_stats", args.row_stats, call.saves());
  if constexpr (kKind == Kind::packed) {
    call.run(ATTENTILE_FORWARD(attentile_attention_varlen, inputs.args), &keys);
  } else if constexpr (kKind == Kind::sparse) {
    const auto describe = [&](attentile_tensor* view) {
      return attentile_attention_result(&inputs.args, view);
    };
    call.run(describe, ATTENTILE_PASS(attentile_sparse_attention), &args, &keys);
  } else {
    call.run(ATTENTILE_FORWARD(attentile_attention, inputs.args));
  }
}

template <Kind kKind>
void backward(Call& call) {
  Attention<kKind> inputs(call);
  auto& [args, keys] = inputs;
  auto gradients = sized_struct<Gradients>();
  read_saved(call, args, gradients);
  call.optional_input("grad_lse", gradients.lse);
  call.optional_input("grad_weights", gradients.weights);
  inputs.options(call);
  gradients.partial_rows = call.flag("partial_rows");
  qkv_gradients(call, args, gradients);
  call.gradient(gradients.bias, args.bias);
  call.gradient(gradients.sinks, args.sinks);
  call.gradient(gradients.alibi_slopes, args.alibi_slopes);
  if constexpr (kKind == Kind::packed) {
    call.run(ATTENTILE_BACKWARD(attentile_attention_varlen, args), &keys, &gradients);
  } else if constexpr (kKind == Kind::sparse) {
    call.run(ATTENTILE_BACKWARD(attentile_sparse_attention, args), &keys, &gradients);
  } else {
    call.run(ATTENTILE_BACKWARD(attentile_attention, args), &gradients);
  }
}

// What both passes that take tangents read, up to their own tensors.
struct Tangents : Attention<Kind::dense> {
  attentile_attention_tangents tangents = sized_struct<attentile_attention_tangents>();

  explicit Tangents(Call& call) : Attention(call) {
    call.input("out", args.out);
    call.input("row_stats", args.row_stats);
    call.optional_input("tangent_q", tangents.q);
    call.optional_input("tangent_k", tangents.k);
    call.optional_input("tangent_v", tangents.v);
    call.optional_input("tangent_bias", tangents.bias);
    call.optional_input("tangent_sinks", tangents.sinks);
    call.optional_input("tangent_alibi_slopes", tangents.alibi_slopes);
  }

  // Gives `view` the layout that a result of the forward pass has.
  attentile_status describe_like(attentile_tensor& result, attentile_tensor* view) {
    const attentile_status status = attentile_attention_result(&args, &result);
    *view = result;
    return status;
  }
};

void tangent(Call& call) {
  Tangents inputs(call);
  const Returns returns = inputs.options(call);
  call.result("tangent_out", inputs.tangents.out);
  call.result("tangent_lse", inputs.tangents.lse, returns.lse);
  const auto describe = [&](attentile_tensor* view) {
    return view == &inputs.tangents.out ? attentile_gradient_result(&inputs.args.out, view)
                                        : inputs.describe_like(inputs.args.lse, view);
  };
  call.run(describe, ATTENTILE_PASS(attentile_attention_tangent), &inputs.args, &inputs.tangents);
}

// Bit i of the last option asks for result i.
void score_tangents(Call& call) {
  Tangents inputs(call);
  auto derivatives = sized_struct<attentile_attention_score_derivatives>();
  call.input("grad_out", derivatives.grad_out);
  call.input("row_terms", derivatives.row_terms);
  inputs.options(call);
  derivatives.first_query = call.integer("first_query");
  const int64_t wanted = call.integer("wanted");
  call.result("weight_tangents", derivatives.weight_tangents, (wanted & 1) != 0);
  call.result("gradients", derivatives.gradients, (wanted & 2) != 0);
  call.result("gradient_tangents", derivatives.gradient_tangents, (wanted & 4) != 0);
  call.result("logit_gradient_tangents", derivatives.logit_gradient_tangents, (wanted & 8) != 0);
  const auto describe = [&](attentile_tensor* view) {
    const attentile_status status = inputs.describe_like(inputs.args.weights, view);
    if (status != ATTENTILE_OK) return status;
    if (view == &derivatives.logit_gradient_tangents) view->dtype = inputs.args.row_stats.dtype;
    // The products that follow are fastest if every row starts at a multiple of 16 bytes.
    const int64_t keys = std::max<int64_t>(view->shape[view->rank - 1], 1);
    for (int axis = 0; axis < view->rank - 1; ++axis)
      view->strides[axis] = view->strides[axis] / keys * ((keys + 7) / 8 * 8);
    return status;
  };
  call.run(describe, ATTENTILE_PASS(attentile_attention_score_tangents), &inputs.args,
           &inputs.tangents, &derivatives);
}

// The short overloads take these options, and all but the shortest also key ranges and a mask.
// `diagonal` is 0 if the call is not causal, and 1 if the last query sits at the last key. In place
// of PyTorch's function, which this returns, it is 2 if the first sits at the first, or else 3.
// That function has no key ranges, so its bias comes in their place.
bool read_plain_options(Call& call, Args& args, Call::Operand* key_ranges) {
  args.has_scale = call.optional_real("scale", args.scale);
  const int64_t diagonal = call.integer("diagonal");
  args.causal = diagonal == 1 || diagonal == 2;
  args.has_query_offset = diagonal == 2;
  if (diagonal >= 2 && key_ranges != nullptr) key_ranges->view = &args.bias;
  return diagonal >= 2;
}

// As pytorch_layout.py, which explains it and would cost the host too much here.
void use_pytorchs_layout(Args& args) {
  bool fused = true;
  for (const attentile_tensor* each : {&args.q, &args.k, &args.v})
    fused = fused && each->rank == 4 && each->strides[3] == 1 && each->shape[0] == args.q.shape[0];
  const int64_t of_q = args.q.shape[3];
  const int64_t of_v = args.v.shape[3];
  const bool wide = args.q.dtype == ATTENTILE_FLOAT32;
  bool token_major = false;
  if (args.q.device_type == ATTENTILE_CPU) {
    if (fused && of_q == of_v && args.mask.rank % 2 == 0 && args.bias.rank % 2 == 0) return;
  } else if (fused) {
    const bool aligned = (of_q | of_v) % (wide ? 4 : 8) == 0;
    if (aligned && !wide && std::max(of_q, of_v) <= 256) return;
    token_major = aligned && args.q.shape[1] == args.k.shape[1];
  }
  int64_t stride = 1;
  for (int64_t place = args.out.rank - 1; place >= 0; --place) {
    const int64_t axis = token_major && (place == 1 || place == 2) ? 3 - place : place;
    args.out.strides[axis] = stride;
    stride *= std::max<int64_t>(args.out.shape[axis], 1);
  }
}

template <bool kHides, bool kSaves>
void plain_forward(Call& call) {
  auto args = sized_struct<Args>();
  read_qkv(call, args);
  const bool drop_in = read_plain_options(call, args, kHides ? &read_hiding(call, args) : nullptr);
  call.result("out", args.out);
  if (kSaves) call.result("row_stats", args.row_stats);
  const auto describe = [&](attentile_tensor* view) {
    const attentile_status status = attentile_attention_result(&args, view);
    if (drop_in && status == ATTENTILE_OK && view == &args.out) use_pytorchs_layout(args);
    return status;
  };
  call.run(describe, ATTENTILE_PASS(attentile_attention), &args);
}

void plain_backward(Call& call) {
  auto args = sized_struct<Args>();
  auto gradients = sized_struct<Gradients>();
  read_qkv(call, args);
  Call::Operand& key_ranges = read_hiding(call, args);
  read_saved(call, args, gradients);
  read_plain_options(call, args, &key_ranges);
  args.deterministic = call.flag("deterministic");
  qkv_gradients(call, args, gradients);
  call.run(ATTENTILE_BACKWARD(attentile_attention, args), &gradients);
}

void read_cache(Call& call, attentile_attention_with_cache_args& args, bool appends) {
  const auto cache = appends ? &Call::mutable_input : &Call::input;
  call.input("q", args.q);
  (call.*cache)("k_cache", args.k_cache);
  (call.*cache)("v_cache", args.v_cache);
  call.input("cache_lengths", args.cache_lengths);
  call.optional_input("k", args.k);
  call.optional_input("v", args.v);
  call.optional_input("page_table", args.page_table);
  call.optional_input("cu_seqlens_q", args.cu_seqlens_q);
}

void plain_with_cache(Call& call) {
  auto args = sized_struct<attentile_attention_with_cache_args>();
  read_cache(call, args, /*appends=*/true);
  args.has_scale = call.optional_real("scale", args.scale);
  args.causal = call.flag("causal");
  args.max_seqlen_q = call.integer("max_seqlen_q");
  call.result("out", args.out);
  call.run(ATTENTILE_FORWARD(attentile_attention_with_cache, args));
}

// Two operators, so that a compiler takes the caches for changed only if they are.
template <bool kAppends>
void with_cache(Call& call) {
  auto args = sized_struct<attentile_attention_with_cache_args>();
  read_cache(call, args, kAppends);
  call.optional_input("query_offsets", args.query_offsets);
  call.optional_input("key_ranges", args.key_ranges);
  call.optional_input("mask", args.mask);
  call.optional_input("bias", args.bias);
  call.optional_input("alibi_slopes", args.alibi_slopes);
  call.optional_input("sinks", args.sinks);
  call.optional_input("k_scale", args.k_scale);
  call.optional_input("v_scale", args.v_scale);
  const Returns returns = read_options(call, args);
  args.max_seqlen_q = call.integer("max_seqlen_q");
  args.has_uniform_k_scale = call.optional_real("uniform_k_scale", args.uniform_k_scale);
  args.has_uniform_v_scale = call.optional_real("uniform_v_scale", args.uniform_v_scale);
  call.result("out", args.out);
  call.result("lse", args.lse, returns.lse);
  call.run(ATTENTILE_FORWARD(attentile_attention_with_cache, args));
}

void read_parts(Call& call, attentile_merge_attention_args& args) {
  constexpr const char* kNames[ATTENTILE_MAX_MERGED_PARTS][2] = {
      {"out0", "lse0"}, {"out1", "lse1"}, {"out2", "lse2"}, {"out3", "lse3"},
      {"out4", "lse4"}, {"out5", "lse5"}, {"out6", "lse6"}, {"out7", "lse7"}};
  for (int part = 0; part < ATTENTILE_MAX_MERGED_PARTS; ++part) {
    const auto read = part == 0 ? &Call::input : &Call::optional_input;
    (call.*read)(kNames[part][0], args.outs[part]);
    (call.*read)(kNames[part][1], args.lses[part]);
  }
}

void merge(Call& call) {
  auto args = sized_struct<attentile_merge_attention_args>();
  read_parts(call, args);
  const bool wide = call.flag("wide");  // out gets the LSE's type
  call.result("out", args.out);
  call.result("lse", args.lse);
  const auto describe = [&](attentile_tensor* view) {
    const attentile_status status = attentile_merge_attention_result(&args, view);
    if (wide && view == &args.lse) args.out.dtype = args.lse.dtype;
    return status;
  };
  call.run(describe, ATTENTILE_PASS(attentile_merge_attention), &args);
}

void merge_backward(Call& call) {
  auto args = sized_struct<attentile_merge_attention_args>();
  auto gradients = sized_struct<attentile_merge_attention_gradients>();
  read_parts(call, args);
  call.input("grad_out", gradients.out);
  call.optional_input("grad_lse", gradients.lse);
  call.read_wanted_gradients();
  for (int part = 0; part < ATTENTILE_MAX_MERGED_PARTS; ++part) {
    call.gradient(gradients.outs[part], args.outs[part]);
    call.gradient(gradients.lses[part], args.lses[part]);
  }
  call.run(ATTENTILE_BACKWARD(attentile_merge_attention, args), &gradients);
}

ATTENTILE_OPERATOR(attention, forward<Kind::dense>);
ATTENTILE_OPERATOR(attention_backward, backward<Kind::dense>);
ATTENTILE_OPERATOR(attention_tangent, tangent);
ATTENTILE_OPERATOR(attention_score_tangents, score_tangents);
ATTENTILE_SHORT_OVERLOAD(attention, plain, (plain_forward<false, false>));
ATTENTILE_SHORT_OVERLOAD(attention, plain_hiding, (plain_forward<true, false>));
ATTENTILE_SHORT_OVERLOAD(attention, plain_saving, (plain_forward<true, true>));
ATTENTILE_SHORT_OVERLOAD(attention_backward, plain, plain_backward);
ATTENTILE_OPERATOR(attention_varlen, forward<Kind::packed>);
ATTENTILE_OPERATOR(attention_varlen_backward, backward<Kind::packed>);
ATTENTILE_OPERATOR(sparse_attention, forward<Kind::sparse>);
ATTENTILE_OPERATOR(sparse_attention_backward, backward<Kind::sparse>);
ATTENTILE_OPERATOR(attention_with_cache, with_cache<false>);
ATTENTILE_OPERATOR(attention_with_cache_appending, with_cache<true>);
ATTENTILE_SHORT_OVERLOAD(attention_with_cache, plain, plain_with_cache);
ATTENTILE_OPERATOR(merge_attention, merge);
ATTENTILE_OPERATOR(merge_attention_backward, merge_backward);

}  // namespace
}  // namespace attentile::torch
