# Installs the C++ library, so that another project can call find_package(halfbyte) and link halfbyte::halfbyte.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/halfbyte)

install(TARGETS halfbyte EXPORT halfbyte)
if(HALFBYTE_CUDA_ENABLED)
  install(TARGETS halfbyte_cuda halfbyte_check DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(DIRECTORY include/halfbyte DESTINATION include)
install(EXPORT halfbyte NAMESPACE halfbyte:: FILE halfbyte-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(halfbyte-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/halfbyte-config-version.cmake DESTINATION ${package_folder})
