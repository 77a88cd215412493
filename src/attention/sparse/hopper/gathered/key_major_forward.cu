// The key-major forward pass. One kernel gives each row a softmax of its own over each tile of keys
// that it lists, and a second joins those partial results in the order of the list.
#include "attention/gpu/alarm.cuh"
#include "attention/gpu/online_softmax.cuh"
#include "attention/sparse/hopper/gathered/windows.cuh"

namespace attentile::cuda::listed::gathered {
namespace {

// Partial results lie by list, then slot (an entry, or a part of one), then strip of 32 columns,
// then row. A vector holds what one thread has of a strip, which is two columns out of every eight.
constexpr int kStripColumns = 32;
constexpr int kStripVectors = 4;

struct ForwardParameters {
  WindowInputs inputs;
  int key_panels;
  int value_panels;
  bool plain;      // no mask or softcap, and a scale that the softmax can fold
  float2* totals;  // the reference and the sum of the weights
  uint4* partials;
  Divisor strips;
  ResultRows out;
  RowStatistics statistics;

  // The number of a row's first vector in a slot's first strip.
  ATTENTILE_DEVICE int first_vector(int slot, int row) const {
    return (slot * strips.value() * inputs.list_rows.value() + row) * kStripVectors;
  }
  ATTENTILE_DEVICE int strip_vectors() const { return inputs.list_rows.value() * kStripVectors; }

  // Shared memory has the keys, the values, each group's queries and the KeyWork.
  ATTENTILE_HOST_DEVICE int queries_offset(int keys, int group) const {
    return (key_panels + value_panels) * keys * kPanelRowBytes + group * key_panels * kPanelBytes;
  }
};

// Each warpgroup takes every other step, and waits for each of its products. The tensor cores have
// the other groups of the multiprocessor to keep them busy.
template <typename Element, int kKeys>
class Forward {
 public:
  ATTENTILE_DEVICE explicit Forward(const ForwardParameters& parameters)
      : parameters_(parameters) {}

  ATTENTILE_DEVICE void run() {
    if (threadIdx.x == 0) work() = KeyWork(inputs_, kKeys);
    __syncthreads();
    const int steps = warp_uniform(ceil_div(work().rows, int{kRows}));
    if (steps == 0) return;
    entry_ = work().own_entry(inputs_, group_);
    const Matrix matrix = work().window.matrix;
    const bool of_keys = group_ == 0;
    copy_keys<Element, kKeys>(of_keys ? key_panel(0) : value_panel(0),
                              of_keys ? parameters_.key_panels : parameters_.value_panels,
                              of_keys ? inputs_.k : inputs_.v,
                              of_keys ? inputs_.key_head(matrix) : inputs_.value_head(matrix),
                              work());
    PassingRow row = gather(group_);
    wait_for_all_copies();
    share_writes();
#pragma unroll 1
    for (int step = group_; step < steps; step += kGroups) {
      Range<int> keys;
      if (row.query >= 0)
        keys = inputs_.geometry.keys_of(work().item(), row.head, row.query).intersect(work().keys);
      auto scores = find_scores<Element, kKeys>(queries(), key_panel(0), parameters_.key_panels);
      __syncwarp();
      const PassingRow next = gather(step + kGroups);
      attend(scores, row, keys);
      row = next;
      wait_for_all_copies();
      __syncwarp();
    }
  }

 private:
  static constexpr int kKeyPanelBytes = kKeys * kPanelRowBytes;

  static ATTENTILE_DEVICE char* memory() { return &dynamic_shared_memory<char>(); }
  ATTENTILE_DEVICE KeyWork& work() const {
    return *reinterpret_cast<KeyWork*>(memory() + parameters_.queries_offset(kKeys, kGroups));
  }
  ATTENTILE_DEVICE uint32_t key_panel(int panel) const {
    return shared_address(memory()) + panel * kKeyPanelBytes;
  }
  ATTENTILE_DEVICE uint32_t value_panel(int panel) const {
    return key_panel(parameters_.key_panels + panel);
  }
  ATTENTILE_DEVICE uint32_t queries() const {
    return key_panel(0) + parameters_.queries_offset(kKeys, group_);
  }

  ATTENTILE_DEVICE PassingRow gather(int step) {
    const PassingRow row = work().own_row(inputs_, step, entry_);
    gather_rows<Element>(queries(), parameters_.key_panels, inputs_.q, work().item(), row);
    entry_ = work().own_entry(inputs_, step + kGroups);
    return row;
  }

  ATTENTILE_DEVICE void hide(Accumulator<kKeys>& logits, Row row, Range<int> keys) const {
    ShownKeys<kKeys> shown;
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      shown.find_in_run(r, inputs_, work().item(), {of_row(row.head, r), of_row(row.query, r)},
                        {of_row(keys.begin, r), of_row(keys.end, r)}, work().keys.begin);
    }
    shown.hide_others(logits);
  }

  ATTENTILE_DEVICE void attend(Accumulator<kKeys>& scores, const PassingRow& row,
                               Range<int> keys) const {
    const bool plain =
        __all_sync(kWholeWarp, parameters_.plain && (keys.size() == kKeys || row.query < 0));
    if (!plain) {
      make_logits<Caps::quick>(scores, inputs_.modifiers, [](int, int, float) {});
      hide(scores, row, keys);
    }
    OnlineSoftmax softmax;
    float factors[kThreadRows];
    softmax.update(scores, plain ? inputs_.modifiers.scale : 1, factors);
    Fragments<Element, kKeys> weights;
    weights.round_from(scores);
    int places[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const float sum = checked_sum(row_total(softmax.totals().partial_sum[r]), {0, plain ? 1 : 0});
      const int slot = of_row(row.query >= 0 ? row.slot : -1, r);
      const int in_list = of_row(row.in_list, r);
      places[r] = slot < 0 ? -1 : parameters_.first_vector(slot, in_list) + lane_index() % 4;
      if (slot >= 0 && lane_index() % 4 == 0) {
        parameters_.totals[slot * inputs_.list_rows.value() + in_list] = {
            softmax.totals().reference[r], sum};
      }
      factors[r] = __fdividef(1, sum);
    }
#pragma unroll
    for (int panel = 0; panel < kMostPanels; ++panel) {
      if (panel >= parameters_.value_panels) break;
      Accumulator<kPanelColumns> output;
      start_product<Element>(output, Into::overwrite, weights,
                             SharedOperand<kKeys, kKeys, true>{value_panel(panel)});
      output.finish();
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) store(output, r, factors[r], places[r], panel);
    }
  }

  ATTENTILE_DEVICE void store(const Accumulator<kPanelColumns>& output, int r, float factor,
                              int place, int panel) const {
#pragma unroll
    for (int column = 0; column < kPanelColumns; column += kStripColumns) {
      const auto word = [&](int offset) {
        return pack_pair<Element>(output.at(r, column + offset) * factor,
                                  output.at(r, column + offset + 1) * factor);
      };
      const int strip = (panel * kPanelColumns + column) / kStripColumns;
      const uint4 vector{word(0), word(8), word(16), word(24)};
      uint4* const target = parameters_.partials + (place + strip * parameters_.strip_vectors());
      if (place >= 0 && strip < parameters_.strips.value()) *target = vector;
    }
  }

  const ForwardParameters& parameters_;
  const WindowInputs& inputs_ = parameters_.inputs;
  const int group_ = warp_index() / kGroupWarps;
  int entry_;  // of this lane's row in the next step to be gathered
};

template <typename Element, int kKeys>
__global__ void __launch_bounds__(kThreads, 2)
    sparse_key_major_forward(const __grid_constant__ ForwardParameters parameters) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Forward<Element, kKeys>(parameters).run();
}

// The sum of one vector of a row's partial results.
template <typename Element>
struct JoinedVector {
  static constexpr int kBatch = 8;  // slots whose loads are in flight together
  float reference = -kInfinity;
  float sum = 0;
  float output[8] = {};

  // A slot whose sum is 0 must have a vector of zeros.
  ATTENTILE_DEVICE void add(const float2 (&totals)[kBatch], const uint4 (&vectors)[kBatch]) {
    const float earlier = reference;
#pragma unroll
    for (const float2& total : totals) reference = fmaxf(reference, total.x);
    sum *= weight_of_part(earlier, reference);
#pragma unroll
    for (float& value : output) value *= weight_of_part(earlier, reference);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = totals[i].y * weight_of_part(totals[i].x, reference);
      const uint32_t words[] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
      sum += weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack_pair<Element>(words[j]);
        output[2 * j] = fmaf(pair.x, weight, output[2 * j]);
        output[2 * j + 1] = fmaf(pair.y, weight, output[2 * j + 1]);
      }
    }
  }
};

// A thread for each vector of each row. The last go first, as they may still be in the L2 cache.
template <typename Element>
__global__ void __launch_bounds__(kThreads, 3)
    sparse_key_major_join(const __grid_constant__ ForwardParameters parameters) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const WindowInputs& inputs = parameters.inputs;
  const int vector = threadIdx.x % kStripVectors;
  const auto [number, in_list] = inputs.list_rows.divide(
      ((gridDim.x - 1 - blockIdx.x) * kThreads + threadIdx.x) / kStripVectors);
  const auto [wave_list, strip] = parameters.strips.divide(number);
  const auto [rank, in_window] = inputs.window_lists.divide(wave_list);
  const auto [matrix, first_list] = inputs.window_at(inputs.windows.begin + rank);
  const Row row = inputs.row_at(matrix, first_list + in_window, in_list);
  if (rank >= inputs.windows.size() || row.query >= inputs.geometry.queries) return;

  using Joined = JoinedVector<Element>;
  const int64_t list = inputs.lists.list_of(matrix.item, row.head, first_list + in_window);
  const int slots = inputs.lists.entries * inputs.parts.value();
  Joined joined;
#pragma unroll 1
  for (int first = 0; first < slots; first += Joined::kBatch) {
    const auto slot = [&](int i) { return smaller(first + i, slots - 1); };
    float2 totals[Joined::kBatch];
    uint4 vectors[Joined::kBatch];
#pragma unroll
    for (int i = 0; i < Joined::kBatch; ++i) {
      const int block = inputs.lists.block_at(list, inputs.parts.divide(slot(i)).quotient);
      const float2 total =
          parameters.totals[(wave_list * slots + slot(i)) * inputs.list_rows.value() + in_list];
      totals[i] = block >= 0 && first + i < slots ? total : float2{-kInfinity, 0};
    }
#pragma unroll
    for (int i = 0; i < Joined::kBatch; ++i) {
      const int place = parameters.first_vector(wave_list * slots + slot(i), in_list) +
                        strip * parameters.strip_vectors() + vector;
      vectors[i] = stream_vector(parameters.partials + place, totals[i].y != 0);
    }
    joined.add(totals, vectors);
  }

  const RowResult result =
      finish_row(inputs.modifiers, matrix.item, row.head, joined.reference, joined.sum);
  if (strip == 0 && vector == 0) {
    parameters.statistics.write(matrix.item, row.head, row.query, result.reference,
                                result.log_sum());
  }
  Element* const out = parameters.out.row<Element>(matrix.item, row.head, row.query);
  FiniteCheck<Element> check;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int column = strip * kStripColumns + j * 8 + vector * 2;
    if (column >= parameters.out.columns) break;
    const uint32_t word = pack_pair<Element>(joined.output[2 * j] * result.factor,
                                             joined.output[2 * j + 1] * result.factor);
    *reinterpret_cast<uint32_t*>(out + column) = word;
    check.add(word);
  }
  if (check.failed()) raise_alarm(inputs.alarm);
}

template <typename Element, int kKeys>
void launch_wave(const ForwardParameters& parameters, void* stream) {
  constexpr size_t kMostBytes =
      kMostPanels * (2 * kKeys * kPanelRowBytes + kGroups * kPanelBytes) + sizeof(KeyWork);
  const WindowInputs& inputs = parameters.inputs;
  launch_kernel<sparse_key_major_forward<Element, kKeys>>(
      {.blocks = inputs.count_blocks(),
       .threads = kThreads,
       .shared_bytes = parameters.queries_offset(kKeys, kGroups) + sizeof(KeyWork),
       .shared_limit = kMostBytes,
       .early = true},
      stream, parameters);
  const int vectors = inputs.windows.size() * inputs.window_lists.value() *
                      inputs.list_rows.value() * parameters.strips.value() * kStripVectors;
  launch_kernel<sparse_key_major_join<Element>>(
      {.blocks = ceil_div(vectors, kThreads), .threads = kThreads, .early = true}, stream,
      parameters);
}

}  // namespace
}  // namespace attentile::cuda::listed::gathered

namespace attentile::cuda::listed {

void launch_key_major_forward(const Arguments& args, const KeyMajorSparsePlan& plan) {
  using namespace gathered;
  const LaunchArguments& dense = args.dense;
  const AttentionProblem& problem = dense.problem;
  const WindowInputs inputs(args, plan);
  ForwardParameters parameters{
      inputs,
      ceil_div(inputs.k.columns, kPanelColumns),
      ceil_div(inputs.v.columns, kPanelColumns),
      !inputs.mask.present() && problem.softcap == 0 && scale_folds(problem.scale),
      dense.scratch<float2>(plan.totals_offset),
      dense.scratch<uint4>(plan.partials_offset),
      Divisor(plan.partial_columns / kStripColumns),
      dense.out(),
      dense.statistics()};
  for (int first = 0; first < plan.windows; first += plan.wave_windows) {
    parameters.inputs.windows = {first, smaller(first + plan.wave_windows, plan.windows)};
    with_kernel<2>(problem.type(), plan.tile_keys / 128, [&]<typename Element, int kIndex>() {
      launch_wave<Element, 64 << kIndex>(parameters, dense.stream);
    });
  }
}

}  // namespace attentile::cuda::listed
