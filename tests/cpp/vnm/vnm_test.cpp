// V:N:M matrices from C and C++, and their plans for GPUs.
#include <gtest/gtest.h>

#include <cstddef>
#include <string>
#include <vector>

#include "attentile/attentile.hpp"
#include "support/failed_with.hpp"
#include "vnm/plan.hpp"
#include "vnm/validate.hpp"

namespace attentile::test {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

static_assert(sizeof(attentile_vnm_matrix) == 488);
static_assert(offsetof(attentile_vnm_matrix, width) == 456);
static_assert(offsetof(attentile_vnm_matrix, transposed) == 480);
static_assert(offsetof(attentile_vnm_conversion_args, target) == 496);
static_assert(offsetof(attentile_vnm_product_args, out) == 984);

// Two rows, and groups of six and three columns.
class SmallVnm : public testing::Test {
 protected:
  static constexpr VnmFormat kFormat = {.width = 9, .v = 2, .m = 6};

  void SetUp() override {
    const Floats dense = {1, 0, -7, 2, 6, 0, 3, 1, 2, 8, 1, 0, 5, 1, 0, 0, 4, -5};
    VnmPrune({dense.data(), {2, 9}}, parts, kFormat).run();
  }

  VnmView view() const { return {parts.values, parts.positions, parts.columns, kFormat}; }

  Floats values = Floats(8);
  Ints positions = Ints(2);
  Ints columns = Ints(7);
  VnmPruneResults parts = {{values.data(), {2, kFormat.kept()}},
                           {positions.data(), {2, kFormat.words()}},
                           {columns.data(), {kFormat.blocks(2), kFormat.gathered()}}};
};

TEST_F(SmallVnm, PrunesAndExpands) {
  EXPECT_EQ(values, (Floats{-7, 6, 3, 2, 8, 5, 4, -5}));
  EXPECT_EQ(positions, (Ints{0x8d, 0x98}));
  EXPECT_EQ(columns, (Ints{0, 2, 3, 4, 6, 7, 8}));
  Floats dense(18, 99);
  VnmConvert(view(), MutableTensorView(dense.data(), {2, 9})).run();
  EXPECT_EQ(dense, (Floats{0, 0, -7, 0, 6, 0, 3, 0, 2, 8, 0, 0, 5, 0, 0, 0, 4, -5}));
}

TEST_F(SmallVnm, MultipliesAndGivesBothGradients) {
  const Floats storage = {9, 8, 7, 6, 5, 4, 3, 2, 1};
  const VnmView b = TensorView(&storage.back(), {9, 1}, {-1, 1});  // 1 to 9
  Floats out(2);
  const VnmProduct forward(view(), b, MutableTensorView(out.data(), {2, 1}));
  std::vector<std::byte> workspace(forward.workspace_bytes());
  forward.run({.workspace = workspace});
  EXPECT_EQ(out, (Floats{48, 15}));

  const Floats given = {1, 10};
  const VnmView grad_out = TensorView(given.data(), {2, 1});
  Floats grad_values(8);
  Floats grad_b(9);
  VnmProduct(grad_out, b.transposed(),
             {{grad_values.data(), {2, 4}}, parts.positions, parts.columns, kFormat})
      .run();
  VnmProduct(view().transposed(), grad_out, MutableTensorView(grad_b.data(), {9, 1})).run();
  EXPECT_EQ(grad_values, (Floats{3, 5, 7, 9, 10, 40, 80, 90}));
  EXPECT_EQ(grad_b, (Floats{80, 0, -7, 50, 6, 0, 3, 40, -48}));
}

TEST_F(SmallVnm, RefusesBadCallsAndWritesNothing) {
  Floats out(4, 99);
  const attentile_vnm_product_args good = {sizeof good, view().c_matrix(),
                                           view().transposed().c_matrix(),
                                           VnmView(TensorView(out.data(), {2, 2})).c_matrix()};
  const auto refuses = [&](const auto& spoil, const char* words) {
    attentile_vnm_product_args args = good;
    spoil(args);
    return failed_with(attentile_vnm_product(&args, nullptr), ATTENTILE_INVALID_ARGUMENT, words);
  };
  EXPECT_TRUE(refuses([](auto& args) { args.a.m = 3; }, "a has v = 2 and m = 3"));
  EXPECT_TRUE(refuses([](auto& args) { args.b.width = 20; }, "b.values has shape [2, 4]"));
  EXPECT_TRUE(refuses([](auto& args) { args.b.columns = {}; }, "b.columns is absent"));
  EXPECT_TRUE(refuses([](auto& args) { args.out.values.shape[1] = 1; }, "expected [2, 2]"));
  EXPECT_TRUE(refuses([&](auto& args) { args.out.values.data = values.data(); }, "overlaps"));
  EXPECT_TRUE(refuses([](auto& args) { args.a = args.b = args.out; }, "no matrix has positions"));
  EXPECT_TRUE(refuses([&](auto&) { columns[6] = 9; }, "a.columns holds 9 in entry 6"));
  EXPECT_EQ(out, Floats(4, 99));
}

// The description of a float16 product of 1024 x 12288 x 4096 on a card.
std::string planned(int64_t v, int64_t m, const GpuInfo& gpu) {
  const VnmFormat format = {.width = 12288, .v = v, .m = m};
  const auto tensor = [](DType type, int64_t rows, int64_t columns) {
    return TensorView(nullptr, type, {rows, columns});
  };
  const VnmView a(tensor(DType::float16, 1024, format.kept()),
                  tensor(DType::int32, 1024, format.words()),
                  tensor(DType::int32, format.blocks(1024), format.gathered()), format);
  const attentile_vnm_product_args args = {sizeof args, a.c_matrix(),
                                           VnmView(tensor(DType::float16, 12288, 4096)).c_matrix(),
                                           VnmView(tensor(DType::float16, 1024, 4096)).c_matrix()};
  const vnm::Validated call(&args);
  return describe(plan_for(call.problem(), GpuTarget{gpu, ""}));
}

// Each block of v rows has its own list, unless m is 4 and every column is kept.
TEST(VnmPlan, ATileNeverSpansTwoListsOfColumns) {
  const GpuInfo hopper = {90, 132, 227 << 10, 50 << 20};
  const GpuInfo ada = {89, 128, 99 << 10, 72 << 20};
  for (const auto& [gpu, instruction] : {std::pair{hopper, ", wgmma.sp"}, {ada, ", mma.sp"}}) {
    for (const auto& [v, m] : {std::pair{32, 4}, {128, 8}, {128, 100}, {64, 8}, {96, 8}}) {
      const std::string text = planned(v, m, gpu);
      ASSERT_NE(text.find(instruction), std::string::npos) << text;
      const int rows = std::stoi(text.substr(text.find(':', text.find("tiles:")) + 1));
      EXPECT_TRUE(m == 4 ? rows > v : v % rows == 0) << text;
      EXPECT_EQ(text.find("copy:"), std::string::npos) << text;
    }
  }
  EXPECT_NE(planned(16, 8, ada).find("v is no multiple of 32"), std::string::npos);
}

}  // namespace
}  // namespace attentile::test
