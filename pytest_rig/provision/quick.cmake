# A quick build is compiled at -O0, which halves its build time. This file, which CMake reads after every project()
# call, turns optimisation back on where a running server spends its time.
if(PROJECT_NAME STREQUAL "ggml" AND EXISTS "${PROJECT_SOURCE_DIR}/src/iqk")
    # Optimising ik_llama.cpp's C++ kernels would take longer than all the rest.
    add_compile_options($<$<COMPILE_LANGUAGE:C>:-O2>)
elseif(PROJECT_NAME STREQUAL "ggml")
    add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-O3>)
elseif(PROJECT_NAME STREQUAL "llama.cpp")
    # Unoptimised C++ calls thousands of small functions; without these options each call goes through the dynamic linker.
    # Their names would also be half of each library, which every boot loads and every run hashes.
    add_link_options(LINKER:-Bsymbolic-functions LINKER:--strip-all)
    add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fvisibility-inlines-hidden>)

    # A speed comparison knows a quick build by this symbol, wherever its files are copied.
    if(NOT WIN32)
        add_link_options(LINKER:--defsym=pytest_rig_quick_build=1)
    endif()

    # The loops over the whole vocabulary: loading it at boot, tokenising, and sampling each token.
    cmake_language(DEFER CALL set_property
        SOURCE src/llama-vocab.cpp src/llama-sampler.cpp src/unicode.cpp TARGET_DIRECTORY llama
        APPEND PROPERTY COMPILE_OPTIONS -O2)

    # Small files spend their time reading the same headers, so those of one kind are compiled as one.
    function(rig_compile_together target pattern)
        file(GLOB files "${CMAKE_SOURCE_DIR}/${pattern}")
        if(RIG_COMPILE_APART OR NOT TARGET ${target} OR NOT files)
            return()
        endif()
        set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
        string(MAKE_C_IDENTIFIER "${pattern}" group)
        set_source_files_properties(${files} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
    endfunction()
    cmake_language(DEFER CALL rig_compile_together mtmd tools/mtmd/models/*.cpp)
    cmake_language(DEFER CALL rig_compile_together llama-common common/parsers/*.cpp)
    cmake_language(DEFER CALL rig_compile_together llama-common common/jinja/*.cpp)
    cmake_language(DEFER CALL rig_compile_together llama-common common/chat-*.cpp)
endif()
