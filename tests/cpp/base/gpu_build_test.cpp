// What a build says of drivers and cards that this machine does not have.
#include "base/gpu_build.hpp"

#include <gtest/gtest.h>

namespace attentile::test {
namespace {

constexpr GpuBuild kRelease = {12090, "sm_80,sm_90,sm_100,sm_120,compute_80,sm_90a"};
constexpr GpuBuild kForAmpere = {13000, "sm_80,compute_80"};

void expect_mismatch(const Mismatch& mismatch, bool runs,
                     std::initializer_list<const char*> phrases) {
  EXPECT_EQ(mismatch.runs, runs) << mismatch.sentence;
  for (const char* phrase : phrases) {
    EXPECT_NE(mismatch.sentence.find(phrase), std::string::npos) << mismatch.sentence;
  }
}

TEST(GpuBuildTest, TheReleaseSuitsEveryCardOnAnyDriverFromCuda12) {
  for (const int driver : {12000, 12080, 13000, 14010}) {
    EXPECT_EQ(driver_mismatch(kRelease, driver).sentence, "");
    for (const int capability : {80, 86, 89, 90, 100, 103, 120, 121}) {
      const Mismatch mismatch = card_mismatch(kRelease, driver, 0, capability);
      EXPECT_TRUE(mismatch.runs && mismatch.sentence.empty()) << mismatch.sentence;
    }
  }
}

TEST(GpuBuildTest, AnOlderDriverIsNamedBesideTheBuild) {
  expect_mismatch(driver_mismatch(kForAmpere, 12040), false,
                  {"with CUDA 13.0", "only CUDA 12.4", "made with CUDA 12.9"});
  const Mismatch too_old_for_any = driver_mismatch(kRelease, 11080);
  expect_mismatch(too_old_for_any, false, {"with CUDA 12.9", "only CUDA 11.8"});
  EXPECT_TRUE(too_old_for_any.sentence.ends_with("update the driver"));
  EXPECT_EQ(driver_mismatch(kRelease, 0).sentence, "");
}

TEST(GpuBuildTest, ACardWithoutKernelsIsRefused) {
  expect_mismatch(card_mismatch(kRelease, 13000, 1, 75), false, {"cuda:1 is sm75", "Ampere"});
  // Its plans would choose Hopper's kernels, so the PTX of the portable ones is no help.
  expect_mismatch(card_mismatch(kForAmpere, 13000, 0, 90), false, {"ATTENTILE_CUDA_CARDS=90"});
  expect_mismatch(card_mismatch({13000, "sm_90,sm_90a"}, 13000, 0, 86), false,
                  {"is sm86", "ATTENTILE_CUDA_CARDS=80"});
  expect_mismatch(card_mismatch({13000, "sm_89"}, 13000, 0, 86), false, {"no kernels"});
}

TEST(GpuBuildTest, PtxNeedsADriverAsNewAsTheCompiler) {
  expect_mismatch(card_mismatch(kForAmpere, 13000, 0, 120), true,
                  {"only PTX", "first call", "ATTENTILE_CUDA_CARDS=120"});
  expect_mismatch(card_mismatch({12090, "sm_80,compute_80"}, 12080, 0, 100), false,
                  {"PTX of CUDA 12.9", "driver for CUDA 12.8"});
}

}  // namespace
}  // namespace attentile::test
