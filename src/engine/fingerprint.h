#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>

#include "base/hash.h"
#include "base/poll.h"
#include "base/settings.h"

namespace spanwise {

// Raise this with any change that can alter a bit of a logit or of a score, so that answers stored
// before it are not used. A test fails until it is raised.
inline constexpr int kArithmeticVersion = 3;

// All that an Engine or an Embedder reads before it loads.
inline constexpr std::array kSmallFiles = {
    "config.json",           "generation_config.json",    "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json",   "chat_template.jinja",
    "modules.json",          "sentence_bert_config.json", "1_Pooling/config.json"};

// The contents of those that a folder has, by name.
using SmallFiles = std::map<std::string, std::string>;
SmallFiles ReadSmallFiles(const std::filesystem::path& folder);

// Following `digest`.
Digest DigestOfSmallFiles(const SmallFiles& files, Digest digest);

// Of the weights, the config and the tokenizer, following `digest`.
Digest DigestOfModel(const std::filesystem::path& folder, Digest digest, const Poll& poll);

// See Engine::Fingerprint.
Digest TakeFingerprint(const Settings& settings, const std::filesystem::path& folder,
                       const Poll& poll);

}  // namespace spanwise
