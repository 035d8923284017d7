cmake_minimum_required(VERSION 3.18)
project(moebox LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE ${CMAKE_CURRENT_SOURCE_DIR}/engine/native)
file(GLOB SOURCES CONFIGURE_DEPENDS ${NATIVE}/*.cpp ${NATIVE}/ops/*.cpp ${NATIVE}/kernels/*.cpp)

# Only an instruction set's own file is compiled for it, and it is chosen at run time: one build runs on any CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND SOURCES ${NATIVE}/kernels/avx2/avx2.cpp)
  set_source_files_properties(${NATIVE}/kernels/avx2/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

nanobind_add_module(_native NOMINSIZE NOSTRIP ${SOURCES})
target_include_directories(_native PRIVATE ${NATIVE})
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno)
target_link_libraries(_native PRIVATE Threads::Threads)

install(TARGETS _native LIBRARY DESTINATION engine/backends/cpu)
