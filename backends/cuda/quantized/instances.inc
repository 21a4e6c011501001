// Rows of kKernels (kernel_table.h) for packed weights; `k_bytes` counts the bytes of the input before any quantising.
{"hopper_quantized_integer_128x256", Family::kHopperInteger, 128, 256, 128, 5, 2, false, 0},
{"hopper_quantized_integer_128x128", Family::kHopperInteger, 128, 128, 256, 5, 2, false, 0},
{"hopper_quantized_integer_128x64", Family::kHopperInteger, 128, 64, 512, 4, 2, false, 0},
{"hopper_quantized_integer_128x32", Family::kHopperInteger, 128, 32, 512, 6, 2, false, 0},
{"hopper_quantized_integer_64x16", Family::kHopperInteger, 64, 16, 512, 6, 1, false, 0},
{"hopper_quantized_fp8_128x256", Family::kHopperFp8, 128, 256, 256, 4, 2, false, 1},
{"hopper_quantized_fp8_128x64", Family::kHopperFp8, 128, 64, 256, 8, 2, false, 0},
{"hopper_quantized_fp8_64x16", Family::kHopperFp8, 64, 16, 256, 10, 1, false, 0},
