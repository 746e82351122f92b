# A library of its own, opened on demand, that needs nothing at run time but the driver.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cpp)
add_library(halfbyte_cuda MODULE ${sources})
set_target_properties(halfbyte_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
target_compile_options(halfbyte_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${HALFBYTE_CUDA_TARGETS};-Xfatbin=-compress-all;--fmad=false;--expt-relaxed-constexpr;-Xcompiler=-ffp-contract=off>")
target_include_directories(halfbyte_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
