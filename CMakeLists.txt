cmake_minimum_required(VERSION 3.20)
project(inference_patches LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

function(find_headers variable package folder)
  set(script "import importlib.metadata as m; print(m.distribution('${package}').locate_file('${folder}'))")
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "${script}"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

find_headers(cuda_headers nvidia-cuda-runtime-cu12 nvidia/cuda_runtime/include)
find_headers(dlpack_headers apache-tvm-ffi tvm_ffi/include)

# Beside the package, not inside it: run from a checkout, the source tree hides the installed one.
set(NATIVE_PACKAGE inference_patches_native)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(bindings NO_EXTRAS ${binding_sources})
# As one unit: pybind11's headers take longer to compile than any of these files.
set_target_properties(bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(bindings PRIVATE csrc)
target_include_directories(bindings SYSTEM PRIVATE ${cuda_headers} ${dlpack_headers})
target_compile_options(bindings PRIVATE -Wall -Wextra)
target_link_libraries(bindings PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS bindings DESTINATION ${NATIVE_PACKAGE})
install(FILES inference_patches.pth DESTINATION .)

# Compiles each of `sources` for sm_70, and for the architectures that follow it.
function(add_kernels folder sources)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS csrc/common/* ${folder}/*)
  set(compiler ${CMAKE_SOURCE_DIR}/csrc/compile_kernels.py)
  foreach(source ${sources})
    get_filename_component(stem ${source} NAME_WE)
    set(base ${CMAKE_BINARY_DIR}/kernels/${stem})
    set(outputs ${base}.compute_70.ptx ${base}.json)
    foreach(architecture sm_70 ${ARGN})
      list(APPEND outputs ${base}.${architecture}.cubin)
    endforeach()
    if(sm_75 IN_LIST ARGN)
      list(APPEND outputs ${base}.compute_75.ptx)
    endif()
    add_custom_command(
      OUTPUT ${outputs}
      COMMAND Python::Interpreter ${compiler} ${source} ${CMAKE_BINARY_DIR}/kernels ${ARGN}
      DEPENDS ${compiler} ${headers}
      VERBATIM)
    list(APPEND kernel_files ${outputs})
  endforeach()
  set(kernel_files ${kernel_files} PARENT_SCOPE)
endfunction()

file(GLOB volta_sources CONFIGURE_DEPENDS csrc/sm70/*.cuh)
file(GLOB tensor_core_sources
  csrc/sm70/attention.cuh csrc/sm70/gdn_projection.cuh csrc/sm70/hc.cuh csrc/sm70/linear.cuh
  csrc/sm70/moe.cuh)
list(REMOVE_ITEM volta_sources ${tensor_core_sources})
add_kernels(csrc/sm70 "${tensor_core_sources}" sm_75)
add_kernels(csrc/sm70 "${volta_sources}")
add_kernels(csrc/dsv4 ${CMAKE_SOURCE_DIR}/csrc/dsv4/dsv4_rms.cuh sm_80 sm_90 sm_100 sm_120)
add_custom_target(kernels ALL DEPENDS ${kernel_files})
install(FILES ${kernel_files} DESTINATION ${NATIVE_PACKAGE}/kernels)
