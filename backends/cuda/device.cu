// What the runtime says about the cards.
#include "launch.h"

namespace fusedops {

int g_knobs[8] = {-1, -1, -1, -1, -1, -1, -1, -1};

Status prepare_launch(const Context& context, Launch& launch) {
  if (context.device < 0 || context.device >= kMaxDevices) return "the device's index is out of range";
  thread_local Card cards[kMaxDevices];
  Card& card = cards[context.device];
  if (!card.multiprocessors) {
    // A new thread has no driver context until this call, and tensor maps cannot be made without one.
    FUSEDOPS_TRY(status_of(cudaSetDevice(context.device)));
    int major, minor;
    FUSEDOPS_TRY(status_of(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, context.device)));
    FUSEDOPS_TRY(status_of(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, context.device)));
    card.capability = 10 * major + minor;
    FUSEDOPS_TRY(
        status_of(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, context.device)));
  }
  launch = {context, card};
  return nullptr;
}

}  // namespace fusedops

FUSEDOPS_EXPORT void fusedops_knob(int i, int value) { fusedops::g_knobs[i] = value; }

int32_t fusedops_device_count() {
  int count = 0;
  return fusedops::status_of(cudaGetDeviceCount(&count)) ? 0 : count;
}
