// Rows of kKernels (kernel_table.h) for float32 on Hopper.
{"hopper_split_128x128", Family::kHopperSplit, 128, 128, 256, 3, 2, false, 2},
{"hopper_split_64x64", Family::kHopperSplit, 64, 64, 256, 3, 1, false, 1},
{"hopper_split_64x32", Family::kHopperSplit, 64, 32, 256, 4, 1, false, 1},
{"hopper_split_64x16", Family::kHopperSplit, 64, 16, 256, 5, 1, false, 0},
