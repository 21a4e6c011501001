#include "matmul.h"

FUSEDOPS_MATMUL_KERNEL(fusedops_matmul_float32, float)
