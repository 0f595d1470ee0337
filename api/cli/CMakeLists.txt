include(GNUInstallDirs)
find_package(CLI11 REQUIRED)

# Tests also run the commands in their own process, where they can watch and fail file operations.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/(main|simulator|workload)\\.cc$")
add_library(embertier_commands STATIC ${sources})
target_link_libraries(embertier_commands PUBLIC embertier_workloads)
embertier_precompile(embertier_commands <nlohmann/json.hpp>)

add_executable(embertier_cli main.cc)
target_link_libraries(embertier_cli PRIVATE embertier_commands CLI11::CLI11)
set_target_properties(embertier_cli PROPERTIES
  OUTPUT_NAME embertier RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# The argument parser runs once, and compiles several times faster unoptimized.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

install(TARGETS embertier_cli RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR} COMPONENT command)
