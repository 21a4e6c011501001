// Rows of kKernels (kernel_table.h) for float32 on Hopper.
{"hopper_split_128x128", Family::kHopperSplit, 128, 128, 256, 3, 2, false, 2, {2.32, 0.933, 0.33, 0.318}},
{"hopper_split_64x64", Family::kHopperSplit, 64, 64, 256, 3, 1, false, 1, {2.16, 0.304, 0.148, 0.0811}},
{"hopper_split_64x32", Family::kHopperSplit, 64, 32, 256, 4, 1, false, 1, {1.94, 0.189, 0.102, 0.0641}},
{"hopper_split_64x16", Family::kHopperSplit, 64, 16, 256, 5, 1, false, 0, {1.58, 0.203, 0.109, 0.0437}},
