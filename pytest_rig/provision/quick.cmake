# The pinned CPU build is compiled at -O0, which halves its build time. This file, which CMake reads after every
# project() call, turns optimisation back on where a running server spends its time.
if(PROJECT_NAME STREQUAL "ggml")
    add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-O3>)
elseif(PROJECT_NAME STREQUAL "llama.cpp")
    # Unoptimised C++ calls thousands of small functions; without this each call goes through the dynamic linker.
    add_link_options(LINKER:-Bsymbolic-functions)

    # The loops over the whole vocabulary: loading it at boot, tokenising, and sampling each token.
    cmake_language(DEFER CALL set_property
        SOURCE src/llama-vocab.cpp src/llama-sampler.cpp src/unicode.cpp TARGET_DIRECTORY llama
        APPEND PROPERTY COMPILE_OPTIONS -O2)
endif()
