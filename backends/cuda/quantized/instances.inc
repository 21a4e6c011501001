// Rows of kKernels (kernel_table.h) for packed weights; `k_bytes` counts the bytes of the input before any quantising.
{"hopper_quantized_integer_128x256", Family::kHopperInteger, 128, 256, 128, 5, 2, false, 0, {1.42, 0.344, 1.07, 0.796}},
{"hopper_quantized_integer_128x128", Family::kHopperInteger, 128, 128, 256, 5, 2, false, 0, {1.61, 0.392, 0.265, 0.451}},
{"hopper_quantized_integer_128x64", Family::kHopperInteger, 128, 64, 512, 4, 2, false, 0, {1.93, 0.484, 0.176, 0.279}},
{"hopper_quantized_integer_128x32", Family::kHopperInteger, 128, 32, 512, 6, 2, false, 0, {1.61, 0.337, 0.0972, 0.219}},
{"hopper_quantized_integer_64x16", Family::kHopperInteger, 64, 16, 512, 6, 1, false, 0, {0.844, 0.115, 0.115, 0.112}},
{"hopper_quantized_fp8_128x256", Family::kHopperFp8, 128, 256, 256, 4, 2, false, 1, {2.24, 0.335, 0.522, 1.97}},
{"hopper_quantized_fp8_128x64", Family::kHopperFp8, 128, 64, 256, 8, 2, false, 0, {1.52, 0.099, 0.227, 0.463}},
{"hopper_quantized_fp8_64x16", Family::kHopperFp8, 64, 16, 256, 10, 1, false, 0, {0.513, 0.0418, 0.0775, 0.0698}},
