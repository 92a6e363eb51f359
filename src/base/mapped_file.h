#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace spanwise {

// A whole file, mapped for reading. Safe to share between threads.
class MappedFile {
 public:
  // Throws an Error that names the file.
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return {static_cast<std::byte*>(data_), size_}; }
  std::string_view text() const { return {static_cast<char*>(data_), size_}; }

  // Takes the file out of this process's resident memory. It stays readable.
  void Release() const;

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace spanwise
