#include "support/attention_oracle.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attentile::test {
namespace {

bool given(const Array& array) { return !array.values.empty(); }

int64_t size_from_end(const Array& array, size_t axis) {
  return axis < array.shape.size() ? *(array.shape.end() - 1 - static_cast<int64_t>(axis)) : 1;
}

// One row of a matrix, in an array or in its gradient.
struct Row {
  size_t start;
  size_t size;

  std::span<double> in(Array& array) const { return std::span(array.values).subspan(start, size); }
};

double dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add_scaled(std::span<double> sum, double factor, std::span<const double> term) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

// A key that a query sees.
struct Link {
  int64_t key;
  Row k;
  Row v;
  double logit = 0;
  double cap_slope = 1;
  double dropout_factor = 1;
  double probability = 0;
  double grad_probability = 0;
};

class Oracle {
 public:
  Oracle(const attentile_attention_args& args, const attentile_attention_gradients& gradients)
      : args_(args), gradients_(gradients) {}

  AttentionTruth solve() {
    Sizes rows = shape_of(args_.out);
    rows.pop_back();
    truth_ = {.out = Array(shape_of(args_.out)),
              .lse = Array(rows),
              .weights = Array(join(rows, {keys_})),
              .grad_q = Array(q_.shape),
              .grad_k = Array(k_.shape),
              .grad_v = Array(v_.shape),
              .grad_bias = Array(bias_.shape),
              .grad_sinks = Array(sinks_.shape),
              .grad_alibi_slopes = Array(slopes_.shape)};
    if (rows.size() == 1) rows.insert(rows.begin(), 1);  // the head axis
    for_each_index(rows, [&](const Sizes& row) {
      batch_.assign(row.begin(), row.end() - 2);
      head_ = row.end()[-2];
      query_ = row.back();
      element_ = join(row, {0});
      std::vector<Link> links = visible_keys();
      const double sink_probability = forward(links);
      if (given(grad_out_) || given(grad_lse_)) backward(links, sink_probability);
    });
    return truth_;
  }

 private:
  // Indices of the current row: [..., head], [..., head, query] and [..., head, query, column].
  std::span<const int64_t> head() const { return {element_.data(), element_.size() - 2}; }
  std::span<const int64_t> row() const { return {element_.data(), element_.size() - 1}; }
  std::span<const int64_t> column(int64_t index) {
    element_.back() = index;
    return element_;
  }

  Row own_row(const Array& array) {
    return {array.offset(column(0)), static_cast<size_t>(array.shape.back())};
  }

  Row first_shared_row(const Array& array) const {
    const int64_t group = size_from_end(q_, 2) / size_from_end(array, 2);
    return {array.offset(join(batch_, {head_ / group, 0, 0})),
            static_cast<size_t>(array.shape.back())};
  }

  // In 128 bits, since the offset and the window may be any 64-bit numbers.
  __extension__ using Position = __int128;

  Position position() const {
    if (given(query_offsets_)) return query_ + static_cast<Position>(query_offsets_.at(batch_));
    if (args_.has_query_offset != 0) return Position{query_} + args_.query_offset;
    return query_ + keys_ - size_from_end(q_, 1);
  }

  double distance_to(int64_t key) const { return std::abs(static_cast<double>(position() - key)); }

  bool sees(int64_t key) {
    if (args_.causal != 0 && key > position()) return false;
    if (args_.has_window_left != 0 && key < position() - args_.window_left) return false;
    if (args_.has_window_right != 0 && key > position() + args_.window_right) return false;
    const auto index = static_cast<double>(key);
    if (given(key_ranges_) && index < key_ranges_.at(column(0))) return false;
    if (given(key_ranges_) && index >= key_ranges_.at(column(1))) return false;
    if (given(bias_) && bias_.at(column(key)) == -INFINITY) return false;
    return !given(mask_) || mask_.at(column(key)) != 0;
  }

  std::vector<Link> visible_keys() {
    std::vector<Link> links;
    const Row k = first_shared_row(k_);
    const Row v = first_shared_row(v_);
    for (int64_t key = 0; key < keys_; ++key) {
      if (!sees(key)) continue;
      Link& link = links.emplace_back(Link{.key = key,
                                           .k = {k.start + key * k.size, k.size},
                                           .v = {v.start + key * v.size, v.size}});
      score(link);
    }
    return links;
  }

  void score(Link& link) {
    link.logit = scale_ * dot(own_row(q_).in(q_), link.k.in(k_));
    if (args_.softcap > 0) {
      const double capped = std::tanh(link.logit / args_.softcap);
      link.logit = args_.softcap * capped;
      link.cap_slope = 1 - capped * capped;
    }
    if (given(bias_)) link.logit += bias_.at(column(link.key));
    if (given(slopes_)) link.logit -= slopes_.at(head()) * distance_to(link.key);
    if (args_.dropout_p > 0) {
      const bool kept = args_.dropout_p < 1 && returned_weights_.at(column(link.key)) != 0;
      link.dropout_factor = kept ? 1 / (1 - args_.dropout_p) : 0;
    }
  }

  // Returns the sink's share of the row.
  double forward(std::vector<Link>& links) {
    const double sink = given(sinks_) ? sinks_.at(head()) : -INFINITY;
    double top = sink;
    for (const Link& link : links) top = std::max(top, link.logit);
    double& lse = truth_.lse.values[truth_.lse.offset(row())];
    lse = top;
    if (top == -INFINITY) return 0;

    double sum = std::exp(sink - top);
    for (Link& link : links) {
      link.probability = std::exp(link.logit - top);
      sum += link.probability;
    }
    lse += std::log(sum);
    for (Link& link : links) {
      link.probability /= sum;
      const double weight = link.probability * link.dropout_factor;
      own_row(truth_.weights).in(truth_.weights)[link.key] = weight;
      add_scaled(own_row(truth_.out).in(truth_.out), weight, link.v.in(v_));
    }
    return std::exp(sink - top) / sum;
  }

  void backward(std::vector<Link>& links, double sink_probability) {
    const std::span<const double> grad_out = own_row(grad_out_).in(grad_out_);
    // What every logit of the row, the sink too, gets through the denominator.
    double shared = given(grad_lse_) ? grad_lse_.at(row()) : 0;
    for (Link& link : links) {
      double grad_weight = dot(grad_out, link.v.in(v_));
      if (given(grad_weights_)) grad_weight += grad_weights_.at(column(link.key));
      link.grad_probability = grad_weight * link.dropout_factor;
      shared -= link.probability * link.grad_probability;
      add_scaled(link.v.in(truth_.grad_v), link.probability * link.dropout_factor, grad_out);
    }
    if (given(sinks_)) truth_.grad_sinks.values[sinks_.offset(head())] += sink_probability * shared;

    const Row q = own_row(q_);
    for (const Link& link : links) {
      const double grad_logit = link.probability * (link.grad_probability + shared);
      if (given(bias_)) truth_.grad_bias.values[bias_.offset(column(link.key))] += grad_logit;
      if (given(slopes_)) {
        truth_.grad_alibi_slopes.values[slopes_.offset(head())] -=
            grad_logit * distance_to(link.key);
      }
      const double grad_product = grad_logit * link.cap_slope * scale_;
      add_scaled(q.in(truth_.grad_q), grad_product, link.k.in(k_));
      add_scaled(link.k.in(truth_.grad_k), grad_product, q.in(q_));
    }
  }

  const attentile_attention_args& args_;
  const attentile_attention_gradients& gradients_;
  Array q_{args_.q};
  Array k_{args_.k};
  Array v_{args_.v};
  Array returned_weights_{args_.weights};
  Array query_offsets_{args_.query_offsets};
  Array key_ranges_{args_.key_ranges};
  Array mask_{args_.mask};
  Array bias_{args_.bias};
  Array slopes_{args_.alibi_slopes};
  Array sinks_{args_.sinks};
  Array grad_out_{gradients_.out};
  Array grad_lse_{gradients_.lse};
  Array grad_weights_{gradients_.weights};
  int64_t keys_ = size_from_end(k_, 1);
  double scale_ = args_.has_scale != 0
                      ? args_.scale
                      : 1 / std::sqrt(std::max(static_cast<double>(size_from_end(q_, 0)), 1.0));

  Sizes batch_;
  int64_t head_ = 0;
  int64_t query_ = 0;
  Sizes element_;
  AttentionTruth truth_;
};

}  // namespace

AttentionTruth attention_oracle(const attentile_attention_args& args,
                                const attentile_attention_gradients& gradients) {
  return Oracle(args, gradients).solve();
}

}  // namespace attentile::test
