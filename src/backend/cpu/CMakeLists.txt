add_library(halfbyte_cpu OBJECT
  backend.cpp host.cpp lean.cpp requantize.cpp scalar_ops.cpp staging.cpp workers.cpp
  ${PROJECT_SOURCE_DIR}/src/core/thread_pool.cpp)
target_link_libraries(halfbyte_cpu PUBLIC Threads::Threads)

# Compiles kernels/ for one instruction set, on the primitives in simd/<name>.h and in a namespace of that
# name. backend.cpp checks for the same features at run time.
function(halfbyte_kernel_family name)
  set(target halfbyte_cpu_${name})
  add_library(${target} OBJECT
    kernels/attention.cpp kernels/attention_backward.cpp kernels/branch.cpp kernels/head.cpp
    kernels/linear.cpp kernels/linear_backward.cpp kernels/nvfp4_product.cpp kernels/optimizer.cpp
    kernels/backward_operands.cpp kernels/decoding_product.cpp
    kernels/pack.cpp kernels/product.cpp kernels/quantize.cpp kernels/rotate.cpp kernels/route.cpp
    kernels/rows.cpp kernels/swiglu.cpp kernels/table.cpp kernels/calibration.cpp kernels/tile_product.cpp
    kernels/low_rank.cpp kernels/convolve.cpp kernels/delta_rule.cpp kernels/gate_heads.cpp)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12 CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${target} PRIVATE HB_FAMILY=${name} HB_SIMD_HEADER="backend/cpu/simd/${name}.h")
  target_compile_options(${target} PRIVATE ${ARGN})
  target_sources(halfbyte_cpu INTERFACE $<TARGET_OBJECTS:${target}>)
  add_dependencies(halfbyte_cpu ${target})
endfunction()

halfbyte_kernel_family(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  halfbyte_kernel_family(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mfma -mf16c -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mprefer-vector-width=512)
  halfbyte_kernel_family(avx512 ${avx512})
  halfbyte_kernel_family(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  halfbyte_kernel_family(neon -march=armv8.2-a+dotprod)
endif()
