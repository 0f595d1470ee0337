# Flags for our own targets. They reach no project that links us.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_library(embertier_options INTERFACE)
target_compile_definitions(embertier_options INTERFACE _FILE_OFFSET_BITS=64)
# A fused multiply-add would make results depend on the instruction set.
target_compile_options(embertier_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno>")
if(EMBERTIER_STRICT)
  # g++ 12 reports -Wrestrict inside std::string, wrongly.
  target_compile_options(embertier_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Werror;-Wno-missing-field-initializers>"
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")
endif()
if(EMBERTIER_SANITIZE)
  target_compile_options(embertier_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX,C>:-fsanitize=${EMBERTIER_SANITIZE};-fno-sanitize-recover=all>")
  target_link_options(embertier_options INTERFACE -fsanitize=${EMBERTIER_SANITIZE})
endif()

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  # Relative paths let every checkout share one cache. Precompiled headers need the sloppiness.
  find_program(EMBERTIER_CCACHE ccache)
  if(EMBERTIER_CCACHE)
    foreach(language C CXX CUDA)
      set(CMAKE_${language}_COMPILER_LAUNCHER
        env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
        CCACHE_SLOPPINESS=pch_defines,time_macros ${EMBERTIER_CCACHE})
    endforeach()
  endif()
  find_program(EMBERTIER_MOLD mold)
  if(EMBERTIER_MOLD AND EMBERTIER_STRICT AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12.1)
    target_link_options(embertier_options INTERFACE -fuse-ld=mold)
  endif()
endif()
