# Run by build_support/ascend.py, which sets ASCENDC_CMAKE, ASCEND_CANN_PACKAGE_PATH, SOC_VERSION, TORCH_ROOT and
# TORCH_NPU_ROOT.
cmake_minimum_required(VERSION 3.16)
project(fusedops_ascend LANGUAGES C CXX)

include(${ASCENDC_CMAKE})

ascendc_library(matmul_kernels STATIC
                kernels/matmul_float16.cpp kernels/matmul_bfloat16.cpp kernels/matmul_float32.cpp)
# With both, the generated entry sets up the system workspace, through which the vector cores reach their cube.
ascendc_compile_definitions(matmul_kernels PRIVATE -DHAVE_WORKSPACE -DHAVE_TILING -DASCENDC_DUMP=0)

ascendc_library(elementwise_kernels STATIC kernels/elementwise.cpp)
ascendc_compile_definitions(elementwise_kernels PRIVATE -DASCENDC_DUMP=0)

add_library(fusedops_ascend SHARED binding.cpp overflow_status.cpp)
target_link_options(fusedops_ascend PRIVATE LINKER:--wrap=AllocAscendMemDevice,--wrap=FreeAscendMemDevice)
set_target_properties(fusedops_ascend PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON)
# torch-npu's own copy of the ACL headers comes first: its headers were written against that one.
target_include_directories(fusedops_ascend PRIVATE
                           ${TORCH_NPU_ROOT}/include/third_party/acl/inc ${TORCH_NPU_ROOT}/include
                           ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_link_directories(fusedops_ascend PRIVATE ${TORCH_ROOT}/lib ${TORCH_NPU_ROOT}/lib)
target_link_libraries(fusedops_ascend PRIVATE matmul_kernels elementwise_kernels torch_npu torch_cpu c10)
