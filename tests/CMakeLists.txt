find_package(GTest REQUIRED)
include(GoogleTest)

# Tests spend their time in the library, and compile several times faster unoptimized.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

file(GLOB support CONFIGURE_DEPENDS support/*.cc)
add_library(embertier_test_support STATIC ${support})
target_link_libraries(embertier_test_support PUBLIC embertier_workloads GTest::gtest PkgConfig::hiredis)
set_source_files_properties(support/files.cc PROPERTIES
  COMPILE_DEFINITIONS EMBERTIER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
embertier_precompile(embertier_test_support <fstream> <gtest/gtest.h>)

set(EMBERTIER_SANITIZED_SUITES Concurren Model Ordering Identity CACHE STRING
  "A sanitizer build has the suites whose name holds one of these")
# These parse outside input, so the address sanitizer runs all their suites.
set(parsing_folders engine/checkpoint engine/config engine/snapshot)

# Sets `tests` to the folder's *_test.cc files that this build wants, and `filter` to their suites.
function(embertier_select_tests folder)
  file(GLOB tests CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${folder}/*_test.cc)
  set(filter *)
  if(EMBERTIER_SANITIZE AND
     NOT (EMBERTIER_SANITIZE MATCHES "address" AND folder IN_LIST parsing_folders))
    list(JOIN EMBERTIER_SANITIZED_SUITES "|" names)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tests})
    foreach(file IN LISTS tests)
      file(READ ${file} text)
      if(NOT text MATCHES "(TEST(_F|_P)?\\(|SUITE_P\\([^,]*,?)[ \nA-Za-z0-9]*(${names})")
        list(REMOVE_ITEM tests ${file})
      endif()
    endforeach()
    string(REPLACE "|" "*.*:*" filter "*${names}*.*")
  endif()
  return(PROPAGATE tests filter)
endfunction()

# Each folder with *_test.cc files becomes <folder>_tests, unless it has its own CMakeLists.txt.
function(embertier_tests folder)
  cmake_path(GET folder FILENAME area)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "_test\\.cc$")
  embertier_select_tests(${folder})
  embertier_batch(tests)
  add_executable(${area}_tests ${sources} ${tests})
  embertier_share_precompiled(embertier_test_support ${area}_tests)
  target_link_libraries(${area}_tests PRIVATE embertier_test_support GTest::gtest_main)
  set_target_properties(${area}_tests PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(${area}_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120
    NO_PRETTY_VALUES TEST_FILTER ${filter} PROPERTIES LABELS ${area} TIMEOUT 600)
endfunction()

file(GLOB_RECURSE areas RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *_test.cc)
list(TRANSFORM areas REPLACE "/[^/]*$" "")
list(REMOVE_DUPLICATES areas)
foreach(area IN LISTS areas)
  embertier_select_tests(${area})
  if(NOT tests)
    continue()
  elseif(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${area}/CMakeLists.txt)
    add_subdirectory(${area})
  else()
    embertier_tests(${area})
  endif()
endforeach()
