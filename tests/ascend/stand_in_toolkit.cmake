# Takes the place of CANN's ascendc.cmake. It records what it is asked to compile in requests.txt and, like the real
# one, derives each launcher's declaration from the preprocessed kernel. The launchers do nothing.
if(NOT EXISTS "${ASCEND_CANN_PACKAGE_PATH}")
  message(FATAL_ERROR "ASCEND_CANN_PACKAGE_PATH is not set")
endif()

function(record)
  string(JOIN " " line ${ARGN})
  file(APPEND ${CMAKE_BINARY_DIR}/requests.txt "${line}\n")
endfunction()

function(ascendc_library target type)
  set(folder ${CMAKE_BINARY_DIR}/include/${target})
  foreach(source ${ARGN})
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -E -P -I ../../tests/ascend/emulator ${source}
                    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} OUTPUT_VARIABLE text)
    string(REGEX MATCH "void (fusedops_[a-z0-9_]+)\\(([^)]*) arguments\\)" found "${text}")
    set(launcher aclrtlaunch_${CMAKE_MATCH_1})
    string(REPLACE "uint8_t*" "void*" parameters "${CMAKE_MATCH_2}* arguments")
    set(declaration "extern \"C\" uint32_t ${launcher}(uint32_t blockDim, void* stream, ${parameters})")
    file(WRITE ${folder}/${launcher}.h "${declaration};\n")
    file(APPEND ${folder}/launchers.cpp
         "#include \"${CMAKE_CURRENT_SOURCE_DIR}/kernels/arguments.h\"\n${declaration} { return 0; }\n")
    get_filename_component(name ${source} NAME_WE)
    list(APPEND names ${name})
  endforeach()
  record(${SOC_VERSION} ${target} ${type} ${names})
  add_library(${target} ${type} ${folder}/launchers.cpp)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} INTERFACE ${folder})
endfunction()

function(ascendc_compile_definitions target scope)
  record(${target} ${ARGN})
endfunction()
