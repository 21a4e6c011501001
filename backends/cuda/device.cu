// The cards, and launching on them.
#include <cuda.h>
#include <dlfcn.h>

#include "launch.h"

namespace fusedops {
namespace {

// The node that a stream's next kernel would follow in the graph that it is capturing; null if there is not just one.
Status find_last_node(cudaStream_t stream, bool& capturing, cudaGraphNode_t& node) {
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* edges;
  FUSEDOPS_TRY(status_of(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count)));
#else
  FUSEDOPS_TRY(status_of(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count)));
#endif
  capturing = status == cudaStreamCaptureStatusActive;
  node = capturing && count == 1 ? nodes[0] : nullptr;
  return nullptr;
}

}  // namespace
namespace {

// A new thread has no driver context, and tensor maps cannot be made without one. One that it has, which may be a green
// context, must stay.
Status ensure_context(int device) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto get_current =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver ? dlsym(driver, "cuCtxGetCurrent") : nullptr);
  CUcontext current = nullptr;
  if (get_current) get_current(&current);
  return current ? nullptr : status_of(cudaSetDevice(device));
}

}  // namespace

Status prepare_launch(const Context& context, Launch& launch) {
  if (context.device < 0 || context.device >= kMaxDevices) return "the device's index is out of range";
  thread_local Card cards[kMaxDevices];
  Card& card = cards[context.device];
  if (!card.multiprocessors) {
    FUSEDOPS_TRY(ensure_context(context.device));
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

Status launch_early(const void* kernel, const Context& context, const Geometry& geometry, const void* params) {
  if (context.device < 0 || context.device >= kMaxDevices) return "the device's index is out of range";
  // Code for an older architecture, compiled by the driver for this one, has no wait in it and may not start early.
  // The kernels that a card runs all come from one architecture, so any of them tells.
  static std::atomic<int> architectures[kMaxDevices];
  if (!architectures[context.device]) {
    cudaFuncAttributes compiled;
    FUSEDOPS_TRY(status_of(cudaFuncGetAttributes(&compiled, kernel)));
    architectures[context.device] = compiled.ptxVersion;
  }
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  // In a graph, dependent launch costs up to half a microsecond unless the previous kernel signals early, as ours do.
  thread_local cudaGraphNode_t our_last_node;
  const auto stream = static_cast<cudaStream_t>(context.stream);
  bool capturing;
  cudaGraphNode_t previous;
  FUSEDOPS_TRY(find_last_node(stream, capturing, previous));
  if (architectures[context.device] >= 90 && (!capturing || previous == our_last_node)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (geometry.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(geometry.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{geometry.grid, geometry.threads, static_cast<size_t>(geometry.shared_bytes),
                                  stream,        attributes,       count};
  void* arguments[] = {const_cast<void*>(params)};
  FUSEDOPS_TRY(status_of(cudaLaunchKernelExC(&config, kernel, arguments)));
  return capturing ? find_last_node(stream, capturing, our_last_node) : nullptr;
}

}  // namespace fusedops

int32_t fusedops_device_count() {
  int count = 0;
  return fusedops::status_of(cudaGetDeviceCount(&count)) ? 0 : count;
}
