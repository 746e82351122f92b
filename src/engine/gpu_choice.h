#pragma once

// Which of its kernels a GPU runs. Only Hopper's have been run on their own card, so the others must first
// pass the self-check.

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace halfbyte {

/// What the check program prints when it has found no fault.
inline constexpr std::string_view kCheckPassed = "passed";

/// Runs `program kernels`, and returns the fault that it found or met; empty if it passed. An illegal
/// instruction would ruin this process's CUDA context, and a wrong barrier would hang it.
std::string check_in_child(const std::filesystem::path& program, const std::string& kernels, double seconds);

/// The `BackendOptions::kernels` to open a card of that major capability with. FP4 kernels that `find_fault`
/// fails are refused if they were asked for, and otherwise give way to the portable ones, with a warning.
std::string choose_gpu_kernels(const std::string& asked, int major,
                               const std::function<std::string(const std::string& kernels)>& find_fault,
                               std::vector<std::string>& warnings);

/// A process checks each family of kernels once.
std::unique_ptr<Backend> open_checked_gpu(BackendOptions options, std::vector<std::string>& warnings);

}  // namespace halfbyte
