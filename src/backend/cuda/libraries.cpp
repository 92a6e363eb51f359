#include "backend/cuda/libraries.h"

#include <dlfcn.h>

#include "backend/cuda/cuda_backend.h"
#include "base/error.h"

namespace spanwise::cuda {
namespace {

constexpr const char* kDriverFile = "libcuda.so.1";
constexpr const char* kFailure = "Cannot use a GPU";
constexpr int kMajorVersion = CUDA_VERSION / 1000;

}  // namespace

bool HasDriver() { return dlopen(kDriverFile, RTLD_LAZY | RTLD_LOCAL) != nullptr; }

Driver::Driver()
    : SharedLibrary(kDriverFile, kFailure, "Install NVIDIA's driver, or set device=cpu.") {}

int Driver::CheckedVersion() const {
  int found = 0;
  cuDriverGetVersion(&found);
  if (found / 1000 < kMajorVersion) {
    throw Error("NVIDIA's driver is too old: it runs CUDA ", found / 1000, ".", found % 1000 / 10,
                " and spanwise was built with CUDA ", kMajorVersion,
                ". Update it, or set device=cpu.");
  }
  return found;
}

void Driver::Check(CUresult result, const char* action) const {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw Error(
        "The GPU has too little free memory to ", action,
        ". Stop what else uses it, lower kv_memory or step_tokens, or choose a smaller model.");
  }
  const char* cause = nullptr;
  cuGetErrorString(result, &cause);
  throw Error("The GPU failed to ", action, ": ", cause != nullptr ? cause : "an unknown error",
              " (CUDA error ", static_cast<int>(result), "). Set device=cpu to go on without it.");
}

BlasLibrary::BlasLibrary()
    : SharedLibrary(Concatenate("libcublasLt.so.", CUBLAS_VER_MAJOR), kFailure,
                    Concatenate("Install the cuBLAS of CUDA ", kMajorVersion,
                                " and put its folder on LD_LIBRARY_PATH, or set device=cpu.")) {}

void BlasLibrary::Check(cublasStatus_t status, const char* action) const {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error("cuBLASLt failed to ", action, ": ",
              status == CUBLAS_STATUS_ALLOC_FAILED ? "the GPU has too little free memory"
                                                   : cublasLtGetStatusString(status),
              ". Set device=cpu to go on without it.");
}

}  // namespace spanwise::cuda
