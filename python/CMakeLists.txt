# The one target that depends on the Python version.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
if(SKBUILD_SABI_COMPONENT)  # Before Python 3.12, the stable ABI takes nanobind's split mode.
  set(split_mode BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_core ${split_mode} NB_SUPPRESS_WARNINGS ${sources})
halfbyte_unite_folders(_core ${sources})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_core PRIVATE
  HALFBYTE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}" HALFBYTE_CUDA_BUILD="${HALFBYTE_CUDA_BUILD}")
target_link_libraries(_core PRIVATE halfbyte nlohmann_json::nlohmann_json)

# The stub comes from importing the module, which takes its exception class from the package.
nanobind_add_stub(_core_stub MODULE _core OUTPUT ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_core.pyi
  PYTHON_PATH $<TARGET_FILE_DIR:_core> ${CMAKE_CURRENT_SOURCE_DIR} DEPENDS _core)

install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_core.pyi DESTINATION halfbyte)
install(TARGETS _core halfbyte LIBRARY DESTINATION halfbyte)
if(HALFBYTE_CUDA_ENABLED)
  install(TARGETS halfbyte_cuda halfbyte_check DESTINATION halfbyte)
endif()
