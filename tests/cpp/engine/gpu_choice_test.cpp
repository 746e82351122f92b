#include "engine/gpu_choice.h"

#include <fstream>

#include "support/refusal.h"
#include "support/scratch_folder.h"

namespace halfbyte::test {
namespace {

using Texts = std::vector<std::string>;

/// A card of some major capability, whose check finds `fault`.
struct Choice {
  Choice(const std::string& asked, int major, const std::string& fault = "") {
    const auto find_fault = [&](const std::string& own) { return checked.push_back(own), fault; };
    kernels = choose_gpu_kernels(asked, major, find_fault, warnings);
  }

  std::string kernels;
  Texts checked;
  Texts warnings;
};

TEST(GpuChoiceTest, OnlyConsumerBlackwellTriesItsFp4Cores) {
  for (const int major : {8, 9, 10, 11, 13}) EXPECT_EQ(Choice("", major).checked, Texts{}) << major;
  const Choice choice("", 12);
  EXPECT_EQ(choice.kernels, "fp4");
  EXPECT_EQ(choice.checked, Texts{"fp4"});
  EXPECT_EQ(choice.warnings, Texts{});
}

TEST(GpuChoiceTest, AFaultBringsThePortableKernelsAndAWarning) {
  const Choice choice("", 12, "a sum is wrong");
  EXPECT_EQ(choice.kernels, "portable");
  EXPECT_NE(choice.warnings.at(0).find("a sum is wrong"), std::string::npos);
}

TEST(GpuChoiceTest, AForcedChoiceNeverChanges) {
  EXPECT_EQ(Choice("portable", 12, "never found").kernels, "portable");
  EXPECT_EQ(Choice("fp4-emulated", 9).checked, Texts{"fp4-emulated"});
  EXPECT_TRUE(refuses("a sum is wrong", [] { Choice("fp4", 12, "a sum is wrong"); }));
}

std::string verdict_of(const char* script, double seconds = 60) {
  const ScratchFolder folder;
  const std::filesystem::path program = folder.path() / "check";
  std::ofstream(program) << "#!/bin/sh\n" << script << "\n";
  permissions(program, std::filesystem::perms::owner_all);
  return check_in_child(program, "fp4", seconds);
}

TEST(GpuChoiceTest, WhateverBecomesOfTheChildIsAVerdict) {
  EXPECT_EQ(verdict_of("printf passed"), "");
  EXPECT_EQ(verdict_of("printf \"$1 is wrong\"; exit 1"), "fp4 is wrong");
  EXPECT_EQ(verdict_of("exit 0"), "the check ended with status 0");
  EXPECT_EQ(verdict_of("printf passed; kill -KILL $$"), "the check was ended by signal 9");
  EXPECT_EQ(verdict_of("exec sleep 60", 0.05), "the check did not end within 0.05 s");
  EXPECT_TRUE(check_in_child("/nonexistent/check", "fp4", 60).starts_with("cannot run /nonexistent/check"));
}

}  // namespace
}  // namespace halfbyte::test
