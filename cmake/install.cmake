# The C++ library: spanwise::spanwise is every layer up to src/span.
include(CMakePackageConfigHelpers)

set(library_layers base text backend model kv engine span)
add_library(spanwise INTERFACE)
add_library(spanwise::spanwise ALIAS spanwise)
target_link_libraries(spanwise INTERFACE spanwise_span)

foreach(layer ${library_layers})
  install(TARGETS spanwise_${layer} EXPORT spanwise)
  install(DIRECTORY src/${layer} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/spanwise
    FILES_MATCHING PATTERN "*.h" REGEX "/(json|json_walk|wire|packer|courier)[.]h$" EXCLUDE PATTERN cuda EXCLUDE)
endforeach()
install(TARGETS spanwise EXPORT spanwise)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/spanwise)
install(EXPORT spanwise NAMESPACE spanwise:: FILE spanwise-targets.cmake
  DESTINATION ${package_folder})
write_basic_package_version_file(spanwise-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/spanwise-config.cmake ${PROJECT_BINARY_DIR}/spanwise-config-version.cmake
  DESTINATION ${package_folder})
