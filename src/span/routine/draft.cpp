#include "span/routine/draft.h"

#include <algorithm>
#include <utility>

namespace spanwise {
namespace {

// Past these, cells stay open. They keep one row within what a server takes at once.
constexpr size_t kMostForms = 32;
constexpr size_t kMostTailTokens = 500'000;
// Of a row's pairs that have a document of their own, which may never be needed.
constexpr size_t kMostOddHeads = 16;
constexpr size_t kMostOddHeadBytes = 16'000;

}  // namespace

RoutineDraft::RoutineDraft(Judge& judge, Routine outline)
    : judge_(judge), routine_(std::move(outline)) {
  judge_.BoundTokens();
  for (Routine::Row& row : routine_.rows) {
    for (const Routine::Column& column : routine_.columns) {
      row.lists.push_back(routine_.lists.size());
      routine_.lists.emplace_back(row.counts[column.level], Routine::kOpen);
    }
  }
  has_head_.resize(routine_.lists.size());
  odd_heads_.resize(routine_.rows.size());
}

void RoutineDraft::Set(const Place& place, Routine::Cell cell) {
  routine_.lists[routine_.rows[place.row].lists[place.column]][place.partner] = cell;
}

size_t RoutineDraft::Ask(std::span<const Question> questions, std::span<const Place> places) {
  Judge::Cursor cursor;
  size_t left_out = 0;
  for (size_t i = 0; i < questions.size(); ++i) {
    judge_.Advance(cursor, Word(questions[i]));
    const std::optional<Routine::Cell> cell = CellOf(cursor, AskingOf(questions[i]), places[i]);
    if (cell) Set(places[i], *cell);
    left_out += cell ? 0 : 1;
  }
  return left_out;
}

std::optional<size_t> RoutineDraft::HeadOf(const Judge::Cursor& cursor, const Place& place) {
  Routine::Row& row = routine_.rows[place.row];
  const Wording& wording = cursor.wording;
  const Digest key = DigestOf(cursor.head, {place.row});
  const bool is_odd = has_head_[row.lists[place.column]];
  has_head_[row.lists[place.column]] = true;
  if (const auto known = row_heads_.find(key); known != row_heads_.end()) return known->second;
  if (is_odd &&
      (wording.document.size() > kMostOddHeadBytes || ++odd_heads_[place.row] > kMostOddHeads))
    return std::nullopt;
  const auto [entry, is_new] = head_numbers_.try_emplace(cursor.head, documents_.size());
  if (is_new) {
    Document& own = documents_.emplace_back(cursor.head, Document{*cursor.frame, wording}).second;
    own.wording.document = own.text = wording.document;
    own.wording.before = own.before = wording.before;
  }
  row.heads.push_back(static_cast<int64_t>(entry->second));
  return row_heads_[key] = row.heads.size() - 1;
}

std::optional<size_t> RoutineDraft::FormOf(const Asking& asking) {
  if (const auto known = form_numbers_.find(asking.identity); known != form_numbers_.end())
    return known->second;
  if (askings_.size() == kMostForms) return std::nullopt;
  parts_.askings.push_back(&askings_.emplace_back(asking));
  return form_numbers_[asking.identity] = askings_.size() - 1;
}

std::optional<Routine::Cell> RoutineDraft::CellOf(const Judge::Cursor& cursor, const Asking& asking,
                                                  const Place& place) {
  const Digest tail = DigestOf(cursor.wording.tail);
  const uint64_t key = Judge::KeyOf(tail, asking);
  if (const std::optional<Caller::Reply> known = judge_.Peek(cursor.head, key, asking))
    return routine_.columns[place.column].VerdictOf(known->NumberFor(asking));

  const std::optional<size_t> head = HeadOf(cursor, place);
  if (!head) return std::nullopt;
  const Digest prompt = {key, *head};
  if (const auto known = prompt_numbers_.find(prompt); known != prompt_numbers_.end())
    return Routine::CellFor(known->second);
  const std::optional<size_t> form = FormOf(asking);
  if (!form || tail_tokens_ > kMostTailTokens) return std::nullopt;
  const std::vector<Token>& tokens = judge_.TailFor(cursor.wording.tail, tail.low);
  if (!judge_.Fits(std::ssize(tokens), asking)) return Routine::kOpen;
  tail_tokens_ += tokens.size();
  routine_.prompts.push_back({*head, parts_.tails.size(), *form, asking.seed});
  parts_.tails.push_back(&tokens);
  keys_.push_back(key);
  return Routine::CellFor(prompt_numbers_[prompt] = keys_.size() - 1);
}

// A row that wants no call at once will never want one.
void RoutineDraft::DropIdleRows() {
  std::vector<bool> asks(routine_.rows.size());
  const auto note = [&](std::span<const RoutineCall> calls) {
    for (const RoutineCall& call : calls) asks[call.row] = true;
    return std::vector<std::optional<double>>(calls.size());
  };
  Follow(routine_, note, judge_.setup_.poll);
  for (size_t i = 0; Routine::Row & row : std::exchange(routine_.rows, {})) {
    if (asks[i++]) routine_.rows.push_back(std::move(row));
  }
}

void RoutineDraft::ReadHeads() {
  Judge::Unread unread;
  parts_.heads.resize(documents_.size());
  parts_.documents.resize(documents_.size());
  for (const Routine::Row& row : routine_.rows) {
    for (const int64_t head : row.heads) {
      const auto& [key, document] = documents_[head];
      parts_.heads[head] = &judge_.HeadFor(document.wording, document.frame, key, unread);
      parts_.documents[head] = document.text;
    }
  }
  judge_.ReadHeads(unread);
}

// What becomes of a prompt that is too long is for `on_error` to say, once its row gets there.
void RoutineDraft::LeaveOpenWhatCannotFit() {
  for (Routine::Row& row : routine_.rows) {
    for (const size_t list : row.lists) {
      for (Routine::Cell& cell : routine_.lists[list]) {
        if (!Routine::HasPrompt(cell)) continue;
        const Routine::Prompt& prompt = routine_.prompts[Routine::PromptIn(cell)];
        const int64_t tokens = std::ssize(parts_.heads[row.heads[prompt.head]]->tokens) +
                               std::ssize(*parts_.tails[prompt.tail]);
        if (!judge_.Fits(tokens, *parts_.askings[prompt.form])) cell = Routine::kOpen;
      }
    }
  }
}

bool RoutineDraft::Send(Visit* visit, std::span<int64_t> calls) {
  DropIdleRows();
  if (routine_.rows.empty()) return true;
  ReadHeads();
  judge_.PrepareCaller();
  LeaveOpenWhatCannotFit();
  DropIdleRows();
  const auto take = [&](const RoutineCall& made, const Caller::Reply& reply) {
    ++calls[made.column];
    const Caller::Call call = parts_.CallOf(routine_, made);
    judge_.Keep({call.head, call.tail, keys_[made.prompt]}, *call.asking, reply);
  };
  return judge_.caller_->Follow(routine_, parts_, visit, take);
}

}  // namespace spanwise
