cmake_minimum_required(VERSION 3.25)
project(lockstep LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "Lockstep runs only on Linux on x86-64, and this is ${CMAKE_SYSTEM_NAME} on "
                      "${CMAKE_SYSTEM_PROCESSOR}. Use a linux/amd64 container, or WSL 2 on Windows.")
endif()

option(LOCKSTEP_TESTS "Build the C++ tests instead of the Python extension" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")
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
if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
endif()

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

# The layers that need nothing from libtorch. They compile in a second or two each.
file(GLOB core_sources CONFIGURE_DEPENDS csrc/pjrt/*.cpp csrc/graph/*.cpp csrc/runtime/*.cpp)
list(APPEND core_sources ${PROJECT_SOURCE_DIR}/csrc/tensor/storage.cpp
                         ${PROJECT_SOURCE_DIR}/csrc/tensor/view.cpp
                         ${PROJECT_SOURCE_DIR}/csrc/kernels/vectorised.cpp)
add_library(lockstep_core STATIC ${core_sources})
target_include_directories(lockstep_core PUBLIC csrc)
target_include_directories(lockstep_core SYSTEM PUBLIC ${PJRT_INCLUDE})
target_link_libraries(lockstep_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# One build of the vectorised kernels for each instruction set. The linker keeps the first copy of
# a library template that it meets, so these come last, and in order of what they demand.
file(GLOB simd_sources CONFIGURE_DEPENDS csrc/kernels/simd/*.cpp)
function(add_simd_kernels isa lanes)
  add_library(lockstep_${isa} STATIC ${simd_sources})
  target_include_directories(lockstep_${isa} PRIVATE csrc)
  target_include_directories(lockstep_${isa} SYSTEM PRIVATE ${PJRT_INCLUDE})
  target_compile_definitions(lockstep_${isa} PRIVATE LOCKSTEP_ISA=${isa} LOCKSTEP_LANES=${lanes})
  target_compile_options(lockstep_${isa} PRIVATE -O3 -ffp-contract=fast -fno-math-errno
                                                 -fno-trapping-math ${ARGN})
  target_link_libraries(lockstep_core PUBLIC lockstep_${isa})
endfunction()
add_simd_kernels(baseline 4)
add_simd_kernels(avx2 8 -mavx2 -mfma)
add_simd_kernels(avx512 16 -march=skylake-avx512 -mprefer-vector-width=512)

# This takes only torch's header-only number types.
file(GLOB transport_sources CONFIGURE_DEPENDS csrc/transport/*.cpp)
add_library(lockstep_transport STATIC ${transport_sources})
target_include_directories(lockstep_transport PUBLIC csrc)
target_include_directories(lockstep_transport SYSTEM PUBLIC ${TORCH_DIR}/include)
target_link_libraries(lockstep_transport PUBLIC Threads::Threads)
# -O2 does not vectorise loops of unknown length.
set_source_files_properties(csrc/transport/reduction.cpp PROPERTIES COMPILE_OPTIONS -O3)

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  return()
endif()

file(GLOB extension_sources CONFIGURE_DEPENDS csrc/tensor/*.cpp csrc/ops/*.cpp csrc/kernels/*.cpp
     csrc/collectives/*.cpp csrc/python/*.cpp)
list(REMOVE_ITEM extension_sources ${core_sources})
Python_add_library(_lockstep MODULE WITH_SOABI ${extension_sources})
target_compile_definitions(_lockstep PRIVATE AT_PER_OPERATOR_HEADERS USE_DISTRIBUTED)
target_include_directories(_lockstep SYSTEM PRIVATE ${TORCH_DIR}/include/torch/csrc/api/include)
# No RPATH: importing torch first has loaded these, from wherever the user's torch is.
target_link_directories(_lockstep PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(_lockstep PRIVATE lockstep_transport lockstep_core c10 torch_cpu torch_python)
set_target_properties(_lockstep PROPERTIES SKIP_BUILD_RPATH ON)

# torch_xla reads this before it loads a binary that may not link against another torch.
set(torch_version_header ${TORCH_DIR}/include/torch/headeronly/version.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_version_header})
file(READ ${torch_version_header} torch_version)
string(REGEX MATCH "define TORCH_VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)" _ "${torch_version}")
file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"${CMAKE_MATCH_1}.${CMAKE_MATCH_2}\"\n")

install(TARGETS _lockstep DESTINATION torch_xla)
install(FILES ${PROJECT_BINARY_DIR}/_built_for.py DESTINATION torch_xla)
