include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

add_subdirectory(backend/cpu)
if(HALFBYTE_CUDA_ENABLED)
  add_subdirectory(backend/cuda)
endif()

set(folders core settings backend cache model model/families model/layers checkpoint sampler trainer engine layerwise
  calibration export serving rl cluster api tools/audit tools/simulator tools/bench)
list(TRANSFORM folders APPEND /*.cpp)
file(GLOB sources CONFIGURE_DEPENDS ${folders})
list(FILTER sources EXCLUDE REGEX thread_pool)

add_library(halfbyte SHARED ${sources})
add_library(halfbyte::halfbyte ALIAS halfbyte)
halfbyte_unite_folders(halfbyte ${sources})
target_compile_features(halfbyte PUBLIC cxx_std_20)
target_include_directories(halfbyte PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(halfbyte PRIVATE
  $<BUILD_INTERFACE:halfbyte_cpu> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads ${CMAKE_DL_LIBS})

# The self-check of kernels that may bring their process down. The library looks for it beside itself.
if(HALFBYTE_CUDA_ENABLED)
  add_executable(halfbyte_check tools/check/main.cpp)
  target_link_libraries(halfbyte_check PRIVATE halfbyte)
endif()
