cmake_minimum_required(VERSION 3.21)
project(jaxinfer_cpu_kernels LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Found neither GCC nor Clang: installing jaxinfer without its CPU kernels.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(kernels STATIC instruction_sets.cc thread_pool.cc)
target_link_libraries(kernels PUBLIC Threads::Threads)

# The kernels are built once per instruction set, and instruction_sets.cc asks the CPU which it runs.
function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT kernels.cc)
  target_compile_definitions(${name} PRIVATE JAXINFER_ISA=${name} JAXINFER_${upper})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(kernels PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(kernels PRIVATE JAXINFER_X86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(kernels PRIVATE JAXINFER_ARM)
  add_instruction_set(dotprod -march=armv8.2-a+dotprod)
  add_instruction_set(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)  # a test is building the kernels alone
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(jaxinfer_cpu MODULE bindings.cc)
set_target_properties(jaxinfer_cpu PROPERTIES PREFIX "" SUFFIX ".ffi.so")
target_include_directories(jaxinfer_cpu SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(jaxinfer_cpu PRIVATE kernels)
install(TARGETS jaxinfer_cpu LIBRARY DESTINATION jaxinfer)
