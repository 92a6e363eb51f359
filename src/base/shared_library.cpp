#include "base/shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "base/error.h"

namespace spanwise {

SharedLibrary::SharedLibrary(const std::string& file, std::string failure, std::string way_out)
    : failure_(std::move(failure)),
      way_out_(std::move(way_out)),
      handle_(Checked(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL))) {}

void* SharedLibrary::Find(const char* function) const { return Checked(dlsym(handle_, function)); }

void* SharedLibrary::Checked(void* found) const {
  if (found == nullptr) throw Error(failure_, ": ", dlerror(), ". ", way_out_);
  return found;
}

}  // namespace spanwise
