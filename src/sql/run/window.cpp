#include "sql/run/window.h"

#include <algorithm>
#include <deque>

#include "span/wording.h"

namespace spanwise {

Window::Window(Workplace& place, const Workload& workload, duckdb::DataChunk& rows,
               const RowNumbers& numbers)
    : question_tokens_(workload.question_tokens) {
  for (const duckdb::sel_t number : numbers) entries_.push_back({number});
  if (entries_.empty() || !workload.model) return;
  Engine& engine = place.run->Open(*workload.model);
  const int pages = engine.Pages();
  budget_ =
      static_cast<double>(GroupTokens(engine, pages - std::min(workload.answer_tokens, pages / 2)));
  if (workload.documents.empty()) return;

  Evaluator documents(place, workload.documents);
  for (auto next = entries_.begin(); const auto part : InChunks(numbers)) {
    const Rows texts = documents.Evaluate(*PickRows(rows, part));
    // They own the documents.
    std::deque<duckdb::Value> values;
    std::vector<Wording> wordings;
    std::vector<std::pair<Entry*, size_t>> places;
    for (size_t row = 0; row < part.size(); ++row, ++next) {
      for (size_t column = 0; column < texts->ColumnCount(); ++column) {
        const duckdb::Value& text = values.emplace_back(texts->GetValue(column, row));
        if (text.IsNull()) continue;
        wordings.push_back({duckdb::StringValue::Get(text)});
        places.emplace_back(&*next, column);
      }
    }
    std::vector<std::vector<Token>> heads = HeadsOf(engine, wordings, [&] { place.run->Check(); });
    for (size_t i = 0; const auto& [entry, column] : places) {
      if (column > 0) entry->other_tokens += std::ssize(heads[i]);
      if (column == 0) entry->first_document = std::move(heads[i]);
      ++i;
    }
  }
  if (place.Has(Rewrite::kSortRows)) std::ranges::stable_sort(entries_, {}, &Entry::first_document);
}

Window::Group Window::Take(size_t most_rows) {
  Group group;
  for (; !empty() && group.numbers.size() < most_rows; ++next_) {
    const Entry& entry = entries_[next_];
    std::span<const Token> own = entry.first_document;
    if (!group.numbers.empty()) {
      own = {std::ranges::mismatch(own, entries_[next_ - 1].first_document).in1, own.end()};
    }
    const double tokens = double(std::ssize(own) + entry.other_tokens) + question_tokens_;
    if (!group.numbers.empty() && group.tokens + tokens > budget_) break;
    group.numbers.push_back(entry.number);
    group.tokens += tokens;
  }
  return group;
}

}  // namespace spanwise
