# Takes the place of CANN's ascendc.cmake. It records what it is asked to compile in requests.txt and, like the real
# one, derives each launcher's declaration from the preprocessed kernel. Like the real one, it cannot build
# twice in one folder, and its launchers ask its runtime for 8 bytes. They launch nothing, and return how many
# allocations the runtime has made and freed.
if(NOT EXISTS "${ASCEND_CANN_PACKAGE_PATH}")
  message(FATAL_ERROR "ASCEND_CANN_PACKAGE_PATH is not set")
endif()

if(EXISTS ${CMAKE_BINARY_DIR}/runtime.cpp)
  message(FATAL_ERROR "unknown file type")
endif()
file(WRITE ${CMAKE_BINARY_DIR}/runtime.cpp [[
  #include <cstdint>
  uint32_t runtime_calls;
  extern "C" uint32_t AllocAscendMemDevice(void** memory, uint64_t) { return *memory = &++runtime_calls, 0; }
  extern "C" uint32_t FreeAscendMemDevice(void*) { return ++runtime_calls, 0; }
]])
set(launcher_preamble [[
  extern uint32_t runtime_calls;
  extern "C" uint32_t AllocAscendMemDevice(void**, uint64_t), FreeAscendMemDevice(void*);
]])
set(launcher_body "{ void* status; AllocAscendMemDevice(&status, 8); FreeAscendMemDevice(status); return runtime_calls; }")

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
         "#include \"${CMAKE_CURRENT_SOURCE_DIR}/kernels/arguments.h\"\n"
         "${launcher_preamble}${declaration} ${launcher_body}\n")
    get_filename_component(name ${source} NAME_WE)
    list(APPEND names ${name})
  endforeach()
  record(${SOC_VERSION} ${target} ${type} ${names})
  add_library(${target} ${type} ${folder}/launchers.cpp ${CMAKE_BINARY_DIR}/runtime.cpp)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${target} INTERFACE ${folder})
endfunction()

function(ascendc_compile_definitions target scope)
  record(${target} ${ARGN})
endfunction()
