# GoogleTest is linked statically, so that the binary runs on a machine without it.
find_path(GTEST_HEADERS gtest/gtest.h REQUIRED)
find_library(GTEST_ARCHIVE libgtest.a REQUIRED)
find_library(GTEST_MAIN_ARCHIVE libgtest_main.a REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX /fakes/)
add_executable(halfbyte_tests ${sources})
add_library(halfbyte_fake_nccl MODULE fakes/nccl.cpp)
add_dependencies(halfbyte_tests halfbyte_fake_nccl)
target_include_directories(halfbyte_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR} ${GTEST_HEADERS})
target_compile_definitions(halfbyte_tests PRIVATE HALFBYTE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(halfbyte_tests PRIVATE
  halfbyte nlohmann_json::nlohmann_json ${GTEST_MAIN_ARCHIVE} ${GTEST_ARCHIVE} Threads::Threads)

# Test bodies are large and do little arithmetic; the references in support/ do much.
set(references ${sources})
list(FILTER references INCLUDE REGEX /support/)
list(FILTER sources EXCLUDE REGEX /support/)
halfbyte_unite_folders(halfbyte_tests ${sources})
target_compile_options(halfbyte_tests PRIVATE -O1)
set_source_files_properties(${references} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

# In shards, for `ctest --parallel`.
set(shards 8)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME halfbyte_tests.${shard} COMMAND halfbyte_tests --gtest_brief=1)
  set_tests_properties(halfbyte_tests.${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()
