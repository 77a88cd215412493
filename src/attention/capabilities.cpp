// What each attention kernel takes, in two tables: kLimits has its cards, types and sizes, and
// kOptions has all else that a call may ask for. Planning asks here, and `explain` prints the
// reason. To let a kernel take more, change its entry. To add an option, add a row that names the
// kernels that have it; all others then decline.
#include "attention/capabilities.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <initializer_list>
#include <limits>

#include "attention/cached/page_table.hpp"
#include "attention/plans/hopper_tiles.hpp"
#include "attention/plans/latent_plan.hpp"
#include "attention/plans/portable_tiles.hpp"
#include "attention/plans/prefill_tiles.hpp"
#include "attention/plans/short_plan.hpp"
#include "attention/plans/unfused_plan.hpp"
#include "attention/query_block.hpp"
#include "base/failure.hpp"

namespace attentile {
namespace {

using enum ElementType;
using enum Kernel;
using Problem = AttentionProblem;

template <typename Enum>
class Set {
 public:
  constexpr Set(std::initializer_list<Enum> members) {
    for (const Enum member : members) bits_ |= 1U << static_cast<unsigned>(member);
  }
  bool contains(Enum member) const { return (bits_ >> static_cast<unsigned>(member) & 1) != 0; }

 private:
  unsigned bits_ = 0;
};

struct Types {
  Set<ElementType> set;
  const char* names;
};

constexpr Types kAnyFloat = {{float32, float16, bfloat16, float64}, "a floating-point type"};
constexpr Types kAnyKeys = {{float32, float16, bfloat16, float64, float8}, "a floating-point type"};
constexpr Types kGpuFloats = {{float32, float16, bfloat16}, "float32, float16 or bfloat16"};
constexpr Types kGpuKeys = {{float32, float16, bfloat16, float8}, kGpuFloats.names};
constexpr Types kHalves = {{float16, bfloat16}, "float16 or bfloat16"};

struct Cards {
  int64_t oldest;  // compute capabilities, as in 90 for 9.0
  int64_t newest;
  const char* names;
  int64_t shared_bytes;  // that a block needs
};

constexpr int64_t kAny = std::numeric_limits<int64_t>::max();
constexpr Cards kSinceAmpere = {80, kAny, "8.0 (Ampere) or later", kPortableLeastSharedBytes};
constexpr Cards kHopperOnly = {90, 90, "9.0 (Hopper)", hopper_tiles::kHopperSharedBytes};

constexpr int64_t kMostGpuFeatures = 576;
constexpr int64_t kMostGpuBackwardFeatures = 512;

struct Limits {
  Kernel kernel;
  Cards cards = kSinceAmpere;  // if it runs on a GPU
  Types query_types;
  Types key_types = query_types;  // and those of the values
  int64_t features = kAny;        // of q and k
  int64_t value_features = features;
  int64_t sequence_rows = kAny;  // queries in all heads
  double least_softcap = 0;
  double most_softcap = std::numeric_limits<double>::infinity();
};

constexpr auto kLimits = std::to_array<Limits>({
    {.kernel = cpu, .query_types = kAnyFloat, .key_types = kAnyKeys},
    {.kernel = portable, .query_types = kGpuFloats, .features = kMostGpuFeatures},
    // The error of these kernels' tanh grows with the logit, which only the cap bounds.
    {.kernel = hopper,
     .cards = kHopperOnly,
     .query_types = kHalves,
     .features = kMostGpuFeatures,
     .value_features = hopper_tiles::kMostPanelFeatures,
     .least_softcap = 1e-20,
     .most_softcap = 256},
    {.kernel = hopper_short,
     .cards = kHopperOnly,
     .query_types = kHalves,
     .features = kShortKernels.back().features,
     .least_softcap = 1e-20,
     .most_softcap = 256},
    {.kernel = prefill,
     .query_types = kHalves,
     .key_types = {{float16, bfloat16, float8}, "float16, bfloat16 or float8"},
     .features = prefill_tiles::kMostFeatures,
     .sequence_rows = 1 << 29,
     .least_softcap = 1e-20,
     .most_softcap = 256},
    // It counts one sequence's rows and tasks in 32 bits.
    {.kernel = decode,
     .query_types = kGpuFloats,
     .key_types = kGpuKeys,
     .features = kMostGpuFeatures,
     .sequence_rows = 1 << 29},
    {.kernel = unfused, .query_types = kGpuFloats, .features = kMostGpuFeatures},
    {.kernel = latent,
     .cards = kHopperOnly,
     .query_types = kHalves,
     .key_types = {{float16, bfloat16, float8}, "float16, bfloat16 or float8"},
     .features = LatentPlan::kKeyFeatures,
     .value_features = LatentPlan::kValueFeatures,
     .sequence_rows = 1 << 29,
     .least_softcap = 1e-20,
     .most_softcap = 256},
});
static_assert(std::ranges::is_sorted(kLimits, {}, &Limits::kernel),
              "limits_of() indexes by kernel");

// Of every GPU kernel. They count tokens and tiles in 32 bits, with room to step past the last.
constexpr int64_t kMaxGpuCount = int64_t{1} << 30;
constexpr double kMaxGpuScale = 1e38;

struct Option {
  const char* reason;  // that a kernel without it gives
  Set<Kernel> taken_by;
  bool (*asked_for)(const Problem& p);
};

// NOLINTNEXTLINE(modernize-avoid-c-arrays): clang-format indents std::to_array's list very deeply
constexpr Option kOptions[] = {
    // ---- Passes and results ----
    {"it is the backward pass",
     {cpu, portable, hopper, hopper_short, unfused},
     [](const Problem& p) { return p.pass == Pass::backward; }},
    // Hopper's plan borrows the portable kernel that writes them.
    {"the weights are returned",
     {cpu, portable, hopper, hopper_short, unfused},
     [](const Problem& p) { return p.layouts.weights.present(); }},
    {"the returned weights have a gradient",
     {cpu, portable, unfused},
     [](const Problem& p) { return p.layouts.grad_weights.present(); }},
    {"sinks or ALiBi's slopes have a gradient",
     {cpu, portable, hopper},
     [](const Problem& p) {
       return p.layouts.grad_sinks.present() || p.layouts.grad_alibi_slopes.present();
     }},
    {"the bias's gradient is summed along other axes than the batch, or the batch "
     "and the heads",
     {cpu, portable, hopper, unfused},
     [](const Problem& p) {
       const Layout& gradient = p.layouts.grad_bias;
       return gradient.present() &&
              (p.batch.axes > 1 || (gradient.row == 0 && p.queries > 1) ||
               (gradient.head == 0 && p.query_heads > 1 && gradient.batch[0] != 0));
     }},
    // The backward kernels round float32 logits unlike decode, which would show if
    // those are huge.
    {"float32 row_stats are returned",
     {cpu, portable, unfused},
     [](const Problem& p) { return p.layouts.row_stats.present() && p.type() == float32; }},

    // ---- Scores ----
    {"the call has sinks or ALiBi",
     {cpu, portable, hopper, hopper_short, prefill, decode, latent},
     [](const Problem& p) {
       return p.layouts.sinks.present() || p.layouts.alibi_slopes.present();
     }},
    {"there are more than 2^28 scores",
     {cpu, portable, hopper, hopper_short, prefill, decode, latent},
     [](const Problem& p) { return has_too_many_scores_to_hold(p); }},
    {"the call has dropout",
     {cpu, portable, hopper, hopper_short, unfused},
     [](const Problem& p) { return p.dropout_p > 0; }},
    {"the bias broadcasts over the keys",
     {cpu, portable, decode, unfused},
     [](const Problem& p) { return p.layouts.bias.present() && p.layouts.bias.column == 0; }},
    {"the call has key_ranges, a mask or a bias",
     {cpu, portable, hopper, hopper_short, decode, unfused},
     [](const Problem& p) {
       return p.layouts.key_ranges.present() || p.layouts.mask.present() ||
              p.layouts.bias.present();
     }},
    {"the call is deterministic",
     {cpu, portable, hopper, hopper_short, unfused},
     [](const Problem& p) { return p.deterministic && p.pass == Pass::backward; }},

    {"the call is batch_invariant",
     {cpu, prefill, decode, latent},
     [](const Problem& p) { return p.batch_invariant && p.has_cache(); }},

    // ---- Layouts of queries and sources of keys ----
    // Decoding would pay its start for each launch, but batch_invariant allows no other kernel.
    {"the batch axes do not merge into one",
     {cpu, portable, hopper, hopper_short, unfused},
     [](const Problem& p) { return p.batch.axes > 1 && !p.batch_invariant; }},
    // The unfused kernels would round it after each launch.
    {"a 16-bit bias has a gradient, and the batch axes do not merge into one",
     {cpu, portable, hopper},
     [](const Problem& p) {
       return p.batch.axes > 1 && p.layouts.grad_bias.present() &&
              p.layouts.grad_bias.type != float32;
     }},
    {"the sequences are packed",
     {cpu, portable, hopper, hopper_short},
     [](const Problem& p) { return p.key_source == KeySource::packed; }},
    {"the queries over a cache are packed",
     {cpu, prefill, decode, latent},
     [](const Problem& p) { return p.has_cache() && p.query_layout == QueryLayout::packed; }},
    {"a sequence's keys do not fit in one block",
     {cpu, portable, hopper, prefill, decode, unfused, latent},
     [](const Problem& p) { return !has_short_rows(p); }},
    {"a stride is negative or past 32 bits",
     {cpu, portable, hopper, prefill, decode, unfused, latent},
     [](const Problem& p) { return !has_narrow_strides(p); }},
    {"the keys are in a cache",
     {cpu, portable, hopper, prefill, decode, latent},
     [](const Problem& p) { return p.key_source == KeySource::cache; }},
    {"the keys are in pages",
     {cpu, hopper, prefill, decode, latent},
     [](const Problem& p) { return p.key_source == KeySource::pages; }},
    {"the copy engine cannot follow such pages",
     {cpu, prefill, decode, latent},
     [](const Problem& p) {
       return p.key_source == KeySource::pages &&
              (p.page_size % PageTable::kLeastPageRows != 0 || p.pages == 0 || p.pages > INT32_MAX);
     }},
};

const Limits& limits_of(Kernel kernel) { return kLimits[static_cast<size_t>(kernel)]; }

Objection check_card(const Cards& cards, const GpuTarget& target) {
  if (cards.oldest > kSinceAmpere.oldest && target.forced_family == "sm80") {
    return Objection("ATTENTILE_KERNEL is sm80");
  }
  const int64_t card = target.gpu.compute_capability;
  if (card < cards.oldest || card > cards.newest) {
    return Objection("the card has compute capability ", card / 10, ".", card % 10, "; expected ",
                     cards.names);
  }
  if (target.gpu.shared_memory_bytes >= cards.shared_bytes) return {};
  return Objection("a block can have ", target.gpu.shared_memory_bytes,
                   " bytes of shared memory; expected at least ", cards.shared_bytes);
}

Objection check_types(const Limits& limits, const AttentionLayouts& layouts) {
  const auto check = [](const char* name, ElementType type, const Types& types) {
    if (types.set.contains(type)) return Objection();
    return Objection(name, " is ", name_of(type), "; expected ", types.names);
  };
  if (Objection found = check("q", layouts.q.type, limits.query_types)) return found;
  if (Objection found = check("k", layouts.k.type, limits.key_types)) return found;
  return check("v", layouts.v.type, limits.key_types);
}

Objection check_sizes(const Limits& limits, const Problem& problem) {
  const double softcap = problem.softcap;
  if (softcap > limits.most_softcap || (softcap > 0 && softcap < limits.least_softcap)) {
    return Objection("softcap is ", softcap, "; expected ", limits.least_softcap, " to ",
                     limits.most_softcap);
  }
  const bool backward = problem.pass == Pass::backward && limits.kernel != cpu;
  const auto check = [&](const char* tensor, int64_t features, int64_t most) {
    const bool narrower = backward && most > kMostGpuBackwardFeatures;
    if (narrower) most = kMostGpuBackwardFeatures;
    if (features <= most) return Objection();
    return Objection(tensor, features, " features; the limit is ", most,
                     narrower ? " in the backward pass" : "");
  };
  if (Objection found = check("q has ", problem.key_features, limits.features)) return found;
  if (Objection found = check("v has ", problem.value_features, limits.value_features))
    return found;
  const int64_t rows = problem.query_heads * problem.queries;
  if (rows <= limits.sequence_rows) return {};
  return Objection("a sequence has ", rows, " queries in all heads; the limit is 2^",
                   int64_t{std::countr_zero(static_cast<uint64_t>(limits.sequence_rows))});
}

Objection check_problem(Kernel kernel, const Problem& problem) {
  if (Objection found = check_types(limits_of(kernel), problem.layouts)) return found;
#pragma GCC unroll 32  // so that the conditions are inlined
  for (const Option& option : kOptions) {
    if (!option.taken_by.contains(kernel) && option.asked_for(problem))
      return Objection(option.reason);
  }
  return check_sizes(limits_of(kernel), problem);
}

[[noreturn]] void refuse_on_gpu(const auto&... reason) {
  fail(Fault::unsupported, "no GPU kernel takes this call: ", reason...);
}

}  // namespace

std::ostream& operator<<(std::ostream& text, const Objection& objection) {
  for (const auto& part : objection.parts_.value_or(Objection::Parts{})) {
    std::visit([&](auto value) { text << value; }, part);
  }
  return text;
}

Objection objection(Kernel kernel, const Problem& problem, const GpuTarget& target) {
  if (Objection found = check_card(limits_of(kernel).cards, target)) return found;
  return check_problem(kernel, problem);
}

void require_cpu_takes(const Problem& problem) {
  if (const Objection found = check_problem(cpu, problem)) {
    fail(Fault::unsupported, "no CPU kernel takes this call: ", found);
  }
}

void require_kernel_takes(Kernel kernel, const Problem& problem, const GpuTarget& target) {
  if (const Objection found = objection(kernel, problem, target)) refuse_on_gpu(found);
}

void require_gpu_limits(const Problem& problem) {
  const Limits& widest = limits_of(problem.has_cache() ? decode : portable);
  if (const Objection found = check_types(widest, problem.layouts)) refuse_on_gpu(found);
  if (const Objection found = check_sizes(widest, problem)) refuse_on_gpu(found);
  if (std::abs(problem.scale) > kMaxGpuScale) {
    refuse_on_gpu("scale is ", problem.scale, "; the limit is ", kMaxGpuScale, " in magnitude");
  }
  const int64_t tokens = larger(problem.queries, problem.keys);
  if (tokens > kMaxGpuCount) refuse_on_gpu("there are ", tokens, " tokens; the limit is 2^30");
  const BatchShape& batch = problem.batch;
  const int64_t items = *std::max_element(batch.sizes, batch.sizes + batch.axes);
  // No kernel has tiles of a cache's keys, nor more of a sequence's queries than its bound allows.
  const int64_t rows = problem.has_cache() ? problem.longest_queries : tokens;
  const int64_t tiles_per_head = rows / QueryBlock::kQueries + 2 * (1 + problem.packed_sequences);
  const double tiles = static_cast<double>(items) * static_cast<double>(problem.query_heads) *
                       static_cast<double>(tiles_per_head);
  if (tiles > static_cast<double>(kMaxGpuCount)) {
    refuse_on_gpu("there are ", tiles, " tiles of 64 tokens in all heads; the limit is 2^30");
  }
}

bool is_extreme_scale(double scale) {
  constexpr double kWidestScale = 1e20;
  const double size = std::abs(scale);
  return size > kWidestScale || (size != 0 && size < 1 / kWidestScale);
}

bool modifies_scores(const Problem& problem) {
  return problem.layouts.bias.present() || problem.layouts.alibi_slopes.present() ||
         problem.softcap > 0 || problem.dropout_p > 0;
}

}  // namespace attentile
