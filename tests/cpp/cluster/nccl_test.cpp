#include "backend/nccl.h"

#include <gtest/gtest.h>

#include "backend/open.h"

namespace halfbyte::test {
namespace {

/// What a collective throws under fakes/nccl.cpp, which gives each number of ranks its own fate.
std::string failure_among(int ranks) {
  const std::string fake = beside_library("libhalfbyte_fake_nccl.so");
  const auto peers = open_nccl({fake, fake, ranks == 3 ? 0.01 : 60}, {0, ranks}, [](NcclId&) {});
  try {
    peers->reduce(*open_cpu_backend({.threads = 1}), {});
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return {};
}

TEST(NcclTest, ACollectiveIsAwaited) { EXPECT_EQ(failure_among(1), ""); }

TEST(NcclTest, ABrokenLinkEndsTheWaitInNcclsOwnWords) {
  EXPECT_TRUE(failure_among(2).find("Connection closed by remote peer") != std::string::npos);
}

TEST(NcclTest, SoDoesALinkThatFallsSilent) {
  EXPECT_EQ(failure_among(3), "the other trainers have not answered over NCCL for 0.01 s");
}

}  // namespace
}  // namespace halfbyte::test
