#include "cluster/cluster.h"
#include "support/refusal.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

/// What samplers are told to run, once trainers have said that they opened with these.
GpuKernels kernels_for_samplers(const std::vector<std::string>& of_trainers) {
  Settings settings = tiny_settings();
  settings.engine.device = halfbyte::Device::kCuda;
  Cluster cluster({.settings = settings.to_json(), .config = tiny_config()},
                  static_cast<int>(of_trainers.size()));
  for (int rank = 0; rank < std::ssize(of_trainers); ++rank) {
    EXPECT_TRUE(cluster.awaits_kernels());
    cluster.receive(rank, encode(TrainerReply{.outcome = outcome::Opened{.gpu_kernels = of_trainers[rank]}}),
                    {});
  }
  EXPECT_FALSE(cluster.awaits_kernels());
  return Settings::from_json(cluster.spec().settings).engine.gpu_kernels;
}

TEST(ClusterKernelsTest, SamplersFollowTheTrainers) {
  EXPECT_EQ(kernels_for_samplers({"fp4", "fp4"}), GpuKernels::kFp4);
  EXPECT_EQ(kernels_for_samplers({"portable"}), GpuKernels::kPortable);
  EXPECT_EQ(kernels_for_samplers({"hopper", "portable"}), GpuKernels::kHopper);
}

TEST(ClusterKernelsTest, TrainersMustAgree) {
  EXPECT_TRUE(
      refuses("set engine.gpu_kernels to portable", [] { kernels_for_samplers({"fp4", "portable"}); }));
}

}  // namespace
}  // namespace halfbyte::test
