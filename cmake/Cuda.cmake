# The CUDA kernels. Without them the GPU tier has only its emulated device.

string(TOUPPER "${EMBERTIER_CUDA}" cuda_wanted)
if(cuda_wanted STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc was found: building without the CUDA kernels")
    return()
  endif()
elseif(NOT EMBERTIER_CUDA)
  return()
endif()

# Machine code and PTX for each; the PTX lets the driver compile for later GPUs.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90)
endif()
# Naming the runtime ourselves also serves targets of projects that do not enable CUDA.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  if(cuda_wanted STREQUAL "AUTO")
    message(STATUS "nvcc is older than 12: building without the CUDA kernels")
    return()
  endif()
  message(FATAL_ERROR "The CUDA kernels need nvcc 12 or later; or pass -DEMBERTIER_CUDA=OFF")
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit REQUIRED)

# A library of its own, so that nvcc sees none of the flags and headers of our dependencies.
add_library(embertier_cuda STATIC kernels/gpu/launch.cu)
target_include_directories(embertier_cuda PRIVATE ${PROJECT_SOURCE_DIR} include
  $<TARGET_PROPERTY:absl::status,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(embertier_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden
  EXPORT_COMPILE_COMMANDS OFF)
# The same arithmetic as on the CPU.
target_compile_options(embertier_cuda PRIVATE
  --fmad=false --prec-div=true --prec-sqrt=true --ftz=false)
if(EMBERTIER_STRICT)
  # scripts/check-kernels reads the PTX out of the object, so it is left uncompressed.
  target_compile_options(embertier_cuda PRIVATE --Werror=all-warnings --no-compress)
endif()
target_link_libraries(embertier_cuda PUBLIC CUDA::cudart_static)

target_link_libraries(embertier_core PRIVATE embertier_cuda)
set_source_files_properties(tiers/gpu/cuda_device.cc PROPERTIES
  COMPILE_DEFINITIONS EMBERTIER_WITH_CUDA)
