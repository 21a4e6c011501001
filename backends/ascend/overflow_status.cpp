// Keeps CANN's generated launchers from calling aclrtMalloc and aclrtFree around every launch.
//
// They allocate a word for the kernel's overflow status, and free it without reading it or waiting for the kernel. With
// ASCENDC_DUMP=0 the kernel never writes it. The linker's --wrap option sends their two calls here.
#include <cstdint>

constexpr uint64_t kOverflowStatusBytes = 8;

extern "C" {

uint32_t __real_AllocAscendMemDevice(void** memory, uint64_t bytes);
uint32_t __real_FreeAscendMemDevice(void* memory);

uint32_t __wrap_AllocAscendMemDevice(void** memory, uint64_t bytes) {
  if (bytes != kOverflowStatusBytes) return __real_AllocAscendMemDevice(memory, bytes);
  *memory = nullptr;
  return 0;
}

uint32_t __wrap_FreeAscendMemDevice(void* memory) { return memory ? __real_FreeAscendMemDevice(memory) : 0; }

}  // extern "C"
