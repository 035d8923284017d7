# Read as llama.cpp is configured for `make peer`. Its Python binding loads none of these, which are two thirds of the build.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF CACHE BOOL "" FORCE)
