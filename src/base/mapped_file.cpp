#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace spanwise {

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code failure;
  size_ = std::filesystem::file_size(path, failure);
  if (!failure && size_ > 0) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    data_ = file < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_SHARED, file, 0);
    if (data_ == MAP_FAILED) failure.assign(errno, std::generic_category());
    if (file >= 0) close(file);
  }
  if (failure) throw Error("Cannot read ", path.string(), ": ", failure.message(), ".");
}

MappedFile::~MappedFile() {
  if (size_ > 0) munmap(data_, size_);
}

void MappedFile::Release() const {
  if (size_ > 0) madvise(data_, size_, MADV_DONTNEED);
}

}  // namespace spanwise
