// NVIDIA's libraries, opened only when a GPU is asked for.
#pragma once

#include <cublasLt.h>
#include <cuda.h>

#include "base/shared_library.h"

namespace spanwise::cuda {

class Driver : SharedLibrary {
 public:
  // Throws an Error if there is none, or it is too old.
  Driver();

  // Throws an Error for any result but success. `action` ends "The GPU failed to …".
  void Check(CUresult result, const char* action) const;

  SPANWISE_FUNCTION(cuDriverGetVersion);
  // Before the functions that an old driver lacks.
  const int version = CheckedVersion();

  SPANWISE_FUNCTION(cuGetErrorString);
  SPANWISE_FUNCTION(cuInit);
  SPANWISE_FUNCTION(cuDeviceGetCount);
  SPANWISE_FUNCTION(cuDeviceGet);
  SPANWISE_FUNCTION(cuDeviceGetName);
  SPANWISE_FUNCTION(cuDeviceGetAttribute);
  SPANWISE_FUNCTION(cuDevicePrimaryCtxRetain);
  SPANWISE_FUNCTION(cuDevicePrimaryCtxRelease);
  SPANWISE_FUNCTION(cuCtxPushCurrent);
  SPANWISE_FUNCTION(cuCtxPopCurrent);
  SPANWISE_FUNCTION(cuModuleLoadData);
  SPANWISE_FUNCTION(cuModuleUnload);
  SPANWISE_FUNCTION(cuModuleGetFunction);
  SPANWISE_FUNCTION(cuFuncSetAttribute);
  SPANWISE_FUNCTION(cuLaunchKernel);
  SPANWISE_FUNCTION(cuTensorMapEncodeTiled);
  SPANWISE_FUNCTION(cuStreamCreate);
  SPANWISE_FUNCTION(cuStreamDestroy);
  SPANWISE_FUNCTION(cuStreamSynchronize);
  SPANWISE_FUNCTION(cuEventCreate);
  SPANWISE_FUNCTION(cuEventDestroy);
  SPANWISE_FUNCTION(cuEventRecord);
  SPANWISE_FUNCTION(cuEventSynchronize);
  SPANWISE_FUNCTION(cuEventElapsedTime);
  SPANWISE_FUNCTION(cuMemGetInfo);
  SPANWISE_FUNCTION(cuMemAlloc);
  SPANWISE_FUNCTION(cuMemFree);
  SPANWISE_FUNCTION(cuMemAllocHost);
  SPANWISE_FUNCTION(cuMemFreeHost);
  SPANWISE_FUNCTION(cuMemsetD8Async);
  SPANWISE_FUNCTION(cuMemcpyHtoDAsync);
  SPANWISE_FUNCTION(cuMemcpyDtoHAsync);

 private:
  int CheckedVersion() const;
};

class BlasLibrary : SharedLibrary {
 public:
  BlasLibrary();

  void Check(cublasStatus_t status, const char* action) const;

  SPANWISE_FUNCTION(cublasLtGetStatusString);
  SPANWISE_FUNCTION(cublasLtCreate);
  SPANWISE_FUNCTION(cublasLtDestroy);
  SPANWISE_FUNCTION(cublasLtMatmulDescCreate);
  SPANWISE_FUNCTION(cublasLtMatmulDescDestroy);
  SPANWISE_FUNCTION(cublasLtMatmulDescSetAttribute);
  SPANWISE_FUNCTION(cublasLtMatrixLayoutCreate);
  SPANWISE_FUNCTION(cublasLtMatrixLayoutDestroy);
  SPANWISE_FUNCTION(cublasLtMatmulPreferenceCreate);
  SPANWISE_FUNCTION(cublasLtMatmulPreferenceDestroy);
  SPANWISE_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  SPANWISE_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  SPANWISE_FUNCTION(cublasLtMatmul);
};

}  // namespace spanwise::cuda
