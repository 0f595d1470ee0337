# The shared library, and what `cmake --install` puts beside it.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The same objects as the static library, so that nothing is compiled twice.
add_library(embertier SHARED $<TARGET_OBJECTS:embertier_core>)
add_library(embertier::embertier ALIAS embertier)
add_library(embertier::c ALIAS embertier)
target_link_libraries(embertier PRIVATE embertier_core)
target_include_directories(embertier INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Once installed, the package config adds these two, for C++ callers only.
target_link_libraries(embertier INTERFACE "$<BUILD_INTERFACE:absl::status;absl::statusor>")
target_compile_features(embertier INTERFACE $<BUILD_INTERFACE:cxx_std_20>)

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
# Background threads outlive the tables, so dlclose must not unmap their code.
target_link_options(embertier PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete")
if(NOT EMBERTIER_SANITIZE)
  target_link_options(embertier PRIVATE "LINKER:-z,defs")
endif()
set_target_properties(embertier PROPERTIES
  EXPORT_NAME c
  INSTALL_RPATH_USE_LINK_PATH ON
  LINK_DEPENDS ${exports}
  LINKER_LANGUAGE CXX
  SOVERSION ${PROJECT_VERSION_MAJOR}
  VERSION ${PROJECT_VERSION})

# A wheel installs what it needs in api/python.
if(SKBUILD OR NOT EMBERTIER_INSTALL)
  return()
endif()

install(TARGETS embertier EXPORT embertier COMPONENT library)
install(DIRECTORY include/embertier TYPE INCLUDE COMPONENT library)
install(FILES LICENSE TYPE DOC COMPONENT library)

set(package ${PROJECT_BINARY_DIR}/package)
set(package_destination ${CMAKE_INSTALL_LIBDIR}/cmake/embertier)
configure_package_config_file(cmake/embertier-config.cmake.in ${package}/embertier-config.cmake
  INSTALL_DESTINATION ${package_destination} NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(${package}/embertier-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(EXPORT embertier NAMESPACE embertier:: FILE embertier-targets.cmake
  DESTINATION ${package_destination} COMPONENT library)
install(FILES ${package}/embertier-config.cmake ${package}/embertier-config-version.cmake
  DESTINATION ${package_destination} COMPONENT library)

# Paths start at the .pc file itself, so that --prefix and moving the folder both work.
function(embertier_pkg_config name language requires)
  cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR
    BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR} OUTPUT_VARIABLE headers)
  configure_file(cmake/embertier.pc.in ${package}/${name}.pc @ONLY)
  install(FILES ${package}/${name}.pc
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT library)
endfunction()
embertier_pkg_config(embertier C++20 "absl_status absl_statusor")
embertier_pkg_config(embertier-c C "")
