# Each <name>_bench.cc is a program; the other sources are shared between them.
file(GLOB programs CONFIGURE_DEPENDS *_bench.cc)
file(GLOB shared CONFIGURE_DEPENDS *.cc)
list(FILTER shared EXCLUDE REGEX "_bench\\.cc$")

add_library(embertier_bench_support STATIC ${shared})
target_link_libraries(embertier_bench_support PUBLIC embertier_workloads)
foreach(program IN LISTS programs)
  get_filename_component(name ${program} NAME_WE)
  add_executable(${name} ${program})
  target_link_libraries(${name} PRIVATE embertier_bench_support embertier_test_support)
endforeach()
