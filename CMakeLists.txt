cmake_minimum_required(VERSION 3.25)
project(jaxgather LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The kernels need GCC's vector extensions, which MSVC lacks. Build under WSL.")
endif()

set(JAXGATHER_CUDA AUTO CACHE STRING "Build the CUDA extension: AUTO, ON (or fail), OFF")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(${PROJECT_SOURCE_DIR})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The folder of an installed Python package, or nothing.
function(find_python_folder result package folder)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u, pathlib as p
paths = [p.Path(d, '${folder}') for d in u.find_spec('${package}').submodule_search_locations]
print(next(d for d in paths if d.exists()).as_posix())"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

if(NOT XLA_INCLUDE)
  find_python_folder(XLA_INCLUDE jaxlib include)
endif()
if(NOT XLA_INCLUDE)
  message(FATAL_ERROR "The build needs jaxlib's FFI headers: pip install jaxlib")
endif()

# Lets a checkout tell whether the installed extensions were built from its sources.
install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_FILE \"${PROJECT_BINARY_DIR}/sources.sha256\"
  COMMAND \"${Python_EXECUTABLE}\" -P \"${PROJECT_SOURCE_DIR}/jaxgather/_backends/sources.py\")")
install(FILES ${PROJECT_BINARY_DIR}/sources.sha256 DESTINATION jaxgather)

add_library(decode OBJECT ffi/decode.cc ffi/v1.cc)

function(add_extension name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN jaxgather ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${XLA_INCLUDE})
  target_link_libraries(${name} PRIVATE decode Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION jaxgather)
endfunction()

add_extension(_cpu ffi/cpu_module.cc kernels/cpu/backend.cc kernels/cpu/indices.cc
              kernels/cpu/memory.cc kernels/cpu/parallel.cc kernels/cpu/workspace.cc)

file(GLOB every_kernel CONFIGURE_DEPENDS kernels/cpu/*/*.cc)

# These kernels for one instruction set, whose compiler flags come last.
function(add_cpu_level name kernels)
  add_library(${name} OBJECT kernels/cpu/level.cc kernels/cpu/rare_types.cc kernels/cpu/rows.cc
                             ${kernels})
  target_compile_definitions(${name} PRIVATE JG_LEVEL=${name})
  # -O3 triples the build time and the code for no gain; these are what the kernels need of it.
  target_compile_options(${name} PRIVATE -O2 -ftree-vectorize -fno-trapping-math ${ARGN}
                         $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic -fpeel-loops>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(_cpu PRIVATE JG_HAS_${upper})
  if(NOT ARGN)
    target_link_libraries(_cpu PRIVATE ${name})
    return()
  endif()

  # Every object has its own copy of the inline functions that it uses, and the linker would keep
  # any one of them, perhaps with instructions that the processor lacks. So a level's objects are
  # merged into one, and all its symbols but one are made local.
  target_compile_options(${name} PRIVATE -fno-lto $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
  set(sealed ${PROJECT_BINARY_DIR}/sealed_${name}.o)
  add_custom_command(
    OUTPUT ${sealed}
    COMMAND ${CMAKE_LINKER} -r $<TARGET_OBJECTS:${name}> -o ${sealed}.merged
    COMMAND ${CMAKE_OBJCOPY} --remove-section=.group --keep-global-symbol=jaxgather_level_${name}
            ${sealed}.merged ${sealed}
    DEPENDS ${name} $<TARGET_OBJECTS:${name}>
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(_cpu PRIVATE ${sealed})
endfunction()

add_cpu_level(baseline "${every_kernel}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
  add_cpu_level(avx2 "${every_kernel}" -mavx2 -mfma -mf16c)
  # 512-bit code gains only in bag sums. In other kernels it is no faster, and on Skylake slower.
  add_cpu_level(avx512 kernels/cpu/reduce/sum.cc
                -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  target_compile_definitions(avx512 PRIVATE JG_ONLY_BAG_SUMS)
endif()

string(TOUPPER "${JAXGATHER_CUDA}" cuda_wanted)
if(NOT cuda_wanted OR (cuda_wanted STREQUAL AUTO AND NOT LINUX))
  return()
endif()

# An installed nvcc 12 or later if it works, and otherwise that of NVIDIA's wheels for CUDA 13.
include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(installed_nvcc nvcc NO_CACHE NO_CMAKE_SYSTEM_PATH)
  if(installed_nvcc)
    execute_process(COMMAND ${installed_nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  endif()
  if(banner MATCHES "release (1[2-9]|[2-9][0-9])")
    check_language(CUDA)  # it may refuse a host compiler that is newer than itself
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
    find_python_folder(wheel_bin nvidia cu13/bin)
  endif()
  if(EXISTS "${wheel_bin}/nvcc")
    set(ENV{CUDACXX} "${wheel_bin}/nvcc")
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L${wheel_bin}/../lib")
  endif()
endif()

check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  set(problem "No working nvcc was found. Install CUDA 12 or 13, or set JAXGATHER_CUDA=OFF.")
  if(cuda_wanted STREQUAL AUTO)
    message(WARNING "${problem} Building without the CUDA extension.")
    return()
  endif()
  message(FATAL_ERROR "${problem}")
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # 90 brings PTX, for later GPUs
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS kernels/cuda/*.cu)
# Apart from the module, so that a compiler cache can serve them to every Python's build.
add_library(cuda_kernels OBJECT ${cuda_sources})
add_extension(_cuda ffi/cuda_module.cc $<TARGET_OBJECTS:cuda_kernels>)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# The extension says what it was compiled for, so that a GPU that cannot load it is left to XLA.
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(architectures MATCHES "^(native|all|all-major)$")
  string(MAKE_C_IDENTIFIER "${architectures}" keyword)
  string(TOUPPER "${keyword}" keyword)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES_${keyword}})
endif()
list(JOIN architectures " " architectures)
set_source_files_properties(ffi/cuda_module.cc PROPERTIES COMPILE_DEFINITIONS
                            JG_CUDA_ARCHITECTURES="${architectures}")
if(wheel_bin)
  target_link_directories(_cuda PRIVATE ${wheel_bin}/../lib)
endif()
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
