find_package(benchmark 1.7 REQUIRED)

add_library(embertier_bench_support STATIC cases.cc)
target_link_libraries(embertier_bench_support PUBLIC embertier_workloads benchmark::benchmark)

# Each <name>_bench.cc is a program, so that no case inherits the heap and threads of another kind.
file(GLOB programs CONFIGURE_DEPENDS *_bench.cc)
foreach(program IN LISTS programs)
  get_filename_component(name ${program} NAME_WE)
  add_executable(${name} ${program})
  target_link_libraries(${name} PRIVATE embertier_bench_support embertier_test_support)
endforeach()
