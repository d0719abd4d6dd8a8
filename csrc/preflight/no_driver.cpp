// A libcuda.so.1 with no GPU behind it, which only compile_offline loads. cuDNN loads each kernel
// that it has compiled, so only the calls that do that succeed.

namespace {

constexpr int kSuccess = 0;
constexpr int kNoDevice = 100;

int give_handle(void** handle) {
  static char anything;
  *handle = &anything;
  return kSuccess;
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): these names are CUDA's.
extern "C" {

int cuLibraryLoadData(void** library) { return give_handle(library); }
int cuLibraryGetKernel(void** kernel) { return give_handle(kernel); }
int cuLibraryUnload() { return kSuccess; }

int cuDriverGetVersion(int* version) {
  *version = 13020;
  return kSuccess;
}

#define LOCKSTEP_REFUSE(name) \
  int name() { return kNoDevice; }

LOCKSTEP_REFUSE(cuCtxGetCurrent)
LOCKSTEP_REFUSE(cuCtxGetLimit)
LOCKSTEP_REFUSE(cuCtxPopCurrent)
LOCKSTEP_REFUSE(cuCtxPushCurrent)
LOCKSTEP_REFUSE(cuDeviceGet)
LOCKSTEP_REFUSE(cuDeviceGetCount)
LOCKSTEP_REFUSE(cuGetErrorName)
LOCKSTEP_REFUSE(cuGetErrorString)
LOCKSTEP_REFUSE(cuInit)
LOCKSTEP_REFUSE(cuKernelGetAttribute)
LOCKSTEP_REFUSE(cuKernelSetAttribute)
LOCKSTEP_REFUSE(cuLaunchCooperativeKernel)
LOCKSTEP_REFUSE(cuLaunchKernel)
LOCKSTEP_REFUSE(cuLaunchKernelEx)
LOCKSTEP_REFUSE(cuLibraryLoadFromFile)
LOCKSTEP_REFUSE(cuLinkAddData)
LOCKSTEP_REFUSE(cuLinkComplete)
LOCKSTEP_REFUSE(cuLinkCreate)
LOCKSTEP_REFUSE(cuLinkDestroy)
LOCKSTEP_REFUSE(cuOccupancyMaxPotentialClusterSize)
LOCKSTEP_REFUSE(cuStreamGetCtx)
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
#pragma GCC visibility pop
