// The keys' and values' gradients: dV = P^T dO and dK = scale * dS^T Q. P and dS are computed
// transposed, so they feed these products from registers.
#include "attention/sparse/gpu/float_rows.cuh"
#include "attention/sparse/portable/key_work.cuh"
#include "base/cuda/runtime/grid_loops.cuh"

namespace attentile::cuda::listed::portable {
namespace {

// What a stage holds about its rows. One that does not exist has zeros, and so sees no key.
struct alignas(8) RowFacts {
  float shift[kRows];
  float reference[kRows];
  float delta[kRows];
  int key_begin[kRows];
  int key_end[kRows];
  int64_t mask_row[kRows];
};
static_assert(sizeof(RowFacts) <= GatherBlock::kFactBytes);

template <typename Element>
class KeyGradients {
 public:
  using Parameters = KeyInputs;

  ATTENTILE_DEVICE explicit KeyGradients(const Parameters& parameters) : inputs_(parameters) {}

  ATTENTILE_DEVICE void run() {
    if (threadIdx.x == 0) *in_shared<KeyWork>(inputs_.block.own_offset) = KeyWork(inputs_);
    __syncthreads();
    if (!work().exists) return;
    keep_keys();
    if (__syncthreads_or(own_keys_[0] >= 0 || own_keys_[1] >= 0) == 0) return;
    grad_k_.clear();
    grad_v_.clear();
    look_up(0);
    warp_.run_steps([](int) {},
                    [&](int step, int stage) {
                      if (step * kRows < work().passing_rows) gather(step, stage);
                    },
                    [&](int step, int stage) {
                      if (step * kRows >= work().passing_rows) return false;
                      add_step(stage);
                      return true;
                    });
    const Matrix matrix = work().matrix;
    if (work().terms != nullptr) {
      store_terms();
    } else if (inputs_.by_lists) {
      add_atomically(inputs_.sums.keys, inputs_.key_head(matrix), grad_k_);
      add_atomically(inputs_.sums.values, inputs_.value_head(matrix), grad_v_);
    } else {
      store(inputs_.grad_k, grad_k_, inputs_.modifiers.scale);
      store(inputs_.grad_v, grad_v_, 1);
    }
  }

 private:
  ATTENTILE_DEVICE const KeyWork& work() const {
    return *in_shared<KeyWork>(inputs_.block.own_offset);
  }

  ATTENTILE_DEVICE RowFacts& facts_in(int stage) const {
    return *in_shared<RowFacts>(stage + inputs_.block.facts_offset);
  }

  // A key that no row lists is not read.
  ATTENTILE_DEVICE void keep_keys() {
    const Matrix matrix = work().matrix;
    const Lists& lists = inputs_.lists;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      int key = work().kept.begin + warp_.row(r);
      if (key >= work().kept.end) {
        key = Lists::kVoid;
      } else if (inputs_.by_lists) {
        key = lists.key_at(
            lists.list_of(matrix.item, inputs_.first_head(matrix), work().own_query_block), key);
        if (key == Lists::kPastTheEnd) raise_alarm(inputs_.alarm);
      }
      own_keys_[r] = key < inputs_.geometry.keys ? key : Lists::kVoid;
    }
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int key = own_keys_[r];
      const bool wanted = key >= 0 && work().passing_rows > 0;
      warp_.keep(keys_, r, inputs_.k, matrix.item, inputs_.key_head(matrix), key, wanted);
      warp_.keep(values_, r, inputs_.v, matrix.item, inputs_.value_head(matrix), key, wanted);
    }
  }

  // Each lane follows one row of a step. It asks for its block of queries a step early.
  static ATTENTILE_DEVICE int passing_row(int step) { return step * kRows + lane_index() % kRows; }

  ATTENTILE_DEVICE void look_up(int step) {
    query_block_ = work().own_query_block;
    if (!inputs_.by_lists && passing_row(step) < work().passing_rows)
      query_block_ = work().query_blocks[inputs_.list_rows.divide(passing_row(step)).quotient];
  }

  ATTENTILE_DEVICE void gather(int step, int stage) {
    const Matrix matrix = work().matrix;
    Row own =
        inputs_.row_at(matrix, query_block_, inputs_.list_rows.divide(passing_row(step)).remainder);
    if (passing_row(step) >= work().passing_rows || own.query >= inputs_.geometry.queries)
      own.query = -1;
    look_up(step + 1);
    warp_.gather(stage, inputs_.q.columns, inputs_.grad_out.columns, [&](int row) {
      const int head = __shfl_sync(kWholeWarp, own.head, row);
      const int query = __shfl_sync(kWholeWarp, own.query, row);
      return RowPair<Element>{inputs_.q.row<Element>(matrix.item, head, query),
                              inputs_.grad_out.row<Element>(matrix.item, head, query), query >= 0};
    });
    if (threadIdx.x < kRows) gather_facts(facts_in(stage), matrix.item, own);
  }

  ATTENTILE_DEVICE void gather_facts(RowFacts& facts, int item, Row row) const {
    const bool exists = row.query >= 0;
    row.query = larger(row.query, 0);
    const QueryBlock& block = inputs_.block_of(item, row);
    const auto copy = [&](const auto* target, const auto* source) {
      copy_word(shared_address(target + threadIdx.x), source + row.query % QueryBlock::kQueries,
                exists);
    };
    copy(facts.shift, block.shift);
    copy(facts.reference, block.reference);
    copy(facts.delta, block.delta);
    copy(facts.key_begin, block.key_begin);
    copy(facts.key_end, block.key_end);
    if (inputs_.mask.present())
      facts.mask_row[threadIdx.x] = inputs_.mask.strides.offset(item, row.head, row.query);
  }

  ATTENTILE_DEVICE void add_step(int stage) {
    Scores products[] = {keys_.template times<true>(warp_.keys_in(stage)),
                         values_.template times<true>(warp_.values_in(stage))};
    warp_.add_slices(products);
    Scores& scores = products[0];
    Scores& gradients = products[1];
    const RowFacts& facts = facts_in(stage);
    gradients.for_each(
        [&](float& gradient, int, int column) { gradient -= column_entry(facts.delta, column); });
    make_logits<kCapsOf<Element>>(scores, inputs_.modifiers, [&](int r, int column, float slope) {
      gradients.at(r, column) *= slope;
    });
    hide(scores, facts);
    scores.for_each([&](float& logit, int r, int column) {
      differentiate(logit, gradients.at(r, column), column_entry(facts.reference, column),
                    column_entry(facts.shift, column));
    });
    add_rows<Element>(grad_v_, scores, warp_.values_in(stage));
    add_rows<Element>(grad_k_, gradients, warp_.keys_in(stage));
  }

  ATTENTILE_DEVICE void hide(Scores& logits, const RowFacts& facts) const {
    logits.for_each([&](float& logit, int r, int column) {
      const Range<int> keys{column_entry(facts.key_begin, column),
                            column_entry(facts.key_end, column)};
      logit = holds(keys, own_keys_[r]) ? logit : -kInfinity;
    });
    const Strided<const uint8_t>& mask = inputs_.mask;
    if (!mask.present()) return;
    logits.for_each([&](float& logit, int r, int column) {
      const int64_t at =
          facts.mask_row[thread_first_column() + column] + own_keys_[r] * mask.column;
      logit = logit != -kInfinity && mask.data[at] != 0 ? logit : -kInfinity;
    });
  }

  ATTENTILE_DEVICE void store(const ResultRows& target, const SliceSums<Element>& gradient,
                              float factor) const {
    if (!target.present()) return;
    const auto place_of = [&](int row) {
      return target.row<Element>(work().matrix.item, work().matrix.group, work().kept.begin + row);
    };
    warp_.store(target, work().kept.size(), place_of, gradient, {factor, factor});
  }

  ATTENTILE_DEVICE void store_terms() const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (own_keys_[r] < 0) continue;
      float* const row = work().terms + warp_.row(r) * inputs_.term_columns();
      store_unrounded(row, inputs_.k.columns, grad_k_, r, warp_.first_column());
      store_unrounded(row + inputs_.k.columns, inputs_.v.columns, grad_v_, r, warp_.first_column());
    }
  }

  // The threads of two neighbouring rows trade a value, so that an instruction adds to whole
  // sectors: the even row's threads take the even columns of both.
  ATTENTILE_DEVICE void add_atomically(const GlobalRows& sums, int head,
                                       const SliceSums<Element>& terms) const {
    if (!sums.present()) return;
    constexpr int kRowBit = 4;
    const bool odd = (lane_index() & kRowBit) != 0;
    const int first = warp_.first_column() + thread_first_column() + (odd ? 1 : 0);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int keys[] = {__shfl_sync(kWholeWarp, own_keys_[r], lane_index() & ~kRowBit),
                          __shfl_sync(kWholeWarp, own_keys_[r], lane_index() | kRowBit)};
      using Sum = KeySum<Element>;
      Sum* const rows[] = {sums.row<Sum>(work().matrix.item, head, keys[0]) + first,
                           sums.row<Sum>(work().matrix.item, head, keys[1]) + first};
#pragma unroll
      for (int column = 0; column < kSliceFeatures<Element>; column += 8) {
        uint32_t pair[] = {__float_as_uint(terms.at(r, column)),
                           __float_as_uint(terms.at(r, column + 1))};
        exchange(pair[0], pair[1], lane_index(), kRowBit);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (keys[i] >= 0 && first + column < sums.columns)
            atomicAdd(rows[i] + column, Sum{__uint_as_float(pair[i])});
        }
      }
    }
  }

  const KeyInputs& inputs_;
  Warp<Element> warp_{inputs_.block};
  int own_keys_[kThreadRows];  // negative for a row that has none
  int query_block_;
  KeptSlice<Element> keys_;
  KeptSlice<Element> values_;
  SliceSums<Element> grad_k_;
  SliceSums<Element> grad_v_;
};

// A thread for each block of keys of each matrix.
__global__ void __launch_bounds__(kLoopThreads)
    sparse_name_pieces(const __grid_constant__ KeyInputs inputs) {
  const Pieces& pieces = inputs.pieces;
  const int key_blocks = inputs.lists.key_blocks;
  for_each_thread_task(int64_t{inputs.all_slots / pieces.slots} * key_blocks, [&](int64_t task) {
    const int matrix = static_cast<int>(task) / key_blocks;
    const int key_block = static_cast<int>(task) % key_blocks;
    const Range<int64_t> run = inputs.run_of(inputs.matrix_at(matrix), key_block);
    const int count = pieces.count(run);
    if (count == 0) return;
    int* const owners = pieces.owners + matrix * pieces.slots + inputs.first_slot(run);
    for (int piece = 0; piece < count; ++piece) owners[piece] = key_block;
  });
}

// A block for each slot. Those of one run share out its results, and add its pieces in order.
template <typename Element>
__global__ void __launch_bounds__(kLoopThreads)
    sparse_add_pieces(const __grid_constant__ KeyInputs inputs) {
  const Piece piece = inputs.piece_in(blockIdx.x);
  if (piece.count == 0) return;
  const Matrix matrix = inputs.matrix_at(blockIdx.x / inputs.pieces.slots);
  const Range<int> keys = inputs.keys_of(piece.key_block);
  const int row_quads = inputs.term_columns() / kQuad;
  for (int64_t quad = int64_t{piece.index} * kLoopThreads + threadIdx.x;
       quad < int64_t{keys.size()} * row_quads; quad += int64_t{piece.count} * kLoopThreads) {
    float4 sum{};
#pragma unroll 8
    for (int index = 0; index < piece.count; ++index) {
      const float* const results = inputs.piece_results(blockIdx.x - piece.index + index);
      add_to(sum, reinterpret_cast<const float4*>(results)[quad]);
    }
    const int key = keys.begin + static_cast<int>(quad / row_quads);
    const int column = static_cast<int>(quad % row_quads) * kQuad;
    const bool of_keys = column < inputs.k.columns;
    const ResultRows& target = of_keys ? inputs.grad_k : inputs.grad_v;
    if (!target.present()) continue;
    store_quad(target.row<Element>(matrix.item, matrix.group, key) +
                   (of_keys ? column : column - inputs.k.columns),
               sum, of_keys ? inputs.modifiers.scale : 1, target.alarm);
  }
}

void launch_by_lists(const Arguments& args, const KeyLaunch& launch, KeyInputs inputs) {
  const auto launch_wave = [&](const KeyTerms& terms) {
    inputs.terms = terms;
    launch_blocks<KeyGradients, SparseKernel::key_gradients>(
        args, launch.block, int64_t{terms.lists.size()} * launch.key_tiles, inputs);
  };
  if (launch.terms) return for_each_wave(args, *launch.terms, launch_wave);
  const int64_t lists = count_lists(args.problem, args.plan);
  const int64_t most = INT32_MAX / launch.key_tiles;  // that a grid can have
  for (int64_t first = 0; first < lists; first += most)
    launch_wave(
        {.lists = {static_cast<int>(first), static_cast<int>(smaller(first + most, lists))}});
}

}  // namespace
}  // namespace attentile::cuda::listed::portable

namespace attentile::cuda::listed {

void launch_portable_key_gradients(const Arguments& args, const KeyLaunch& launch) {
  using namespace portable;
  const LaunchArguments& dense = args.dense;
  const int64_t matrices = count_lists(args.problem, args.plan) / args.lists.query_blocks;
  const KeyInputs inputs{
      RowInputs(args),
      launch.block,
      Divisor(launch.key_tiles),
      Divisor(static_cast<int>(list_rows(args.problem))),
      dense.grad_k(),
      dense.grad_v(),
      args.plan.sums_keys,
      args.sums,
      {},
      args.inverse,
      {launch.piece_entries, launch.slots, dense.scratch<int>(launch.owners_offset),
       dense.scratch<float>(launch.pieces_offset)},
      static_cast<int>(matrices * launch.slots)};
  if (inputs.by_lists) return launch_by_lists(args, launch, inputs);

  const int64_t runs = matrices * args.lists.key_blocks;
  if (launch.slots > 0) launch_for<sparse_name_pieces, kLoopThreads>(runs, dense.stream, inputs);
  launch_blocks<KeyGradients, SparseKernel::key_gradients>(
      args, launch.block, (inputs.all_slots + runs) * launch.key_tiles, inputs);
  if (launch.slots == 0) return;
  with_any_element(dense.problem.type(), [&]<typename Element>() {
    launch_kernel<sparse_add_pieces<Element>>(inputs.all_slots, kLoopThreads, dense.stream, inputs);
  });
}

}  // namespace attentile::cuda::listed
