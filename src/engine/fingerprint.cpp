#include "engine/fingerprint.h"

#include "backend/backend.h"
#include "base/error.h"
#include "base/mapped_file.h"
#include "model/checkpoint.h"

namespace spanwise {

SmallFiles ReadSmallFiles(const std::filesystem::path& folder) {
  SmallFiles files;
  for (const char* name : kSmallFiles) {
    if (std::filesystem::exists(folder / name)) files[name] = MappedFile(folder / name).text();
  }
  return files;
}

Digest DigestOfSmallFiles(const SmallFiles& files, Digest digest) {
  for (const char* name : kSmallFiles) {
    if (const auto file = files.find(name); file != files.end())
      digest = DigestOf(file->second, digest);
  }
  return digest;
}

Digest DigestOfModel(const std::filesystem::path& folder, Digest digest, const Poll& poll) {
  constexpr size_t kPart = 64 << 20;
  std::vector<std::filesystem::path> files = WeightFiles(folder);
  for (const char* name : {"config.json", "tokenizer.json"}) files.push_back(folder / name);
  for (const std::filesystem::path& path : files) {
    const MappedFile file(path);
    for (size_t at = 0; at < file.text().size(); at += kPart) {
      poll();
      digest = DigestOf(file.text().substr(at, kPart), digest);
      file.Release();
    }
  }
  return digest;
}

Digest TakeFingerprint(const Settings& settings, const std::filesystem::path& folder,
                       const Poll& poll) {
  const std::string arithmetic = Concatenate(kArithmeticVersion, " ", NewBackend(settings)->name(),
                                             " ", settings.Get("precision"));
  return DigestOfModel(folder, DigestOf(arithmetic), poll);
}

}  // namespace spanwise
