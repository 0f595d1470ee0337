embertier_tests(api/c)
add_dependencies(c_tests embertier)

add_test(NAME SharedLibrary.ExportsThePublicApiAndNothingElse
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/symbols_test.sh ${CMAKE_NM} $<TARGET_FILE:embertier>)
set_tests_properties(SharedLibrary.ExportsThePublicApiAndNothingElse PROPERTIES LABELS c)

# Compiled here too, for the warnings and the linter. C99 is the oldest that c.h promises.
add_library(embertier_consumers OBJECT
  ${PROJECT_SOURCE_DIR}/examples/c/train.c ${PROJECT_SOURCE_DIR}/examples/cpp/train.cc
  ${PROJECT_SOURCE_DIR}/examples/cpp/collection.cc)
target_link_libraries(embertier_consumers PRIVATE embertier::embertier embertier_options)
set_target_properties(embertier_consumers PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
if(EMBERTIER_SANITIZE)
  set_target_properties(embertier_consumers PROPERTIES EXCLUDE_FROM_ALL ON)
elseif(EMBERTIER_STRICT)
  target_compile_options(embertier_consumers PRIVATE
    "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wpedantic;-Wstrict-prototypes;-Werror>")
endif()

if(EMBERTIER_INSTALL AND NOT EMBERTIER_SANITIZE)
  set(tools CC=${CMAKE_C_COMPILER} CXX=${CMAKE_CXX_COMPILER} CMAKE=${CMAKE_COMMAND}
    "CMAKE_GENERATOR=${CMAKE_GENERATOR}" PKG_CONFIG=${PKG_CONFIG_EXECUTABLE})
  add_test(NAME Install.ConsumersTrainThroughAnSsdTier
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR}
      ${CMAKE_INSTALL_LIBDIR})
  set_tests_properties(Install.ConsumersTrainThroughAnSsdTier PROPERTIES
    ENVIRONMENT "${tools}" LABELS c TIMEOUT 900)
endif()
