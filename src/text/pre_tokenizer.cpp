// A pattern runs over one ASCII stand-in for each character, so PCRE2's own Unicode tables are
// never read. That is sound for the patterns listed here, which name no character outside ASCII.
// Each of them also matches at every position, and takes linear time over a whole text.
#include "text/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cassert>
#include <new>

#include "base/error.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwenPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

std::string_view SplitPattern(const Json& step) {
  if (step.at("behavior") != "Isolated" || step.value("invert", false)) {
    throw Error("its Split step does not isolate its matches");
  }
  const std::string pattern = step.at("pattern").value("Regex", "");
  for (const std::string_view known : {kByteLevelPattern, kLlama3Pattern, kQwenPattern}) {
    if (pattern == known) return known;
  }
  throw Error("its Split pattern ", Excerpt(pattern), " is not GPT-2's, Llama 3's or Qwen's");
}

template <class T>
std::shared_ptr<T> Own(T* object, void (*release)(T*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

}  // namespace

PreTokenizer::PreTokenizer(const Json& description) {
  if (description.is_null()) throw Error("it has no ByteLevel pre-tokenizer");
  const Json steps = description.at("type") == "Sequence" ? description.at("pretokenizers")
                                                          : Json::array({description});
  std::string_view pattern;
  bool byte_level = false;
  for (const Json& step : steps) {
    const std::string type = step.at("type");
    if (type == "Digits" && pattern.empty()) {
      if (step.at("individual_digits") != true) throw Error("individual_digits is not set");
      isolates_digits_ = true;
    } else if (type == "Split" && pattern.empty()) {
      pattern = SplitPattern(step);
    } else if (type == "ByteLevel" && !byte_level) {
      if (step.at("add_prefix_space") != false) throw Error("add_prefix_space is not supported");
      if (step.value("use_regex", true) != pattern.empty()) {
        throw Error("use_regex must be set if, and only if, there is no Split step");
      }
      if (pattern.empty()) pattern = kByteLevelPattern;
      byte_level = true;
    } else {
      throw Error("its pre-tokenizer step ", Excerpt(type), " is not supported there");
    }
  }
  if (!byte_level) throw Error("it has no ByteLevel pre-tokenizer");

  int error = 0;
  PCRE2_SIZE offset = 0;
  pattern_ = Own(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                               PCRE2_ANCHORED, &error, &offset, nullptr),
                 pcre2_code_free);
  // Where there is no JIT, PCRE2 interprets the pattern.
  pcre2_jit_compile(pattern_.get(), PCRE2_JIT_COMPLETE);
}

void PreTokenizer::ForEachWord(std::u32string_view text, const Visitor& visit) const {
  while (!text.empty()) {
    const auto digit =
        isolates_digits_ ? std::find_if(text.begin(), text.end(), IsDigit) : text.end();
    if (digit == text.begin()) {
      visit(text.substr(0, 1));
      text.remove_prefix(1);
    } else {
      Match({text.begin(), digit}, visit);
      text = {digit, text.end()};
    }
  }
}

void PreTokenizer::Match(std::u32string_view text, const Visitor& visit) const {
  std::string subject(text.size(), '\0');
  std::transform(text.begin(), text.end(), subject.begin(), AsciiStandIn);
  const auto match = Own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto limits = Own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  // A long run of white space is backtracked over once, which the default limit does not allow.
  pcre2_set_match_limit(limits.get(), UINT32_MAX);
  for (size_t start = 0; start < text.size();) {
    const int status = pcre2_match(pattern_.get(), reinterpret_cast<PCRE2_SPTR>(subject.data()),
                                   subject.size(), start, 0, match.get(), limits.get());
    if (status == PCRE2_ERROR_NOMEMORY) throw std::bad_alloc();
    assert(status == 1);
    const size_t end = pcre2_get_ovector_pointer(match.get())[1];
    visit(text.substr(start, end - start));
    start = end;
  }
}

}  // namespace spanwise
