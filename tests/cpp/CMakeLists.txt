find_package(GTest REQUIRED)

function(add_suite name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  target_link_libraries(${name}_tests PRIVATE lockstep_${name} GTest::gmock_main)
  # ThreadSanitizer cannot start in an address space that is randomised as widely as is now usual.
  if(LOCKSTEP_SANITIZE)
    set(launcher setarch --addr-no-randomize)
  endif()
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:${name}_tests>)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

add_suite(transport)
# See transport/one_mapping.cpp.
target_link_options(transport_tests PRIVATE LINKER:--wrap=mmap,--wrap=munmap)

# The plugin is not built with sanitizers, which cannot follow its threads.
if(LOCKSTEP_SANITIZE)
  set_target_properties(lockstep_core PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  add_suite(core)
  target_compile_definitions(core_tests PRIVATE CPU_PLUGIN="${PLUGIN_DIR}/xla_cpu_pjrt.so")
endif()

# tests/wrapper.py builds this for itself. It is named here for the linter.
add_library(wrapper_plugin MODULE EXCLUDE_FROM_ALL plugin/wrapper.cpp)
target_include_directories(wrapper_plugin SYSTEM PRIVATE ${PJRT_INCLUDE})
