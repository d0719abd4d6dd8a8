cmake_minimum_required(VERSION 3.25)
project(lockstep LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "Lockstep runs only on Linux on x86-64, and this is ${CMAKE_SYSTEM_NAME} on "
                      "${CMAKE_SYSTEM_PROCESSOR}. Use a linux/amd64 container, or WSL 2 on Windows.")
endif()

option(LOCKSTEP_TESTS "Build the C++ tests instead of the Python extension" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
set(PJRT_INCLUDE "" CACHE PATH "A folder with pjrt_c_api.h, if xla-cpu-pjrt is not installed")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${LOCKSTEP_WERROR})
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# Designated initializers leave the other fields of PJRT's argument structs zero on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Finds a package without importing it. find_package(Torch) would demand a CUDA toolkit.
function(locate_python_package variable package)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
locate_python_package(TORCH_DIR torch)
if(NOT PJRT_INCLUDE)
  locate_python_package(PLUGIN_DIR xla_plugins.xla_cpu_pjrt)
  set(PJRT_INCLUDE ${PLUGIN_DIR}/include)
endif()

include_directories(csrc)
include_directories(SYSTEM ${PJRT_INCLUDE} ${TORCH_DIR}/include)

# The sources of a folder of csrc/ and, with RECURSE, of the folders in it.
function(list_sources variable folder)
  cmake_parse_arguments(PARSE_ARGV 2 "" RECURSE "" "")
  set(glob GLOB)
  if(_RECURSE)
    set(glob GLOB_RECURSE)
  endif()
  file(${glob} sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/${folder}/*.cpp)
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# A library for a folder that needs nothing from libtorch. Its files compile in a second or two each.
function(add_layer name folder)
  cmake_parse_arguments(PARSE_ARGV 2 "" "" "" USES)
  list_sources(sources ${folder} ${_UNPARSED_ARGUMENTS})
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${_USES})
endfunction()

# The kernels, with a build of simd/ for each instruction set. The linker keeps the first copy of a
# library template that it meets, so those come last, and in order of what they demand.
function(add_kernels name)
  add_layer(${name} cpu/kernels USES graph)
  foreach(build "baseline;4" "avx2;8;-mavx2;-mfma;-mf16c"
                "avx512;16;-march=skylake-avx512;-mprefer-vector-width=512")
    list(POP_FRONT build isa lanes)
    add_layer(${name}_${isa} cpu/kernels/simd USES heap)
    target_compile_definitions(${name}_${isa} PRIVATE LOCKSTEP_ISA=${isa} LOCKSTEP_LANES=${lanes})
    target_compile_options(${name}_${isa} PRIVATE -ffp-contract=fast -fno-math-errno
                                                  -fno-trapping-math -fopenmp-simd ${build} ${ARGN})
    target_link_libraries(${name} PUBLIC ${name}_${isa})
  endforeach()
endfunction()

add_layer(heap heap USES Threads::Threads)
add_layer(graph graph RECURSE)
add_layer(stablehlo stablehlo USES graph)
add_layer(pjrt pjrt USES ${CMAKE_DL_LIBS})
add_layer(runtime runtime RECURSE USES heap stablehlo pjrt)
add_kernels(cpu_kernels -O3)
add_layer(cpu_xla cpu/xla USES runtime cpu_kernels)
add_layer(cpu_evaluator cpu/evaluator USES runtime cpu_kernels)
add_layer(cpu cpu USES cpu_xla cpu_evaluator)
# This takes only torch's header-only number types.
add_layer(transport transport USES Threads::Threads)
# -O2 does not vectorise loops of unknown length, nor does -O3 the conversions of float16 if they may
# trap.
set_source_files_properties(csrc/transport/reduction.cpp PROPERTIES COMPILE_OPTIONS
                            "-O3;-fno-trapping-math")

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  return()
endif()

# The folders that use libtorch register their ops as they load, so all of their objects are linked.
Python_add_library(_C MODULE WITH_SOABI)
foreach(folder tensor ops collectives cpu/ops cuda tpu python)
  list_sources(sources ${folder} RECURSE)
  target_sources(_C PRIVATE ${sources})
endforeach()
# This halves the time to compile an op. With a header of Lockstep's in it, an edit there would
# compile everything again.
target_precompile_headers(_C PRIVATE <ATen/ExpandUtils.h> <ATen/TensorIterator.h>
                          <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED)
target_include_directories(_C SYSTEM PRIVATE ${TORCH_DIR}/include/torch/csrc/api/include)
# No RPATH: importing torch first has loaded these, from wherever the user's torch is.
target_link_directories(_C PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(_C PRIVATE transport cpu c10 torch_cpu torch_python)
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

# What torch_xla.preflight runs.
add_executable(compile_offline csrc/preflight/compile_offline.cpp)
target_link_libraries(compile_offline PRIVATE pjrt)
add_library(no_driver MODULE csrc/preflight/no_driver.cpp)
set_target_properties(no_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
install(TARGETS compile_offline no_driver DESTINATION torch_xla/_extension/offline)

# torch_xla reads this before it loads a binary that may not link against another torch.
set(torch_version_header ${TORCH_DIR}/include/torch/headeronly/version.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_version_header})
file(READ ${torch_version_header} torch_version)
string(REGEX MATCH "define TORCH_VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)" _ "${torch_version}")
file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"${CMAKE_MATCH_1}.${CMAKE_MATCH_2}\"\n")

install(TARGETS _C DESTINATION torch_xla/_extension)
install(FILES ${PROJECT_BINARY_DIR}/_built_for.py DESTINATION torch_xla/_extension)
