// `halfbyte_check KERNELS` runs the self-check on the GPU, and prints its verdict. The engine starts it.

#include <iostream>

#include "backend/open.h"
#include "engine/gpu_choice.h"
#include "engine/self_check.h"

int main(int count, char** arguments) {
  try {
    halfbyte::self_check(*halfbyte::open_cuda_backend({.kernels = count > 1 ? arguments[1] : ""}));
  } catch (const std::exception& error) {
    std::cout << error.what();
    return 1;
  }
  std::cout << halfbyte::kCheckPassed;
}
