// Batched CSR matrices from C++ and C: what Python cannot reach, and figures worked out by hand.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "attentile/attentile.hpp"
#include "csr/plan.hpp"
#include "support/failed_with.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;
using Offsets = std::vector<int64_t>;
using Columns = std::vector<int32_t>;

static_assert(sizeof(attentile_csr) == 528 && offsetof(attentile_csr, columns) == 152 &&
              offsetof(attentile_csr, values) == 304 && offsetof(attentile_csr, rank) == 456 &&
              offsetof(attentile_csr, shape) == 464);
static_assert(sizeof(attentile_csr_or_dense) == 680 &&
              offsetof(attentile_csr_or_dense, dense) == 528);
static_assert(offsetof(attentile_csr_convert_args, a) == 8 &&
              offsetof(attentile_csr_convert_args, out) == 688 &&
              offsetof(attentile_csr_convert_args, coordinates) == 1368 &&
              offsetof(attentile_csr_convert_args, entries) == 1520 &&
              offsetof(attentile_csr_convert_args, transpose) == 1528);
static_assert(offsetof(attentile_csr_bmm_args, b) == 688 &&
              offsetof(attentile_csr_bmm_args, out) == 1368 &&
              offsetof(attentile_csr_bmm_args, entries) == 2048);
static_assert(offsetof(attentile_csr_gradients, out) == 8 &&
              offsetof(attentile_csr_gradients, a) == 160 &&
              offsetof(attentile_csr_gradients, b) == 312);

template <typename T>
MutableTensorView view_of(std::vector<T>& elements) {
  return {elements.data(), {std::ssize(elements)}};
}

struct Matrix {
  Offsets shape;
  Offsets offsets;
  Columns columns{};
  Floats values{};

  MutableCsrView uncounted() { return {shape, view_of(offsets)}; }
  MutableCsrView view() { return {shape, view_of(offsets), view_of(columns), view_of(values)}; }

  void make_room(int64_t entries) {
    columns.resize(static_cast<size_t>(entries));
    values.resize(static_cast<size_t>(entries));
  }
};

class Csr : public testing::Test {
 protected:
  // [[1 2 3] [4 5 0]], unsorted and with its 2 in halves, and [[0 0 0 1] [2 0 0 0] [3 4 5 6]].
  Matrix a{{2, 3}, {0, 4, 6}, {2, 1, 0, 1, 0, 1}, {3, 1, 1, 1, 4, 5}};
  Matrix b{{3, 4}, {0, 1, 2, 6}, {3, 0, 0, 1, 2, 3}, {1, 2, 3, 4, 5, 6}};
  Matrix out{{2, 4}, {-7, -7, -7}};
};

TEST_F(Csr, TimesCsrWithGradients) {
  out.make_room(CsrBmmCount(a.view(), b.view(), out.uncounted()).count());
  const CsrBmm product(a.view(), b.view(), out.view());
  std::vector<std::byte> workspace(product.workspace_bytes(), std::byte{0xff});
  product.run({.workspace = workspace});
  EXPECT_EQ(out.offsets, (Offsets{0, 4, 6}));
  EXPECT_EQ(out.columns, (Columns{0, 1, 2, 3, 0, 3}));
  EXPECT_EQ(out.values, (Floats{13, 12, 15, 19, 10, 4}));
  EXPECT_NE(product.explain().find("accumulators"), std::string::npos);

  const float one = 1;
  Floats grad_a(6);
  Floats grad_b(6);
  CsrBmmBackward(product, {&one, {6}, {0}}, {.a = view_of(grad_a), .b = view_of(grad_b)}).run();
  EXPECT_EQ(grad_a, (Floats{18, 2, 1, 2, 1, 2}));
  EXPECT_EQ(grad_b, (Floats{5, 7, 3, 3, 3, 3}));
}

TEST_F(Csr, WritesAResultBackwards) {
  out.make_room(6);
  const MutableCsrView reversed(out.shape, {&out.offsets.back(), {3}, {-1}},
                                {&out.columns.back(), {6}, {-1}}, {&out.values.back(), {6}, {-1}});
  ASSERT_EQ(CsrBmmCount(a.view(), b.view(), reversed).count(), 6);
  CsrBmm(a.view(), b.view(), reversed).run();
  EXPECT_EQ(out.offsets, (Offsets{6, 4, 0}));
  EXPECT_EQ(out.columns, (Columns{3, 0, 3, 2, 1, 0}));
  EXPECT_EQ(out.values, (Floats{4, 10, 19, 15, 12, 13}));
}

TEST_F(Csr, TimesDenseOnEitherSide) {
  const Floats x = {1, 10, 100};
  Floats column(2);
  CsrBmm(a.view(), TensorView(&x.back(), {3, 1}, {-1, 1}), MutableTensorView(column.data(), {2, 1}))
      .run();
  EXPECT_EQ(column, (Floats{123, 450}));

  Floats row(4);
  const CsrBmm product(TensorView(x.data(), {1, 3}), b.view(),
                       MutableTensorView(row.data(), {1, 4}));
  product.run();
  EXPECT_EQ(row, (Floats{320, 400, 500, 601}));
  const Floats ones(4, 1);
  Floats grad_x(3);
  CsrBmmBackward(product, {ones.data(), {1, 4}}, {.a = {{grad_x.data(), {1, 3}}}}).run();
  EXPECT_EQ(grad_x, (Floats{1, 2, 18}));
}

TEST_F(Csr, ConvertsWhileTransposing) {
  Floats dense(6);
  const MutableTensorView flipped(dense.data(), {3, 2});
  const CsrConvert expand(a.view(), flipped, {.transpose = true});
  expand.run();
  EXPECT_EQ(dense, (Floats{1, 4, 2, 5, 3, 0}));
  Floats grad_a(6);
  CsrConvertBackward(expand, flipped, view_of(grad_a)).run();
  EXPECT_EQ(grad_a, (Floats{3, 2, 1, 2, 4, 5}));

  Matrix back{{2, 3}, Offsets(3)};
  back.make_room(CsrConvertCount(flipped, back.uncounted(), {.transpose = true}).count());
  const CsrConvert compress(flipped, back.view(), {.transpose = true});
  compress.run();
  EXPECT_EQ(back.columns, (Columns{0, 1, 2, 0, 1}));
  EXPECT_EQ(back.values, (Floats{1, 2, 3, 4, 5}));
  Floats grad_dense(6, -1);
  CsrConvertBackward(compress, view_of(back.values), {grad_dense.data(), {3, 2}}).run();
  EXPECT_EQ(grad_dense, dense);
}

TEST_F(Csr, SortsCoordinatesThatLieEntryByEntry) {
  const Columns places = {1, 3, 0, 2, 1, 3};
  Floats values = {1, 2, 4};
  out.make_room(3);
  const CsrConvert sort({{2, 4}, {places.data(), {2, 3}, {1, 2}}, view_of(values)}, out.view());
  out.make_room(sort.count());
  EXPECT_EQ(out.offsets, (Offsets{0, 1, 2}));
  EXPECT_EQ(out.columns, (Columns{2, 3}));
  EXPECT_EQ(out.values, (Floats{2, 5}));
  const Floats given = {10, 20, 30};
  Floats found(3);
  CsrConvertBackward(sort, {given.data(), {3}}, view_of(found)).run();
  EXPECT_EQ(found, (Floats{20, 10, 20}));
}

TEST_F(Csr, RefusesBadProductsAndWritesNothing) {
  const attentile_csr_bmm_args good = CsrBmmCount(a.view(), b.view(), out.uncounted()).c_args();
  const auto refuses = [&](const auto& spoil, const char* words) {
    attentile_csr_bmm_args args = good;
    spoil(args);
    return failed_with(attentile_csr_bmm_count(&args, nullptr), ATTENTILE_INVALID_ARGUMENT, words);
  };
  using Args = attentile_csr_bmm_args;
  EXPECT_TRUE(refuses([](Args& args) { args.size = 16; }, "args->size is 16"));
  EXPECT_TRUE(refuses([](Args& args) { args.a.csr.rank = 9; }, "a has 9 axes"));
  EXPECT_TRUE(refuses([](Args& args) { args.b.csr.shape[0] = -3; }, "no negative size"));
  EXPECT_TRUE(refuses([](Args& args) { args.b.csr.columns = {}; }, "b.columns is absent"));
  EXPECT_TRUE(refuses([](Args& args) { args.b.csr.columns.data = nullptr; }, "null data"));
  EXPECT_TRUE(refuses([](Args& args) { args.a.dense = args.a.csr.values; }, "both csr and dense"));
  EXPECT_TRUE(refuses([](Args& args) { args.out = {}; }, "out is not CSR"));
  EXPECT_TRUE(refuses([](Args& args) { args.out.csr.shape[1] = 5; }, "expected [2, 4]"));
  EXPECT_TRUE(
      refuses([](Args& args) { args.out.csr.row_offsets = args.a.csr.row_offsets; }, "overlaps"));
  b.columns[5] = 4;
  EXPECT_TRUE(refuses([](Args&) {}, "b has column index 4 in row 2 of item 0"));
  EXPECT_EQ(out.offsets, (Offsets{-7, -7, -7}));
}

TEST_F(Csr, RefusesAResultWithoutRoom) {
  out.offsets = {0, 4, 6};
  out.make_room(5);
  EXPECT_TRUE(
      failed_with(attentile_csr_bmm(&CsrBmm(a.view(), b.view(), out.view()).c_args(), nullptr),
                  ATTENTILE_INVALID_ARGUMENT, "nor pass the 5 stored entries"));
  out.shape = a.shape;
  EXPECT_TRUE(
      failed_with(attentile_csr_convert(&CsrConvert(a.view(), out.view()).c_args(), nullptr),
                  ATTENTILE_INVALID_ARGUMENT, "out has room for 5 entries"));
}

// Every entry of both operands is stored, so there are 2^20 products for each entry of the result.
TEST(CsrPlan, TheWorkspaceIsBoundedByTheOperandsAndTheResult) {
  constexpr int64_t kSide = int64_t{1} << 20;
  csr::Problem problem;
  for (csr::Matrix* matrix : {&problem.a, &problem.b, &problem.out}) {
    matrix->format = csr::Matrix::Format::csr;
    matrix->shape = {kSide, kSide};
    static_cast<csr::Sparse&>(matrix->sparse) = {{nullptr, 1, ElementType::int64},
                                                 {nullptr, 1, ElementType::int32},
                                                 {nullptr, 1, ElementType::float32},
                                                 1,
                                                 kSide,
                                                 kSide,
                                                 kSide * kSide};
  }
  const auto h100 = GpuTarget{{90, 132, 227 << 10, 50 << 20}, {}};
  const auto two_cores = CpuInfo{InstructionSet::baseline, 2};
  EXPECT_LT(plan_for(problem, h100).workspace_bytes, 1024 * kSide);
  EXPECT_LT(plan_for(problem, two_cores).workspace_bytes, 128 * kSide);
}

}  // namespace
}  // namespace attentile::test
