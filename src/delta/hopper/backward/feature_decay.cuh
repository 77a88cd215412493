// The gradients of q, k and the decays, where each feature has a decay.
//
// Features are rows here, so a warp has all tokens of 16 features, and needs no other warp. It
// differentiates feature_scores.cuh: pairs within a block of 16 tokens level by level, and pairs of
// two blocks by Horner's rule, in which the states act as a block before the first and after the
// last.
#pragma once

#include "delta/hopper/backward/block_gradients.cuh"

namespace attentile::cuda::delta_kernels::backward {

template <typename Element>
class FeatureDecayGradients {
  static constexpr int kBlocks = kChunkTokens / 16;

 public:
  static constexpr bool kFeatureDecay = true;
  using Sums = ValueSums<Element, true>;

  ATTENTILE_DEVICE void add_head(const HeadWork& work, Sums& sums) {
    sums.use_diagonal(work);
    share_scores(work, sums.scores);
    scale_columns(sums.of_queries, work.numbers.sweep.query_in);
    scale_columns(sums.of_readers, work.numbers.sweep.write[1]);
    scale_columns(sums.of_writers, work.numbers.sweep.write[0]);
    float* const head_terms = work.shared.warp_terms[work.group * kGroupWarps + group_warp()];
    if (first_feature(work) < work.round.call.key_features) {
      pass_forward(work, sums);
      const Block last_written = pass_back(work, sums);
      finish_blocks(work, last_written, sums.carried, head_terms);
    } else {
      reinterpret_cast<float2*>(head_terms)[lane_index()] = {};
#pragma unroll
      for (BlockGradients& block : blocks_) block = {};
    }
    if (work.round.call.group > 1) sum_over_heads(work);
    if (!work.round.call.grad_log_decay.present()) return;
    meet_other_group();
    if (work.group == 0 && group_thread() < kChunkTokens) {
      float sum = 0;
      for (const auto& terms : work.shared.warp_terms) sum += terms[group_thread()];
      work.write_gate(work.round.call.grad_log_decay, group_thread(), sum);
    }
  }

  // Leaves the gradients in place of the scores.
  ATTENTILE_DEVICE void stage(const HeadWork& work) {
    const TransposedAddresses of_q(work.scores(0, work.group));
    const TransposedAddresses of_k(work.scores(1, work.group));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      store_transposed_matrices(of_q[block], piece_of<Element>(blocks_[block].q, 0).words);
      store_transposed_matrices(of_k[block], piece_of<Element>(blocks_[block].k, 0).words);
    }
  }

 private:
  static ATTENTILE_DEVICE int first_feature(const HeadWork& work) {
    return work.group * kPanelColumns + warp_uniform(group_warp()) * 16;
  }

  // Calls visit(value, the tensor's element) wherever the block lies inside the tensor.
  template <typename Number, typename Visit>
  static ATTENTILE_DEVICE void for_each_entry(const HeadWork& work, const Rows& tensor, int block,
                                              Block& values, Visit visit) {
    const RowSpan rows = work.rows();
    const int token = 16 * block + thread_first_column();
    const int feature = work.group * kPanelColumns + thread_row(0);
    Number* const first = tensor.row<Number>(rows.item, rows.head, rows.first + token) + feature;
    values.for_each([&](float& value, int r, int column) {
      if (token + column < rows.count && feature + 8 * r < work.round.call.key_features) {
        visit(value, first[column * tensor.strides.row + 8 * r]);
      }
    });
  }

  static ATTENTILE_DEVICE Block decays_of(const HeadWork& work, int block) {
    const unsigned thread = group_thread();
    const auto read = [&]<typename Number>() {
      const int feature = work.group * kPanelColumns + thread / 32 * 16 + thread % 32 / 4;
      Block logs;
      logs.for_each([&](float& value, int r, int column) {
        const int token = thread % 4 * 2;
        value = work.shared.logs<Number>()[log_index<Number>(token, feature + 8 * r) +
                                           (16 * block + column) * kLogColumns];
      });
      return logs;
    };
    Block decays = work.round.call.feature_log_decay.type == ElementType::float32
                       ? read.template operator()<float>()
                       : read.template operator()<Element>();
    decays.for_each([&](float& value, int, int column) {
      value =
          fast_exp2((value + column_entry(work.numbers.log_decay, 16 * block + column)) * kLog2E);
    });
    return decays;
  }

  static ATTENTILE_DEVICE void share_scores(const HeadWork& work, Accumulator<64>& gradients) {
    const float readers[] = {work.reader(thread_row(0)), work.reader(thread_row(1))};
    const Diagonal diagonal;
    gradients.for_each([&](float& value, int r, int column) {
      const float factor = readers[r] * column_entry(work.numbers.writer, column);
      value = column < diagonal.column(r) ? value * factor : 0;
    });
    store_tile(work.scores(work.group, 0), piece_of<BFloat16>(gradients, 0));
    store_tile(work.scores(work.group, 1), piece_of<BFloat16>(gradients, 1));
    meet_other_group();
  }

  static ATTENTILE_DEVICE Block input(const HeadWork& work, int x, int block) {
    uint32_t words[4];
    load_transposed_matrices(words, TransposedAddresses(work.input_panel(x))[block]);
    return unpack_block<Element>(words);
  }

  // One step of Horner's rule, less its products.
  static ATTENTILE_DEVICE float* decayed(Accumulator<64>& sums, int block, const Block& total) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.values[8 * block + i] *= total.values[i];
    return sums.values + 8 * block;
  }

  // Brings each block's keys to the later blocks that read them. `carried` gathers all that is read
  // after the chunk and written before its last block.
  static ATTENTILE_DEVICE void pass_forward(const HeadWork& work, Sums& sums) {
#pragma unroll
    for (int block = 0; block < kBlocks - 1; ++block) {
      BlockDecays<false> decays(decays_of(work, block));
      decays.join_all();
      Block keys = input(work, 1, block) * decays.to_end;
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) sums.carried[r] *= decays.total.at(r, 0);
      keys.for_each([&](float key, int r, int column) {
        sums.carried[r] += key * sums.of_writers.at(r, 16 * block + column);
      });
      const SplitBlock split(keys);
#pragma unroll
      for (int later = block + 1; later < kBlocks; ++later) {
        add_row_products(decayed(sums.of_queries, later, decays.total), split,
                         load_scores<false>(work.scores(0, 0), later, block));
        add_row_products(decayed(sums.of_readers, later, decays.total), split,
                         load_scores<false>(work.scores(1, 0), later, block));
      }
    }
  }

  // Brings each block's readers to the earlier blocks. The gradients then lack only the pairs
  // within each block.
  //
  // What the last tokens write may reach the next chunk with no decay at all. Such a term must not
  // be added and taken away again, so those of the last block are returned apart.
  ATTENTILE_DEVICE Block pass_back(const HeadWork& work, Sums& sums) {
    Block last_written;
#pragma unroll
    for (int block = kBlocks - 1; block >= 0; --block) {
      BlockDecays<false> decays(decays_of(work, block));
      decays.join_all();
#pragma unroll
      for (int earlier = 0; earlier < block; ++earlier)
        decayed(sums.of_writers, earlier, decays.total);
#pragma unroll 1
      for (int x = 0; x < (block > 0 ? 2 : 0); ++x) {
        const SplitBlock readers(input(work, x, block) * decays.from_start);
#pragma unroll
        for (int earlier = 0; earlier < block; ++earlier) {
          add_row_products(sums.of_writers.values + 8 * earlier, readers,
                           load_scores<true>(work.scores(x, 0), block, earlier));
        }
      }

      const Block queries = input(work, 0, block);
      const Block keys = input(work, 1, block);
      const bool is_last = block == kBlocks - 1;
      BlockGradients& gradients = blocks_[block];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float as_query = decays.from_start.values[i] * sums.of_queries.values[8 * block + i];
        const float as_reader = decays.from_start.values[i] * sums.of_readers.values[8 * block + i];
        const float as_writer = decays.to_end.values[i] * sums.of_writers.values[8 * block + i];
        const float own = column_entry(work.shared.diagonal, 16 * block + i / 4 * 8 + i % 2);
        gradients.q.values[i] = as_query + own * keys.values[i];
        gradients.k.values[i] = as_reader + as_writer + own * queries.values[i];
        gradients.decay_terms.values[i] =
            queries.values[i] * as_query + keys.values[i] * (as_reader - (is_last ? 0 : as_writer));
        if (is_last) last_written.values[i] = keys.values[i] * as_writer;
      }
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        if (is_last) sums.carried[r] = row_total(sums.carried[r]) * decays.total.at(r, 0);
      }
    }
    return last_written;
  }

  // Registers have no index at run time, so the blocks move past the one that the loop works on.
  ATTENTILE_DEVICE void finish_blocks(const HeadWork& work, Block written,
                                      float (&running)[kThreadRows], float* head_terms) {
    float none[kThreadRows] = {};
    sum_along_tokens<false>(written, none);
#pragma unroll 1
    for (int block = kBlocks - 1; block >= 0; --block) {
      BlockGradients own = blocks_[kBlocks - 1];
      const Block decays = decays_of(work, block);
      own.add_own_pairs(work, block, input(work, 0, block), input(work, 1, block), decays);
      sum_along_tokens<true>(own.decay_terms, running);
      own.decay_terms.for_each([&](float& gradient, int r, int column) {
        gradient = decays.at(r, column) == 0 ? 0 : gradient + written.at(r, column);
      });
      written.clear();
      write_decay_gradients(work, block, own.decay_terms, head_terms);
#pragma unroll
      for (int i = kBlocks - 1; i > 0; --i) blocks_[i] = blocks_[i - 1];
      blocks_[0] = own;
    }
  }

  static ATTENTILE_DEVICE void write_decay_gradients(const HeadWork& work, int block,
                                                     Block& gradients, float* head_terms) {
    const Rows& target = work.round.call.grad_feature_log_decay;
    float marks = 0;
    const auto write = [&](float value, auto& element) {
      element = value;
      marks = fmaf(value, 0, marks);
    };
    if (target.present() && target.type == ElementType::float32) {
      for_each_entry<float>(work, target, block, gradients, write);
    } else if (target.present()) {
      for_each_entry<Element>(work, target, block, gradients, write);
    }
    if (marks != 0) work.raise_flag();
    if (!work.round.call.grad_log_decay.present()) return;
#pragma unroll
    for (const int column : {0, 1, 8, 9}) {
      const float sum =
          warp_total(gradients.at(0, column) + gradients.at(1, column), kWarpThreads, 4);
      if (lane_index() < 4) head_terms[16 * block + thread_first_column() + column] = sum;
    }
  }

  // No registers are left for these sums, so they wait in the workspace.
  ATTENTILE_DEVICE void sum_over_heads(const HeadWork& work) {
    constexpr int kThreads = kGradientGroups * kGroupThreads;
    const auto four = [&](int i) {
      return (i < 8 ? blocks_[i / 2].q : blocks_[i / 2 - 4].k).values + i % 2 * 4;
    };
    const int member = work.numbers.member;
    auto* const parked =
        reinterpret_cast<float4*>(work.round.head_sums + int64_t{blockIdx.x} * kHeadSumsBytes) +
        work.group * kGroupThreads + group_thread();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float* const own = four(i);
      const float4 earlier = member > 0 ? parked[i * kThreads] : float4{};
      own[0] += earlier.x;
      own[1] += earlier.y;
      own[2] += earlier.z;
      own[3] += earlier.w;
    }
    if (work.ends_group()) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* const own = four(i);
      parked[i * kThreads] = {own[0], own[1], own[2], own[3]};
    }
  }

  BlockGradients blocks_[kBlocks];
};

}  // namespace attentile::cuda::delta_kernels::backward
