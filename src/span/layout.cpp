// A message is tokenized whole, whatever texts, values and answers it is made of. Only a plus
// inside it cuts it, at line breaks.
#include "span/layout.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

using Kind = Term::Kind;

// The end of a long question is the part that is surveyed with.
constexpr size_t kMostQuestionTokens = 64;

void Append(std::span<const Token> more, std::vector<Token>& tokens) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

[[noreturn]] void FailTooLong(const Engine& engine, bool is_exact, int64_t tokens) {
  throw Error("its prompt has ", is_exact ? "" : "at least ", FormatCount(tokens), " tokens and ",
              engine.settings().model, " takes ", FormatCount(engine.config().context_length));
}

bool OpensWithSystem(const Term& term) {
  if (term.kind == Kind::kMessage) return term.role == Role::kSystem;
  if (term.kind == Kind::kCross) return OpensWithSystem(term.children.front());
  return std::ranges::any_of(term.children, OpensWithSystem);
}

// The last position that one of its spans takes where it is encoded.
int64_t Farthest(const Layout& layout) {
  int64_t farthest = 0;
  for (const Layout::Part& part : layout.parts) {
    for (const Layout& span : part.spans) {
      farthest = std::max({farthest, std::ssize(part.opening) + span.Positions(), Farthest(span)});
    }
  }
  return farthest;
}

}  // namespace

int64_t Layout::Tokens() const {
  int64_t count = 0;
  for (const Part& part : parts) {
    count += std::ssize(part.tokens);
    for (const Layout& span : part.spans) count += span.Tokens();
  }
  return count;
}

int64_t Layout::Positions() const {
  int64_t count = 0;
  for (const Part& part : parts) {
    int64_t longest = 0;
    for (const Layout& span : part.spans) longest = std::max(longest, span.Positions());
    count += std::ssize(part.tokens) + longest;
  }
  return count;
}

class Typesetter::Writer {
 public:
  // `role` is that of the message which it is a part of, if any.
  Writer(const Typesetter& owner, std::span<const AnswerText> answers,
         std::optional<Role> role = {})
      : owner_(owner),
        engine_(*owner.engine_),
        chat_(engine_.chat()),
        answers_(answers),
        role_(role) {}

  void Add(std::span<const Token> tokens) {
    Append(tokens, layout_.parts.back().tokens);
    if (layout_.is_whole) layout_.known = layout_.parts[0].tokens.size();
  }

  void Add(const Term& term) {
    if (term.kind == Kind::kMessage) return AddMessage(term);
    if (term.kind == Kind::kPlus) return AddPlus(term);
    if (term.kind == Kind::kText) text_ += term.text;
    if (term.kind == Kind::kUnknown) AddGap();
    if (term.kind == Kind::kAnswer) {
      layout_.has_answers = has_answers_ = true;
      if (!answers_.empty()) text_ += answers_[term.call].text;
      if (answers_.empty() || !answers_[term.call].is_whole) AddGap();
    }
    for (const Term& child : term.children) {
      if (term.kind == Kind::kLines) EndLine();
      Add(child);
      if (term.kind == Kind::kLines) text_ += '\n';
    }
  }

  Layout Finish() && {
    if (role_) Flush(false);
    return std::move(layout_);
  }

 private:
  void EndLine() {
    if (!text_.empty() && text_.back() != '\n') text_ += '\n';
  }

  // The white space before it will be part of the next token.
  void AddGap() {
    text_ = TrimEnd(text_);
    Flush(false);
    layout_.is_whole = false;
  }

  void AddMessage(const Term& message) {
    role_ = message.role;
    must_open_ = true;
    for (const Term& child : message.children) Add(child);
    Flush(true);
    role_.reset();
    place_ = Place::kLater;
  }

  void AddPlus(const Term& plus) {
    Layout::Part part = {.opening = chat_.Start(true).tokens};
    // An empty system turn takes the attention that models give to first tokens.
    Append(chat_.Turn(Role::kSystem, "").tokens, part.opening);
    if (role_) {
      EndLine();
      Flush(false);
      Append(chat_.Open(*role_, "").tokens, part.opening);
    }
    for (const Term& child : plus.children) {
      Writer writer(owner_, answers_, role_);
      writer.place_ = Place::kLater;
      writer.Add(child);
      writer.text_ += '\n';
      const Layout& span = part.spans.emplace_back(std::move(writer).Finish());
      layout_.is_whole &= span.is_whole;
      layout_.has_answers |= span.has_answers;
    }
    place_ = Place::kLater;
    part.tokens = std::move(layout_.parts.back().tokens);
    part.question = Question(role_.has_value());
    layout_.parts.back() = std::move(part);
    layout_.parts.emplace_back();
  }

  // The latest text that is not the assistant's, closed if it is still open.
  std::vector<Token> Question(bool close) const {
    std::vector<Token> question = latest_;
    if (close) Append(chat_.Close().tokens, question);
    Append(chat_.Cue().tokens, question);
    return question;
  }

  void Flush(bool close) {
    const bool open = std::exchange(must_open_, false);
    const std::string text = std::exchange(text_, {});
    if (text.empty() && !open && !close) return;
    const int64_t least = std::ssize(text) / engine_.tokenizer().longest_token();
    if (least > engine_.config().context_length) FailTooLong(engine_, false, least);
    const uint64_t kind = 8 * static_cast<uint64_t>(role_.value()) +
                          (place_ == Place::kFirst ? 4 : 0) + (open ? 2 : 0) + (close ? 1 : 0);
    const Digest key = DigestOf(text, {kind, reinterpret_cast<uintptr_t>(&engine_)});
    TokenCache::Tokens tokens = owner_.cache_->Find(key);
    if (!tokens) {
      tokens = Tokenize(text, open, close);
      if (!has_answers_) owner_.cache_->Add(key, tokens);
    }
    has_answers_ = false;
    Add(*tokens);
    if (role_ == Role::kAssistant || (text.empty() && !open)) return;
    const std::span all(*tokens);
    latest_.clear();
    Append(all.last(std::min(all.size(), kMostQuestionTokens)), latest_);
    if (layout_.parts.size() > 1) layout_.parts.end()[-2].question = Question(!close);
  }

  TokenCache::Tokens Tokenize(std::string_view text, bool open, bool close) const {
    std::vector<Token> tokens = !open   ? engine_.tokenizer().Encode(text)
                                : close ? chat_.Turn(role_.value(), text, place_).tokens
                                        : chat_.Open(role_.value(), text, place_).tokens;
    if (close && !open) Append(chat_.Close().tokens, tokens);
    return std::make_shared<const std::vector<Token>>(std::move(tokens));
  }

  const Typesetter& owner_;
  const Engine& engine_;
  const ChatLayout& chat_;
  const std::span<const AnswerText> answers_;
  Layout layout_;
  // Of the message being written: its role, its place, whether its opening is still to come, and
  // the text that is not yet tokenized.
  std::optional<Role> role_;
  Place place_ = Place::kFirst;
  bool must_open_ = false;
  std::string text_;
  bool has_answers_ = false;
  std::vector<Token> latest_;
};

Layout Typesetter::Prompt(std::span<const Term> input, std::span<const AnswerText> answers,
                          bool with_cue) const {
  Writer writer(*this, answers);
  writer.Add(engine_->chat().Start(!input.empty() && OpensWithSystem(input[0])).tokens);
  for (const Term& term : input) writer.Add(term);
  if (with_cue) writer.Add(engine_->chat().Cue().tokens);
  Layout layout = std::move(writer).Finish();
  const int64_t length = std::max(layout.Positions(), Farthest(layout));
  if (length > engine_->config().context_length) FailTooLong(*engine_, layout.is_whole, length);
  return layout;
}

int64_t Typesetter::Count(const Term& term) const {
  Writer writer(*this, {}, term.Has(Kind::kMessage) ? std::nullopt : std::optional(Role::kUser));
  writer.Add(term);
  return std::move(writer).Finish().Tokens();
}

}  // namespace spanwise
