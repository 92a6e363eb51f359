#include "span/remote/packer.h"

#include <map>
#include <utility>

#include "base/error.h"

namespace spanwise {
namespace {

// A request ends with the call or row that takes it past this size.
constexpr size_t kRequestSize = 500'000;

}  // namespace

RoutineCall Packer::Packed::CallAt(const std::vector<size_t>& call) const {
  if (call.size() != 3 || call[0] >= rows.size() || call[1] >= columns || call[2] >= prompts.size())
    throw Error("A server has answered a call that it was not sent.");
  return {rows[call[0]], call[1], prompts[call[2]]};
}

bool Packer::IsFull() const {
  return new_size_ + numbers_ >= kRequestSize || forms_.size() == kMostSessionForms;
}

size_t Packer::NumberOf(const Caller::Head* head) {
  const auto [entry, is_new] = heads_.try_emplace(head, heads_.size());
  if (is_new) new_size_ += 1 + request_.heads.emplace_back(*head).tokens.size();
  return entry->second;
}

size_t Packer::NumberOf(const std::vector<Token>* tail) {
  const auto [entry, is_new] = tails_.try_emplace(tail, tails_.size());
  if (is_new) new_size_ += 1 + request_.tails.emplace_back(*tail).size();
  return entry->second;
}

size_t Packer::NumberOf(const Asking& asking) {
  const Digest key = DigestOf(asking.form.drafts ? "drafts" : "", asking.identity);
  const auto [entry, is_new] = forms_.try_emplace(key, forms_.size());
  if (is_new) new_size_ += Json(request_.forms.emplace_back(asking.form)).dump().size();
  return entry->second;
}

void Packer::AddDocument(const Caller::Call& call) {
  if (call.asking->form.kind != AnswerForm::Kind::kQuotation ||
      !documents_.insert(call.head).second)
    return;
  request_.documents.emplace_back(NumberOf(call.head), call.document);
  new_size_ += 1 + call.document.size();
}

void Packer::AddCall(const Caller::Call& call) {
  request_.calls.insert(request_.calls.end(), {NumberOf(call.head), NumberOf(call.tail),
                                               NumberOf(*call.asking), call.seed});
  AddDocument(call);
  numbers_ += kCallNumbers;
}

Packer::Packed Packer::AddRows(const Routine& routine, const Caller::Parts& parts,
                               const std::function<bool(const Caller::Head*)>& is_servers,
                               std::deque<size_t>& queue) {
  if (forms_.size() + parts.askings.size() >= kMostSessionForms) *this = {};
  Routine& own = request_.routine = {routine.root, routine.columns};
  Packed packed = {.columns = routine.columns.size()};
  std::unordered_map<size_t, size_t> prompts;
  std::map<std::vector<Routine::Cell>, size_t> lists;
  for (; !queue.empty() && !IsFull(); queue.pop_front()) {
    const size_t number = packed.rows.emplace_back(queue.front());
    Routine::Row& row = own.rows.emplace_back(routine.rows[number]);
    const size_t heads = row.heads.size();
    row.heads.assign(heads, -1);
    for (size_t& list : row.lists) {
      std::vector<Routine::Cell> cells = routine.lists[list];
      for (Routine::Cell& cell : cells) {
        if (!Routine::HasPrompt(cell)) continue;
        const size_t prompt = Routine::PromptIn(cell);
        const Caller::Call call = parts.CallOf(routine, {number, 0, prompt});
        const size_t head = routine.prompts[prompt].head;
        if (row.heads[head] < 0 && !is_servers(call.head)) {
          cell = Routine::kOpen;
          continue;
        }
        if (row.heads[head] < 0) row.heads[head] = static_cast<int64_t>(NumberOf(call.head));
        AddDocument(call);
        const auto [entry, is_new] = prompts.try_emplace(prompt, own.prompts.size());
        cell = Routine::CellFor(entry->second);
        if (!is_new) continue;
        own.prompts.push_back({head, NumberOf(call.tail), NumberOf(*call.asking), call.seed});
        packed.prompts.push_back(prompt);
        numbers_ += kCallNumbers;
      }
      const auto [entry, is_new] = lists.try_emplace(std::move(cells), own.lists.size());
      if (is_new) numbers_ += own.lists.emplace_back(entry->first).size();
      list = entry->second;
    }
    numbers_ += heads + row.counts.size() + row.lists.size();
  }
  return packed;
}

AskRequest Packer::Take() {
  AskRequest request = std::exchange(request_, {});
  kept_size_ += std::exchange(new_size_, 0);
  numbers_ = 0;
  if (kept_size_ > kMostSessionSize / 2 || forms_.size() == kMostSessionForms) *this = {};
  return request;
}

}  // namespace spanwise
