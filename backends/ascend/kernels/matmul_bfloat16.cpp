#include "matmul.h"

FUSEDOPS_MATMUL_KERNEL(fusedops_matmul_bfloat16, bfloat16_t)
