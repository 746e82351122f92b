# Decides whether to build the CUDA back end, with which toolkit, and for which cards. Sets HALFBYTE_CUDA_ENABLED,
# HALFBYTE_CUDA_TARGETS (nvcc's flags) and HALFBYTE_CUDA_BUILD (for `halfbyte doctor`).
set(HALFBYTE_CUDA_ARCHITECTURES "" CACHE STRING "Such as \"90;80\", or \"all\"; empty for the cards in this machine")
set(HALFBYTE_CUDA_ENABLED OFF)
if(NOT HALFBYTE_CUDA)
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/toolkit.cmake)

halfbyte_wanted_architectures(architectures "${HALFBYTE_CUDA_ARCHITECTURES}")
if(NOT architectures)
  if(HALFBYTE_CUDA STREQUAL "AUTO")
    return()
  endif()
  set(architectures 90)
endif()

if(CMAKE_CUDA_COMPILER)
  set(candidates ${CMAKE_CUDA_COMPILER})
elseif(DEFINED ENV{CUDACXX})
  set(candidates $ENV{CUDACXX})
else()
  # build_backend.py has pip fetch NVIDIA's wheels when PATH has no nvcc that will do.
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nvidia.cu13 as p; print(*p.__path__, sep=';')"
    OUTPUT_VARIABLE toolkits OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  list(APPEND toolkits $ENV{CUDA_PATH} /usr/local/cuda)
  list(TRANSFORM toolkits APPEND /bin/nvcc)
  set(candidates nvcc ${toolkits})
endif()

halfbyte_find_toolkit(nvcc "${architectures}" "${candidates}")
if(NOT nvcc)
  if(NOT HALFBYTE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "${nvcc_FAULTS}")
  endif()
  message(WARNING "Only the CPU back end is built. ${nvcc_FAULTS}")
  return()
endif()

# The wheels' nvcc looks for its libraries in lib64, which they lack.
cmake_path(SET libraries NORMALIZE "${nvcc}/../../lib")
if(EXISTS "${libraries}/libcudart_static.a")
  string(APPEND CMAKE_CUDA_FLAGS " -L${libraries}")
endif()

set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "")
set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake 3.28 does not know the suffix "f".
enable_language(CUDA)
set(HALFBYTE_CUDA_ENABLED ON)
set(HALFBYTE_CUDA_TARGETS ${nvcc_FLAGS})
list(JOIN nvcc_TARGETS " " targets)
set(HALFBYTE_CUDA_BUILD "CUDA ${CMAKE_CUDA_COMPILER_VERSION}, for ${targets}")
