# Each <name>_fuzzer.cc is a libFuzzer program, with its first inputs in seeds/<name>.

# A fuzzer builds only the part of the library that it reads with, which is much quicker.
function(embertier_fuzzed part)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(fuzzed_${part} STATIC ${sources})
  target_include_directories(fuzzed_${part} PUBLIC
    ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(fuzzed_${part} PUBLIC -fsanitize=fuzzer-no-link)
  target_link_libraries(fuzzed_${part} PUBLIC embertier_options embertier_dependencies)
endfunction()

embertier_fuzzed(base base/*.cc kernels/row_spec.cc)
embertier_fuzzed(catalog engine/checkpoint/catalog.cc engine/checkpoint/notes.cc)
embertier_fuzzed(config engine/config/*.cc)
embertier_fuzzed(redis tiers/*.cc tiers/redis/*.cc tests/support/files.cc
  tests/support/redis_server.cc)
target_compile_definitions(fuzzed_redis PRIVATE EMBERTIER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
embertier_fuzzed(snapshot engine/snapshot/*.cc)
embertier_fuzzed(ssd tiers/ssd/*.cc)

function(embertier_fuzzer name part)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE fuzzed_${part} fuzzed_base -fsanitize=fuzzer)
endfunction()

embertier_fuzzer(catalog catalog)
embertier_fuzzer(config config)
embertier_fuzzer(log ssd)
embertier_fuzzer(manifest snapshot)
embertier_fuzzer(redis redis)
embertier_fuzzer(safetensors snapshot)
