# Compiling sources in batches takes about half the time. Only our own strict builds do it.

find_program(EMBERTIER_PYTHON3 python3)

# Replaces the sources in the list `variable` by batches of them.
function(embertier_batch variable)
  if(NOT EMBERTIER_STRICT OR NOT EMBERTIER_PYTHON3)
    return()
  endif()
  set(alone)
  set(joined)
  foreach(source IN LISTS ${variable})
    get_source_file_property(definitions ${source} COMPILE_DEFINITIONS)
    if(definitions)
      list(APPEND alone ${source})
    else()
      list(APPEND joined ${source})
    endif()
  endforeach()
  set(script ${PROJECT_SOURCE_DIR}/cmake/batches.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script} ${joined})
  execute_process(COMMAND ${EMBERTIER_PYTHON3} ${script} ${PROJECT_BINARY_DIR}/batches ${joined}
    OUTPUT_VARIABLE batches COMMAND_ERROR_IS_FATAL ANY)
  # g++ would take each source of a batch for a header that others include.
  foreach(batch IN LISTS batches)
    if(batch MATCHES "\\.batch\\.cc$" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      set_source_files_properties(${batch} PROPERTIES COMPILE_OPTIONS -Wno-subobject-linkage)
    endif()
  endforeach()
  set(${variable} ${batches} ${alone} PARENT_SCOPE)
endfunction()
