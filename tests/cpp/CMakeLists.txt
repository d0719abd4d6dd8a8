find_package(GTest)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "The C++ tests need GoogleTest: on Debian, libgtest-dev and libgmock-dev.")
endif()

function(add_suite name library)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE ${library} GTest::gmock_main)
  # The product is optimised as it is released. Optimising the tests too would take longer to build
  # than they take to run.
  target_compile_options(${name} PRIVATE -O0)
  # ThreadSanitizer cannot start in an address space that is randomised as widely as is now usual.
  add_test(NAME ${name} COMMAND setarch --addr-no-randomize $<TARGET_FILE:${name}>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

# Builds the targets with those sanitizers, and hides them from the linter if it has seen them.
function(sanitize sanitizers)
  foreach(target ${ARGN})
    target_compile_options(${target} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all -g1)
    target_link_options(${target} PRIVATE -fsanitize=${sanitizers})
    set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endforeach()
endfunction()

# The plugin is not built with sanitizers, which cannot follow its threads.
add_suite(core_tests cpu heap/*.cpp graph/*.cpp pjrt/*.cpp runtime/*.cpp cpu/*.cpp)
target_compile_definitions(core_tests PRIVATE CPU_PLUGIN="${PLUGIN_DIR}/xla_cpu_pjrt.so")

add_kernels(cpu_kernels_address -Og)
add_suite(kernel_tests_address cpu_kernels_address cpu/kernels/*.cpp)
sanitize(address kernel_tests_address cpu_kernels_address cpu_kernels_address_baseline
         cpu_kernels_address_avx2 cpu_kernels_address_avx512)
set_target_properties(kernel_tests_address PROPERTIES EXPORT_COMPILE_COMMANDS ON)

add_library(crew_thread STATIC ${PROJECT_SOURCE_DIR}/csrc/cpu/evaluator/crew.cpp ${PROJECT_SOURCE_DIR}/csrc/cpu/kernels/tasks.cpp)
add_suite(crew_tests_thread crew_thread cpu/evaluator/crew_test.cpp)
sanitize(thread crew_thread crew_tests_thread)
set_target_properties(crew_tests_thread PROPERTIES EXPORT_COMPILE_COMMANDS ON)

foreach(build "" _thread _address)
  if(build)
    add_layer(transport${build} transport USES Threads::Threads)
  endif()
  add_suite(transport_tests${build} transport${build} transport/*.cpp)
  # See transport/one_mapping.cpp.
  target_link_options(transport_tests${build} PRIVATE LINKER:--wrap=mmap,--wrap=munmap)
endforeach()
sanitize(thread transport_thread transport_tests_thread)
sanitize(address,undefined transport_address transport_tests_address)

# tests/wrapper.py builds this for itself. It is named here for the linter.
add_library(wrapper_plugin MODULE EXCLUDE_FROM_ALL plugin/wrapper.cpp)
