#include "sql/run/probe.h"

#include <algorithm>

namespace spanwise {

Probe::Probe(const Join& join, Rows rows, duckdb::DataChunk& keys)
    : join_(join),
      rows_(std::move(rows)),
      waiting_(join.partners.Candidates(keys)),
      tried_(waiting_.size()),
      matched_(waiting_.size()) {}

size_t Probe::pairs_left() const {
  size_t pairs = 0;
  for (const auto& partners : waiting_) pairs += partners.size();
  return pairs;
}

void Probe::TakePairs(size_t most, RowNumbers& rows, RowNumbers& partners) {
  const bool row_stops = join_.first_match && join_.stage.OnlyFilters();
  const bool partner_stops = join_.first_match && join_.stage.OnlyFiltersPartners();
  const bool spreads = join_.spreads && !partner_stops;
  const auto is_open = [](auto list) { return !list.empty(); };
  const size_t even =
      spreads ? std::max<size_t>(most / std::ranges::count_if(waiting_, is_open), 1) : most;
  for (size_t visited = 0; visited < waiting_.size(); ++visited) {
    auto& waiting = waiting_[turn_];
    const size_t share = row_stops ? PartnersInRound(tried_[turn_]) : most;
    const size_t count = std::min({waiting.size(), share, even});
    // A row's partners stay together. One that may match now is not offered to the next row yet.
    const auto offered = [&](duckdb::sel_t partner) { return !join_.partners.matched[partner]; };
    const auto repeats = [&](duckdb::sel_t partner) {
      return offered(partner) && std::ranges::find(partners, partner) != partners.end();
    };
    if (rows.size() + count > most) return;
    if (partner_stops && std::ranges::any_of(waiting.first(count), repeats)) return;
    for (const duckdb::sel_t partner : waiting.first(count)) {
      if (partner_stops && !offered(partner)) continue;
      rows.push_back(static_cast<duckdb::sel_t>(turn_));
      partners.push_back(partner);
    }
    waiting = waiting.subspan(count);
    tried_[turn_] += count;
    if (!row_stops && !spreads && !waiting.empty()) return;
    turn_ = (turn_ + 1) % waiting_.size();
  }
}

Rows Probe::Next(size_t most_pairs) {
  if (pairs_left() == 0) {
    done_ = true;
    return Unpaired();
  }
  RowNumbers rows;
  RowNumbers partners;
  TakePairs(most_pairs, rows, partners);
  const Rows pairs = Beside(PickRows(*rows_, rows), PickRows(*join_.partners.rows, partners));
  const RowNumbers passed = join_.condition.Select(*pairs, join_.is_answered);
  for (const duckdb::sel_t pair : passed) {
    matched_[rows[pair]] = true;
    if (join_.stage.HasLateRows()) join_.partners.Mark(partners[pair]);
    if (join_.first_match && join_.stage.OnlyFilters()) waiting_[rows[pair]] = {};
  }
  const JoinType type = join_.stage.join_type;
  const bool gives_pairs =
      type == JoinType::INNER || duckdb::IsLeftOuterJoin(type) || type == JoinType::RIGHT;
  return gives_pairs ? PickRows(*pairs, passed) : nullptr;
}

// What is known only once every pair has been asked.
Rows Probe::Unpaired() {
  const JoinType type = join_.stage.join_type;
  if (!join_.stage.OnlyFilters() && !duckdb::IsLeftOuterJoin(type)) return nullptr;
  RowNumbers numbers = NumbersFrom(0, matched_.size());
  std::erase_if(numbers,
                [&](duckdb::sel_t row) { return matched_[row] != (type == JoinType::SEMI); });
  Rows rows = PickRows(*rows_, numbers);
  if (join_.stage.OnlyFilters()) return rows;
  return Beside(std::move(rows), NullRows(join_.partners.rows->GetTypes(), numbers.size()));
}

}  // namespace spanwise
