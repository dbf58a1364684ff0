cmake_minimum_required(VERSION 3.20)
project(inference_patches LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Beside the package, not inside it: run from a checkout, the source tree hides the installed one.
set(NATIVE_PACKAGE inference_patches_native)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(bindings NO_EXTRAS ${binding_sources})
target_include_directories(bindings PRIVATE csrc)
target_compile_options(bindings PRIVATE -Wall -Wextra)
target_link_libraries(bindings PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS bindings DESTINATION ${NATIVE_PACKAGE})

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/sm70/*.cuh)
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS csrc/common/* csrc/sm70/*)
set(compiler ${CMAKE_SOURCE_DIR}/csrc/compile_kernels.py)
foreach(source ${kernel_sources})
  get_filename_component(stem ${source} NAME_WE)
  set(base ${CMAKE_BINARY_DIR}/kernels/${stem})
  add_custom_command(
    OUTPUT ${base}.cubin ${base}.ptx ${base}.json
    COMMAND Python::Interpreter ${compiler} ${source} ${CMAKE_BINARY_DIR}/kernels
    DEPENDS ${compiler} ${kernel_headers}
    VERBATIM)
  list(APPEND kernel_files ${base}.cubin ${base}.ptx ${base}.json)
endforeach()
add_custom_target(kernels ALL DEPENDS ${kernel_files})
install(FILES ${kernel_files} DESTINATION ${NATIVE_PACKAGE}/kernels)
