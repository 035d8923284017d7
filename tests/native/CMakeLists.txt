# The product's own module, less the instruction sets that UNUSED matches: each would take minutes to instrument.
cmake_minimum_required(VERSION 3.18)
project(sanitized LANGUAGES CXX)

add_subdirectory(../.. module)
get_target_property(SOURCES _native SOURCES)
list(FILTER SOURCES EXCLUDE REGEX "/x86/(${UNUSED})\\.cpp$")
set_property(TARGET _native PROPERTY SOURCES ${SOURCES} ${CMAKE_CURRENT_SOURCE_DIR}/absent_kernels.cpp)
