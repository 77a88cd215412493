#include "linear/steps.hpp"

#include <limits>
#include <optional>

#include "base/planning.hpp"
#include "base/staging.hpp"
#include "base/swizzle.hpp"

namespace attentile {
namespace {

// Rows of partial results are padded to this, so that a kernel writes whole vectors of any type.
constexpr int64_t kPartColumns = 8;

bool has_vector_rows(Layout layout, const MatrixShape& shape) {
  WorkspaceLayout unused;
  return !stage_if_needed(layout, shape, Staging::Direction::out, unused).needed();
}

int64_t part_pitch(int64_t columns, bool fits) {
  return columns == 1 && fits ? 1 : round_up(columns, kPartColumns);
}

// Where a step writes a result: the caller's tensor itself, or parts that are then summed into it.
struct Destination {
  HeadView written;
  PartSum sum;
};

class StepMaker {
 public:
  StepMaker(const LinearProblem& problem, const SweepTiling& tiling, const LinearData& data,
            const WorkspaceBuffers& buffers, StepRunner& runner)
      : problem_(problem),
        tiling_(tiling),
        buffers_(buffers),
        runner_(runner),
        // With no query head the state still evolves, in sweeps that have no query.
        heads_(larger(problem.query_heads, problem.key_heads)),
        group_(problem.key_heads > 0 ? heads_ / problem.key_heads : 1) {
    for_each_linear_operand(
        [](const char*, HeadView& view, const Layout& layout, void* address) {
          view = {.data = static_cast<std::byte*>(address), .layout = layout};
        },
        given_, problem.layouts, data);
    if (!problem.packed() || !tiling.packs) return;
    packed_ = lay_out_packed(problem, data, new_sweep(SweepKind::out), tiling, buffers_);
    runner_.run(*packed_);
  }

  int64_t bytes() const { return buffers_.layout.bytes(); }

  void forward() {
    Sweep sweep = new_sweep(SweepKind::out);
    sweep.normalizes = problem_.normalize;
    sweep.eps = problem_.eps;
    sweep.tracks_sum = problem_.normalize || given_.final_k_sum.present();
    sweep.denominators = given_.denominators;
    const StateView final{first_of_group(given_.final_kv), first_of_group(given_.final_k_sum)};
    find_starts(sweep, initial_state(), final);
    produce(sweep, problem_.query_heads > 0 ? given_.out : HeadView{}, heads_, problem_.queries);
  }

  void backward() {
    if (problem_.normalize) find_row_factors();
    const bool traced = given_.grad_log_decay.present();

    Sweep queries = new_sweep(SweepKind::grad_q);
    if (traced) queries.trace = first_of_group(new_trace(queries, problem_.key_heads));
    if (traced || given_.grad_q.present()) {
      find_starts(queries, initial_state(), {});
      produce(queries, given_.grad_q, heads_, problem_.queries);
    }

    const Destination initial_kv = state_gradient(given_.grad_initial_kv, problem_.value_features);
    const Destination initial_k_sum = state_gradient(given_.grad_initial_k_sum, 1);
    const StateView initial{initial_kv.written, initial_k_sum.written};
    Sweep keys = new_sweep(SweepKind::grad_k);
    if (traced) keys.trace = new_trace(keys, heads_);
    if (traced || initial.present() || given_.grad_k.present() || given_.grad_v.present()) {
      const StateView final{given_.grad_final_kv, given_.grad_final_k_sum};
      find_starts(keys, first_of_group(final), initial);
      produce(keys, given_.grad_k, problem_.key_heads, problem_.keys);
      produce_grad_v(keys);
      finish(initial_kv);
      finish(initial_k_sum);
    }
    if (traced) produce_grad_log_decay(queries, keys.trace);
  }

 private:
  // What the states have in place of the batch.
  BatchShape state_batch() const {
    return packed_ ? BatchShape{1, {problem_.sequences, 1, 1, 1, 1}} : problem_.batch;
  }

  HeadView shared(HeadView view) const {
    view.group = group_;
    return view;
  }

  HeadView first_of_group(HeadView view) const {
    view.first_only = group_ > 1;
    return shared(view);
  }

  StateView first_of_group(const StateView& state) const {
    return {first_of_group(state.matrix), first_of_group(state.sum)};
  }

  StateView initial_state() const {
    return {shared(given_.initial_kv), shared(given_.initial_k_sum)};
  }

  // A dense [batch..., heads, parts, rows, columns].
  HeadView new_buffer(int64_t heads, int64_t parts, int64_t rows, int64_t columns,
                      ElementType type = ElementType::absent) {
    return new_buffer(problem_.batch, heads, parts, rows, columns, type);
  }

  HeadView new_buffer(const BatchShape& batch, int64_t heads, int64_t parts, int64_t rows,
                      int64_t columns, ElementType type = ElementType::absent) {
    HeadView view;
    Layout& layout = view.layout;
    layout.type = type != ElementType::absent ? type : wide_type(problem_.type());
    view.data = buffers_.take({batch.count(), heads, parts, rows, columns, size_of(layout.type)});
    if (batch.count() == 0 || heads == 0) return view;
    layout.column = 1;
    layout.row = columns;
    view.part = rows * columns;
    layout.head = parts * view.part;
    int64_t stride = heads * layout.head;
    for (int axis = batch.axes - 1; axis >= 0; --axis) {
      layout.batch[axis] = stride;
      stride *= batch.sizes[axis];
    }
    return view;
  }

  StateView new_states(int64_t heads, int64_t parts) {
    const int64_t rows = problem_.key_features;
    const int64_t columns = problem_.value_features;
    StateView state;
    state.sum = state.matrix = new_buffer(heads, parts, rows * (columns + 1), 1);
    state.matrix.layout.row = columns;
    if (state.sum.data != nullptr)
      state.sum.data += rows * columns * size_of(state.sum.layout.type);
    return state;
  }

  StateView new_trace(const Sweep& sweep, int64_t heads) {
    const int64_t parts = sweep.trace_parts();
    if (!sweep.compact_trace) return new_states(heads, parts);
    const int64_t x_width = sweep.x_columns <= kPanelColumns ? kPanelColumns : tiling_.x_width;
    return {new_buffer(heads, parts, sweep.x_slices * sweep.u_slices, x_width * tiling_.u_width,
                       ElementType::bfloat16),
            new_buffer(heads, parts, problem_.key_features, 1)};
  }

  Sweep new_sweep(SweepKind kind) const {
    const MappedView q{given_.q, problem_.feature_map};
    const MappedView k{shared(given_.k), problem_.feature_map};
    const MappedView v{shared(given_.v)};
    const MappedView grad_out{given_.grad_out};
    const MappedView roles[][4] = {
        {q, k, v, {}}, {grad_out, v, k, q}, {v, grad_out, q, k}, {k, q, grad_out, {}}};
    const auto& [x, y, u, gate] = roles[static_cast<int>(kind)];

    Sweep sweep;
    sweep.kind = kind;
    sweep.batch = problem_.batch;
    sweep.heads = heads_;
    sweep.queries = problem_.query_heads > 0 ? problem_.queries : 0;
    sweep.keys = problem_.keys;
    sweep.tokens = sweep.reversed() ? problem_.keys : problem_.queries;
    sweep.x_columns = sweep.u_is_key_sized() ? problem_.value_features : problem_.key_features;
    sweep.u_columns = sweep.u_is_key_sized() ? problem_.key_features : problem_.value_features;
    sweep.emits = true;
    sweep.absorbs = problem_.causal;
    sweep.tracks_sum =
        sweep.u_is_key_sized() && (problem_.normalize || given_.grad_final_k_sum.present() ||
                                   given_.grad_initial_k_sum.present());
    sweep.x_slices = larger<int64_t>(ceil_div(sweep.x_columns, tiling_.x_width), 1);
    sweep.u_slices = larger<int64_t>(ceil_div(sweep.u_columns, tiling_.u_width), 1);
    sweep.x = x;
    sweep.y = y;
    sweep.u = u;
    sweep.gate = gate;
    sweep.log_decay = shared(given_.log_decay);
    sweep.key_lengths = given_.key_lengths;
    sweep.factors = factors_;
    sweep.extras = extras_;
    sweep.scale = problem_.scale;
    sweep.compact_trace = tiling_.compact_traces;
    if (!packed_) {
      choose_segments(sweep, tiling_);
      return sweep;
    }
    sweep.packed = true;
    sweep.runs = packed_->runs;
    sweep.packed_parts = packed_->stretches;
    sweep.segments = packed_->segments;
    sweep.segment_tokens = smaller<int64_t>(packed_->segment_tokens, problem_.keys);
    return sweep;
  }

  void run_tasks(const auto& step) {
    if (step.tasks() > std::numeric_limits<int32_t>::max()) {
      fail(Fault::unsupported, "the call has ", step.tasks(),
           " pieces of work (batch items times heads times tiles); the limit is 2^31 - 1");
    }
    if (step.tasks() > 0) runner_.run(step);
  }

  // Sees to it that each segment of the sweep has its start, and that `final` gets written.
  void find_starts(Sweep& sweep, const StateView& initial, const StateView& final) {
    if (problem_.causal && sweep.segments == (packed_ ? problem_.sequences : 1)) {
      sweep.start = initial;
      sweep.end = final;
      for (HeadView* view :
           {&sweep.start.matrix, &sweep.start.sum, &sweep.end.matrix, &sweep.end.sum}) {
        if (packed_) view->part = view->layout.batch[0];
      }
      return;
    }
    Sweep sums = sweep;
    SegmentScan scan{.batch = state_batch(),
                     .key_features = problem_.key_features,
                     .value_features = problem_.value_features,
                     .reversed = sweep.reversed(),
                     .tracks_sum = sweep.tracks_sum,
                     .total_only = !problem_.causal,
                     .first_segments = packed_ ? packed_->first_segments : nullptr,
                     .states = {},
                     .segment_decay = {},
                     .initial = initial,
                     .final = final};
    sums.emits = false;
    sums.absorbs = true;
    sums.tokens = sweep.reversed() ? problem_.queries : problem_.keys;
    sums.trace = {};
    if (!sweep.reversed()) {  // the query heads of a group have the same state
      sums.heads = problem_.key_heads;
      for (HeadView* view : {&sums.y.view, &sums.u.view, &sums.log_decay, &scan.initial.matrix,
                             &scan.initial.sum, &scan.final.matrix, &scan.final.sum}) {
        view->group = 1;
      }
    }
    if (problem_.causal && !sweep.reversed() && !final.present()) {
      sums.tokens = (sums.segments - 1) * sums.segment_tokens;  // nothing follows the last
    }
    if (!problem_.causal && !packed_) choose_segments(sums, tiling_);
    sweep.start = sums.end = new_states(sums.heads, sums.segments);
    if (given_.log_decay.present()) {
      sums.segment_decay = new_buffer(sums.heads, sums.segments, 1, 1, ElementType::float64);
    }
    run_tasks(sums);

    scan.heads = sums.heads;
    scan.segments = sums.segments;
    scan.states = sums.end.matrix;
    scan.segment_decay = sums.segment_decay;
    if (packed_) scan.states.layout.batch[0] = scan.segment_decay.layout.batch[0] = 0;
    if (sums.tasks() > 0 && scan.elements() > 0) runner_.run(scan);
    for (HeadView* view : {&sweep.start.matrix, &sweep.start.sum}) {
      if (!sweep.reversed()) view->group = group_;
      if (!problem_.causal && !packed_) view->part = 0;
    }
  }

  // `heads` is how many the target has, unless it is a gradient that broadcasts.
  PartSum new_sum(const HeadView& target, int64_t heads, int64_t rows, int64_t columns,
                  bool is_state = false) const {
    PartSum sum;
    sum.kept = sum.summed = is_state ? state_batch() : problem_.batch;
    for (int axis = 0; axis < problem_.batch.axes; ++axis) {
      const bool broadcasts = problem_.backward && target.layout.batch[axis] == 0;
      (broadcasts ? sum.kept : sum.summed).sizes[axis] = 1;
    }
    sum.heads = problem_.backward && target.layout.head == 0 ? 1 : heads;
    sum.group = sum.heads > 0 ? heads_ / sum.heads : 0;
    sum.rows = rows;
    sum.columns = columns;
    sum.target = target;
    return sum;
  }

  Destination destination_of(PartSum sum, bool fits, int64_t pitch, bool is_state = false) {
    if (!sum.target.present()) return {};
    if (fits && sum.summed.count() == 1 && sum.group == 1 && sum.count == 1)
      return {sum.target, {}};
    sum.parts =
        new_buffer(is_state ? state_batch() : problem_.batch, heads_, sum.count, sum.rows, pitch);
    return {sum.parts, sum};
  }

  void finish(const Destination& destination) {
    const PartSum& sum = destination.sum;
    if (sum.kept.count() * sum.heads * sum.rows > 0) runner_.run(sum);
  }

  Destination state_gradient(const HeadView& target, int64_t columns) {
    return destination_of(new_sum(target, problem_.key_heads, problem_.key_features, columns, true),
                          true, part_pitch(columns, true), true);
  }

  // Runs the sweep, for its result or only for the states that it leaves.
  void produce(Sweep sweep, const HeadView& target, int64_t heads, int64_t rows) {
    sweep.emits = target.present() && sweep.tokens > 0;
    if (!sweep.emits) {
      if (sweep.end.present() || sweep.trace.present()) run_tasks(sweep);
      return;
    }
    PartSum sum = new_sum(target, heads, rows, sweep.u_columns);
    sum.count = sweep.x_slices;
    if (sweep.normalizes && sweep.x_slices > 1) {
      sum.eps = sweep.eps;
      sum.denominators = sweep.denominators;
      sum.denominator_parts = sweep.denominators = new_buffer(heads_, sum.count, rows, 1);
    }
    const bool fits = !tiling_.writes_vectors ||
                      has_vector_rows(target.layout, {sum.kept, sum.heads, rows, sum.columns});
    const Destination destination = destination_of(sum, fits, part_pitch(sum.columns, fits));
    sweep.result = destination.written;
    run_tasks(sweep);
    finish(destination);
  }

  // It has the same states as grad_k's sweep.
  void produce_grad_v(const Sweep& keys) {
    Sweep values = new_sweep(SweepKind::grad_v);
    values.start.matrix = keys.start.matrix;
    if (problem_.causal) {
      values.segments = keys.segments;
      values.segment_tokens = keys.segment_tokens;
    }
    produce(values, given_.grad_v, problem_.key_heads, problem_.keys);
  }

  void produce_grad_log_decay(const Sweep& queries, const StateView& later) {
    const HeadView& target = given_.grad_log_decay;
    const bool totals = target.layout.row == 0 && !packed_;
    PartSum sum = new_sum(target, problem_.key_heads, totals ? 1 : problem_.keys, 1);
    DecayGradient gradient{queries, later, {}, totals};
    sum.count = gradient.slices() * (totals ? gradient.stretches() : 1);
    const bool fits = target.layout.type == wide_type(problem_.type()) && target.layout.row == 1;
    const Destination destination = destination_of(sum, fits, 1);
    gradient.result = destination.written;
    gradient.sweep.trace.matrix.first_only = gradient.sweep.trace.sum.first_only = false;
    run_tasks(gradient);
    finish(destination);
  }

  void find_row_factors() {
    factors_ = new_buffer(heads_, 1, problem_.queries, 1);
    extras_ = new_buffer(heads_, 1, problem_.queries, 1);
    if (problem_.batch.count() * problem_.query_heads * problem_.queries == 0) return;
    runner_.run(RowFactors{problem_.batch, heads_, problem_.queries, problem_.value_features,
                           problem_.scale, given_.out, given_.grad_out, given_.denominators,
                           factors_, extras_});
  }

  const LinearProblem& problem_;
  const SweepTiling& tiling_;
  WorkspaceBuffers buffers_;
  StepRunner& runner_;
  int64_t heads_;
  int64_t group_;
  LinearOperands<HeadView> given_;
  HeadView factors_;
  HeadView extras_;
  std::optional<PackedLayout> packed_;
};

}  // namespace

// Not inline, or Clang would emit a copy beside the kernels of each instruction set.
StepRunner::~StepRunner() = default;
void StepRunner::run(const PackedLayout& /*layout*/) {}
void StepRunner::run(const PackedLeftovers& /*step*/) {}

int64_t LinearSteps::visit(const LinearData& data, std::byte* workspace, StepRunner& runner) const {
  StepMaker maker(problem, tiling, data, {workspace, reserved}, runner);
  problem.backward ? maker.backward() : maker.forward();
  if (problem.packed() && tiling.packs) runner.run(leftovers_of(problem, data));
  return maker.bytes();
}

}  // namespace attentile
