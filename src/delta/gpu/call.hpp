// A call of the delta rule as one launch sees it: one batch axis, and staged tensors.
#pragma once

#include <cstdint>

#include "base/strided.hpp"
#include "delta/gpu_tiles.hpp"
#include "delta/sequences.hpp"

namespace attentile::cuda::delta_kernels {

using delta::kChunkTokens;

// [item, head, token, feature]. For the chunked kernels each row is whole, aligned vectors, which
// in an input are padded with zeros.
struct Rows : Numbers {
  template <typename Element>
  ATTENTILE_HOST_DEVICE Element* row(int item, int head, int token) const {
    return static_cast<Element*>(data) + strides.offset(item, head, token);
  }
};

// [state, value head, key feature, value feature], with any strides and no padding.
struct States : Strided<float> {
  // Null if the tensor is absent.
  ATTENTILE_HOST_DEVICE float* matrix(int64_t state, int head) const {
    return present() ? data + state * strides.batch + head * strides.head : nullptr;
  }
};

struct Sequence {
  int item;
  int first;        // token
  int length;       // 0 if the chunked kernels must touch nothing of it, not even its state
  int first_chunk;  // among the chunks of all sequences
  int64_t state;
};

struct alignas(16) Chunk {
  int sequence;
  int item;
  int first;  // token
  int count;  // of tokens; 0 for a number past the last chunk
};

// Made on the device, for packed or indexed sequences.
struct ChunkTable {
  int* first_chunks = nullptr;  // one for each sequence, and then the total
  Chunk* chunks = nullptr;      // Call::most_chunks of them
  int* good_sequences = nullptr;
  int few_tokens = 0;  // a sequence with no more than this gets no chunks

  ATTENTILE_HOST_DEVICE bool present() const { return first_chunks != nullptr; }
};

struct Call {
  delta::Sequences sequences;
  int items = 0;
  int key_heads = 0;
  int value_heads = 0;
  int group = 1;  // value head h uses key head h / group
  int key_features = 0;
  int value_features = 0;
  int key_columns = 0;  // the features, with the padding of a row of q's type
  int value_columns = 0;
  int most_chunks = 0;
  float scale = 1;
  bool l2_norm = false;
  bool corrects = true;

  Rows q, k, v, out;
  Rows feature_log_decay;   // float32 or of q's type; its rows are padded for its own type
  Numbers beta, log_decay;  // likewise, with any strides
  States initial_state, final_state;

  // Present if the final state overwrites the initial one. A chunked kernel must then copy the
  // initial state of each sequence that it runs to here, at the sequence's number.
  States backup;

  Rows grad_out, grad_q, grad_k, grad_v, grad_feature_log_decay;
  Numbers grad_beta, grad_log_decay;
  States grad_final_state, grad_initial_state;
  int key_parts = 1;  // grad_q and grad_k have this many heads for each key head: 1, or `group`

  ChunkTable table;
  int* flags = nullptr;     // zeros at first, one for each sequence and value head
  int* counters = nullptr;  // delta::kCounters zeros, for a family's own use

  // A chunked kernel calls this if it writes a number that is not finite, or reads a decay that is
  // above 0 or NaN. The token kernels then rewrite everything that depends on that head.
  ATTENTILE_HOST_DEVICE void raise_flag(int sequence, int value_head) const {
    flags[sequence * value_heads + value_head] = 1;
  }

  // For the number of sequences, it is the number of chunks.
  ATTENTILE_HOST_DEVICE int first_chunk(int sequence) const {
    if (table.present()) return table.first_chunks[sequence];
    return sequence * ceil_div(sequences.tokens, kChunkTokens);
  }

  ATTENTILE_HOST_DEVICE Sequence sequence(int index) const {
    const int chunk = first_chunk(index);
    const bool has_chunks = first_chunk(index + 1) > chunk;
    const delta::Sequence given = sequences.at(index);
    return {given.item, given.tokens.begin, has_chunks ? given.tokens.size() : 0, chunk,
            given.state};
  }

  // The index is below most_chunks.
  ATTENTILE_HOST_DEVICE Chunk chunk(int index) const {
    if (table.present()) return table.chunks[index];
    const int chunks = ceil_div(sequences.tokens, kChunkTokens);
    const int item = index / chunks;
    const int first = (index - item * chunks) * kChunkTokens;
    return {item, item, first, smaller(sequences.tokens - first, kChunkTokens)};
  }
};

}  // namespace attentile::cuda::delta_kernels
