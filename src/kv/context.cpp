#include "kv/context.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"
#include "kv/forest.h"

namespace spanwise {

Context::Hold::~Hold() {
  const std::lock_guard lock(forest->mutex_);
  forest->Release(node, &Node::holds);
}

Context Context::Extend(std::span<const Token> tokens) const {
  Forest& forest = *hold_->forest;
  const std::lock_guard lock(forest.mutex_);
  return forest.Handle(forest.index_.Extend(hold_->node, tokens));
}

Context Context::Splice(std::span<const Piece> pieces, int64_t position) const {
  std::vector<Node*> sources;
  std::vector<Node::Cut> cuts;
  for (const auto& [source, begin, end, shift] : pieces) {
    if (source.hold_->forest != hold_->forest) throw Error("A piece is another engine's.");
    if (begin < 0 || begin >= end || end > source.size() || shift > position) {
      throw Error("A piece must be a part of its source, and stand before what follows it.");
    }
    sources.push_back(source.hold_->node);
    cuts.push_back({begin, end, shift});
  }
  if (pieces.empty()) return *this;
  Forest& forest = *hold_->forest;
  const std::lock_guard lock(forest.mutex_);
  return forest.Handle(
      forest.index_.Join(hold_->node, std::move(sources), std::move(cuts), position));
}

int64_t Context::Missing() const {
  Forest& forest = *hold_->forest;
  const std::lock_guard lock(forest.mutex_);
  int64_t missing = 0;
  for (const Node* node : forest.index_.Closure(hold_->node))
    missing += node->length() - node->computed;
  return missing;
}

// These never change in a node, so they need no lock.
int64_t Context::size() const { return hold_->node->size; }
int64_t Context::position() const { return hold_->node->position; }
Token Context::extreme_token() const { return static_cast<Token>(hold_->node->highest_token); }
bool Context::ends_in_token() const { return hold_->node->spans.empty() && size() > 0; }

std::vector<Context::Strand> Context::Strands(const std::function<bool(uint64_t)>& is_known) const {
  const std::lock_guard lock(hold_->forest->mutex_);
  std::vector<Strand> strands;
  std::unordered_set<const Node*> seen;
  for (std::vector<const Node*> ends = {hold_->node}; !ends.empty();) {
    const Node* node = ends.back();
    ends.pop_back();
    if (!seen.insert(node).second) continue;
    const Node* start = node;
    bool known = false;
    for (;; start = start->parent) {
      known = is_known && is_known(start->hash);
      if (known || start->length() == 0) break;
    }
    std::vector<Token> tokens(node->size - start->size);
    for (; node != start; node = node->parent) {
      std::ranges::copy(node->tokens, tokens.begin() + (node->parent->size - start->size));
    }
    strands.push_back({node->hash, node->size, std::move(tokens)});
    if (known) continue;
    if (node->parent != nullptr) ends.push_back(node->parent);
    ends.insert(ends.end(), node->spans.begin(), node->spans.end());
  }
  return strands;
}

}  // namespace spanwise
