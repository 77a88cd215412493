// The tile product. The shapes that it is meant for are bound by reading or writing a score matrix,
// so blocks are small: three share a multiprocessor, and one's stores overlap the others' products.
#include "base/cuda/runtime/launch.cuh"
#include "base/cuda/tile/warp_roles.cuh"
#include "products/gpu/launches.hpp"
#include "products/gpu/result_writer.cuh"
#include "products/portable/warp_sums.cuh"

namespace attentile::cuda::products_kernels {
namespace {

using products::BlockTask;
using products::kStages;
using products::kTileColumns;
using products::kTileRows;
using products::Triangle;

struct Parameters {
  products::Product product;
  products::Schedule schedule;
  products::ProductData data;
  float4* parts;
  int64_t first_block;
};

// Calls visit(four sums, their place) for this thread's sums of one block's part. The workspace
// holds them in the order of the registers.
template <typename Visit>
ATTENTILE_DEVICE void for_each_of_part(Sums& sums, const Parameters& parameters, int64_t block,
                                       Visit visit) {
  constexpr int kSlabVectors = Accumulator<kTileColumns>::kValues / 4;
  float4* const first = parameters.parts + block * (kTileRows * kTileColumns / 4) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < Grid::kSlabs * kSlabVectors; ++i) {
    visit(sums.slabs[i / kSlabVectors].values + i % kSlabVectors * 4, first[i * kThreads]);
  }
}

// A place in a block's sequence of steps, which runs on from one tile into the next.
template <int kTerms>
struct Cursor {
  int column;
  int step = 0;
  int term;
  int64_t summand;

  ATTENTILE_DEVICE explicit Cursor(const BlockTask& task)
      : column(task.first_column), term(task.first_term), summand(task.first_summand) {}

  // Only a block that sums whole tiles has more than one.
  ATTENTILE_DEVICE void advance(const BlockTask& task) {
    term += kTerms;
    if (term >= task.terms.end) {
      term = task.terms.begin;
      ++summand;
    }
    if (++step < task.steps) return;
    column += task.column_step;
    step = 0;
    summand = 0;
  }
};

template <typename Element, bool kLeftTransposed, bool kRightTransposed>
class Pipeline {
 public:
  struct Shared {
    FactorTile<Element, kTileRows, kLeftTransposed> left[kStages];
    FactorTile<Element, kTileColumns, kRightTransposed> right[kStages];
    // Here, because float32 has no registers to spare.
    BlockTask task;
    products::Operands<int64_t> item;
  };
  static_assert(sizeof(Shared) == products::kSharedBytes &&
                sizeof(Shared::right[0]) >= kStagingBytes<Grid>);

  static ATTENTILE_DEVICE Shared& shared() { return dynamic_shared_memory<Shared>(); }

  ATTENTILE_DEVICE explicit Pipeline(const Parameters& parameters)
      : product_(parameters.product),
        data_(parameters.data),
        task_(shared().task),
        keeps_left_(parameters.schedule.keeps_left),
        loaded_(task_),
        used_(task_) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) start_copies(stage);
  }

  ATTENTILE_DEVICE void add_next_step(Sums& sums) {
    auto& left = shared().left[keeps_left_ ? used_.step : stage_];
    auto& right = shared().right[stage_];
    wait_for_copies<kStages - 2>();
    if (loads_left(used_)) left.apply(product_.layouts.left.map, task_.terms.end - used_.term);
    right.apply(product_.layouts.right.map, task_.terms.end - used_.term);
    __syncthreads();
    start_copies(previous_stage());
    add_step<Element>(sums, left, right);
    used_.advance(task_);
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
  }

  // The stage that was used last. No copy goes there before the next step's barrier.
  ATTENTILE_DEVICE unsigned char* borrow_stage() {
    __syncthreads();
    return shared().right[previous_stage()].bytes();
  }

 private:
  static constexpr int kTerms = products::terms_in_step(sizeof(Element));

  ATTENTILE_DEVICE int previous_stage() const { return stage_ == 0 ? kStages - 1 : stage_ - 1; }

  // A left factor that is kept lies in the stages of the first tile's steps.
  ATTENTILE_DEVICE bool loads_left(const Cursor<kTerms>& at) const {
    return at.column == task_.first_column;
  }

  ATTENTILE_DEVICE void start_copies(int stage) {
    if (loaded_.column < task_.live_columns && task_.steps > 0) {
      const products::Operands<int64_t> summand = product_.summands.offsets(loaded_.summand);
      const int terms = task_.terms.end - loaded_.term;
      if (loads_left(loaded_)) {
        const MatrixLayout& layout = product_.layouts.left;
        const int64_t first = shared().item.left + summand.left + task_.first_row * layout.outer +
                              loaded_.term * layout.inner;
        Patch<Element> patch{reinterpret_cast<const Element*>(data_.left) + first, layout.outer,
                             layout.inner, static_cast<int>(product_.rows) - task_.first_row,
                             terms};
        const int diagonal = static_cast<int>(product_.diagonal) + task_.first_row - loaded_.term;
        if (product_.triangle == Triangle::left_lower) patch.highest = diagonal;
        if (product_.triangle == Triangle::left_upper) patch.lowest = diagonal;
        shared().left[stage].load(patch, layout.vectors);
      }
      const MatrixLayout& layout = product_.layouts.right;
      const int64_t first = shared().item.right + summand.right + loaded_.column * layout.outer +
                            loaded_.term * layout.inner;
      shared().right[stage].load(
          {reinterpret_cast<const Element*>(data_.right) + first, layout.outer, layout.inner,
           task_.live_columns - loaded_.column, terms},
          layout.vectors);
      loaded_.advance(task_);
    }
    commit_copies();
  }

  const products::Product& product_;
  const products::ProductData& data_;
  const BlockTask& task_;
  bool keeps_left_;
  Cursor<kTerms> loaded_;
  Cursor<kTerms> used_;
  int stage_ = 0;
};

template <typename Element, bool kLeftTransposed, bool kRightTransposed>
__global__ void __launch_bounds__(kThreads, 3)
    tile_product(const __grid_constant__ Parameters parameters) {
  const products::Product& product = parameters.product;
  const int64_t block = parameters.first_block + blockIdx.x;
  using Steps = Pipeline<Element, kLeftTransposed, kRightTransposed>;
  BlockTask& task = Steps::shared().task;
  products::Operands<int64_t>& item = Steps::shared().item;
  if (threadIdx.x == 0) {
    task = BlockTask(product, parameters.schedule, block, products::terms_in_step(sizeof(Element)));
    item = product.items.offsets(task.item);
  }
  __syncthreads();
  Steps pipeline(parameters);
#pragma unroll 1
  for (int column = task.first_column; column < task.end_column; column += task.column_step) {
    Sums sums;
    sums.clear();
#pragma unroll 1
    for (int step = column < task.live_columns ? task.steps : 0; step > 0; --step) {
      pipeline.add_next_step(sums);
    }
    if (parameters.schedule.parts == 1) {
      ResultWriter<Element, Grid>(product, parameters.data, item, task.first_row, column,
                                  pipeline.borrow_stage())
          .write(sums);
    } else {
      for_each_of_part(sums, parameters, block, [](const float* four, float4& place) {
        place = {four[0], four[1], four[2], four[3]};
      });
    }
  }
}

// Adds up the parts of one tile, in order, and writes it.
template <typename Element>
__global__ void __launch_bounds__(kThreads)
    sum_product_parts(const __grid_constant__ Parameters parameters) {
  __shared__ uint4 staging[kStagingBytes<Grid> / sizeof(uint4)];
  const products::Product& product = parameters.product;
  const int64_t parts = parameters.schedule.parts;
  const int64_t first = (parameters.first_block + blockIdx.x) * parts;
  const BlockTask task(product, parameters.schedule, first,
                       products::terms_in_step(sizeof(Element)));
  if (task.first_column >= task.end_column) return;
  Sums sums;
  sums.clear();
#pragma unroll 1
  for (int64_t block = first; block < first + parts; ++block) {
    for_each_of_part(sums, parameters, block, [](float* four, float4 part) {
      four[0] += part.x;
      four[1] += part.y;
      four[2] += part.z;
      four[3] += part.w;
    });
  }
  const products::Operands<int64_t> item = product.items.offsets(task.item);
  ResultWriter<Element, Grid>(product, parameters.data, item, task.first_row, task.first_column,
                              reinterpret_cast<unsigned char*>(staging))
      .write(sums);
}

template <auto kKernel, size_t kSharedBytes = 0>
void launch_blocks(int64_t blocks, Parameters parameters, void* stream) {
  constexpr int64_t kLargestGrid = 1 << 30;
  for (; parameters.first_block < blocks; parameters.first_block += kLargestGrid) {
    launch_kernel<kKernel, kSharedBytes>(smaller(blocks - parameters.first_block, kLargestGrid),
                                         kThreads, stream, parameters);
  }
}

}  // namespace

void launch_portable_product(const products::Product& product, const products::Schedule& schedule,
                             const products::ProductData& data, std::byte* workspace,
                             void* stream) {
  const Parameters parameters{product, schedule, data, reinterpret_cast<float4*>(workspace), 0};
  const int64_t blocks = schedule.blocks(product);
  with_any_element(product.type, [&]<typename Element>() {
    with_flag(product.layouts.left.transposed, [&]<bool kLeft>() {
      with_flag(product.layouts.right.transposed, [&]<bool kRight>() {
        launch_blocks<tile_product<Element, kLeft, kRight>, products::kSharedBytes>(
            blocks, parameters, stream);
      });
    });
    if (schedule.parts == 1) return;
    launch_blocks<sum_product_parts<Element>>(blocks / schedule.parts, parameters, stream);
  });
}

}  // namespace attentile::cuda::products_kernels
