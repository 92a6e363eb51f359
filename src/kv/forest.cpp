// Invariants, whenever the lock is free:
// - A node that is used is held, and the inputs of a held or used node are held or used.
// - A used node has its pages.
// - A node that nobody holds or depends on is in `evictable_`.
// - Each page is free, or belongs to one node or one lease.
#include "kv/forest.h"

#include <algorithm>
#include <cassert>
#include <functional>
#include <limits>

namespace spanwise {
namespace {

int PagesOf(const Node& node) { return node.pages.empty() ? 0 : node.length(); }

std::pair<double, uint64_t> RankOf(const Node& node) { return {node.worth, node.serial}; }

void PushInputs(const Node& node, std::vector<Node*>& stack) {
  stack.push_back(node.parent);
  stack.insert(stack.end(), node.spans.begin(), node.spans.end());
}

Stretch StretchOf(const Node& node, int begin, int end) {
  Stretch stretch = {{node.tokens.begin() + begin, node.tokens.begin() + end},
                     Index::Extents(node.parent),
                     static_cast<int>(node.parent->position) + begin};
  AppendSlice(node.pages, 0, end, 0, stretch.context);
  return stretch;
}

}  // namespace

Forest::Forest(int pages, double parity) : pool_(pages), parity_(parity) {}

Context Forest::Root() {
  const std::lock_guard lock(mutex_);
  return Handle(index_.root());
}

Context Forest::PrivateRoot() {
  const std::lock_guard lock(mutex_);
  return Handle(index_.Apart());
}

Context Forest::Handle(Node* node) {
  Retain(node, &Node::holds);
  return Context(std::make_shared<const Context::Hold>(shared_from_this(), node));
}

void Forest::Retain(Node* node, int Node::*count) {
  for (stack_ = {node}; !stack_.empty();) {
    node = stack_.back();
    stack_.pop_back();
    if (++(node->*count) > 1) continue;
    if (count == &Node::holds) {
      evictable_.erase(RankOf(*node));
      cached_ -= PagesOf(*node);
    }
    PushInputs(*node, stack_);
  }
}

void Forest::Release(Node* node, int Node::*count) {
  Node* const end = node;
  for (stack_ = {node}; !stack_.empty();) {
    node = stack_.back();
    stack_.pop_back();
    if (--(node->*count) > 0) continue;
    if (count == &Node::holds) {
      cached_ += PagesOf(*node);
      node->worth = floor_ + CostOf(*node);
    } else if (node->computed == 0) {
      DropPages(node);
    }
    PushInputs(*node, stack_);
  }
  if (count == &Node::holds) Settle(end);
}

// Of computing it again. Short nodes all cost alike, so that they leave in the order in which they
// came. By their own lengths they would leave a sieve, in which a document has hundreds of extents.
double Forest::CostOf(const Node& node) const {
  const int grain = std::clamp(pool_.capacity() / 64, 1, 64);
  if (node.computed < grain) return grain / 4.0;
  return node.computed * (1 + static_cast<double>(node.size) / parity_);
}

// If nobody needs the node, makes it evictable, or removes it at once when it has no KV. Its inputs
// may then be in the same state.
void Forest::Settle(Node* node) {
  const auto is_loose = [](const Node* n) { return n->holds == 0 && n->dependents == 0; };
  if (!is_loose(node)) return;
  for (stack_ = {node}; !stack_.empty();) {
    node = stack_.back();
    stack_.pop_back();
    if (node->computed > 0) {
      evictable_.emplace(RankOf(*node), node);
      continue;
    }
    const auto before = std::ssize(stack_);
    PushInputs(*node, stack_);
    DropPages(node);
    index_.Remove(node);
    const auto inputs = stack_.begin() + before;
    std::ranges::sort(inputs, stack_.end(), {}, &Node::serial);
    stack_.erase(std::remove_if(inputs, std::unique(inputs, stack_.end()), std::not_fn(is_loose)),
                 stack_.end());
  }
}

void Forest::DropPages(Node* node) {
  if (node->holds == 0) cached_ -= PagesOf(*node);
  pool_.Free(node->pages);
  node->pages.clear();
  node->computed = node->claimed = 0;
}

// Evicts what nobody holds, cheapest first, and only then what is held but unused, deepest first.
void Forest::MakeRoom(int pages) {
  if (pool_.available() >= pages) return;
  // Freed a few at a time, pages would never join into long extents again.
  const int wanted = pages + pool_.capacity() / 64;
  while (pool_.available() < wanted && !evictable_.empty()) {
    Node* node = evictable_.extract(evictable_.begin()).mapped();
    floor_ = std::max(floor_, node->worth);
    DropPages(node);
    Settle(node);
  }
  if (pool_.available() >= pages) return;
  std::vector<Node*> idle;
  for (Node& node : index_.nodes()) {
    if (node.uses == 0 && PagesOf(node) > 0) idle.push_back(&node);
  }
  std::ranges::stable_sort(idle, {}, &Node::size);
  for (; pool_.available() < pages; idle.pop_back()) DropPages(idle.back());
}

int64_t Forest::PagesFor(const Context& context) {
  const std::lock_guard lock(mutex_);
  int64_t pages = 0;
  for (const Node* node : index_.Closure(context.hold_->node)) pages += node->length();
  return pages;
}

std::unique_ptr<Lease> Forest::Admit(const Context& context, int extra, int spare) {
  assert(context.hold_->forest.get() == this);
  const std::lock_guard lock(mutex_);
  const std::span<Node* const> closure = index_.Closure(context.hold_->node);
  int needed = extra;
  for (const Node* node : closure) needed += node->length() - PagesOf(*node);
  if (needed + spare > pool_.available() + cached_ && !leases_.empty()) return nullptr;

  Retain(context.hold_->node, &Node::uses);
  MakeRoom(needed);
  for (Node* node : closure) {
    if (node->pages.empty()) node->pages = pool_.Allocate(node->length());
  }
  std::unique_ptr<Lease> lease(new Lease(context, pool_.Allocate(extra)));
  leases_.push_back(lease.get());
  return lease;
}

void Forest::EndStep(bool computed) {
  const std::lock_guard lock(mutex_);
  // Since it was claimed, a node may have been split, and then its parent has a part of the claim.
  for (Node* node : claims_) {
    for (; node != nullptr; node = node->parent) {
      if (computed) node->computed = node->claimed;
      node->claimed = node->computed;
    }
  }
  claims_.clear();
}

Forest::Census Forest::Count() {
  const std::lock_guard lock(mutex_);
  const int free = pool_.available();
  return {free, cached_, pool_.capacity() - free - cached_, pool_.high_water()};
}

Forest::Census Forest::Audit() {
  const std::lock_guard lock(mutex_);
  Census census = {.free = pool_.available(), .high_water = pool_.high_water()};
  std::vector<int> owners(pool_.capacity());
  const auto count = [&](std::span<const Extent> extents) {
    int pages = 0;
    for (const Extent& extent : extents) {
      for (int i = 0; i < extent.count; ++i, ++pages) ++owners.at(extent.first + i);
    }
    return pages;
  };
  size_t loose = 0;
  for (const Node& node : index_.nodes()) {
    const int pages = count(node.pages);
    assert(pages == PagesOf(node) && node.computed <= node.claimed && node.claimed <= pages);
    assert(node.uses == 0 || (node.holds > 0 && pages == node.length()));
    (node.holds > 0 ? census.held : census.cached) += pages;
    loose += node.holds == 0 && node.dependents == 0 ? 1 : 0;
    ++census.nodes;
  }
  for (const Lease* lease : leases_) census.held += count(lease->extra_);
  const int free = count(pool_.FreeExtents());
  assert(free == census.free && census.cached == cached_ && loose == evictable_.size());
  assert(std::ranges::count(owners, 1) == pool_.capacity());
  return census;
}

Lease::Lease(Context context, std::vector<Extent> extra)
    : context_(std::move(context)),
      forest_(*context_.hold_->forest),
      node_(context_.hold_->node),
      extra_(std::move(extra)) {}

Lease::~Lease() {
  const std::lock_guard lock(forest_.mutex_);
  assert(forest_.claims_.empty());
  forest_.pool_.Free(extra_);
  forest_.Release(node_, &Node::uses);
  std::erase(forest_.leases_, this);
}

bool Lease::Claim(int& budget, std::vector<Stretch>& out) {
  const std::lock_guard lock(forest_.mutex_);
  for (Node* node : forest_.index_.Closure(node_)) {
    const int taken = std::min(budget, node->length() - node->claimed);
    if (taken > 0) {
      out.push_back(StretchOf(*node, node->claimed, node->claimed + taken));
      forest_.claims_.push_back(node);
      node->claimed += taken;
      budget -= taken;
    }
    if (node->claimed < node->length()) return false;
  }
  return true;
}

int Lease::LastPage() const {
  const std::lock_guard lock(forest_.mutex_);
  return node_->pages.back().first + node_->pages.back().count - 1;
}

Stretch Lease::Last() const {
  const std::lock_guard lock(forest_.mutex_);
  return StretchOf(*node_, node_->length() - 1, node_->length());
}

std::vector<Extent> Lease::Pages() const {
  const std::lock_guard lock(forest_.mutex_);
  return Index::Extents(node_);
}

void Lease::MarkComputed() {
  const std::lock_guard lock(forest_.mutex_);
  for (Node* node = node_; node != nullptr; node = node->parent) {
    node->computed = node->claimed = node->length();
  }
}

void Lease::Keep(std::span<const Token> tokens) {
  const std::lock_guard lock(forest_.mutex_);
  Node* const end = forest_.index_.Extend(node_, tokens);
  forest_.Retain(end, &Node::holds);
  for (Node* node = end; node != node_; node = node->parent) {
    const auto first = static_cast<int>(node->parent->size - node_->size);
    std::vector<Extent> pages = Slice(extra_, first, first + node->length());
    if (node->pages.empty()) {
      node->pages = std::move(pages);
      node->computed = node->claimed = node->length();
    } else {
      forest_.pool_.Free(pages);
    }
  }
  extra_ = Slice(extra_, static_cast<int>(tokens.size()), std::numeric_limits<int>::max());
  forest_.Release(end, &Node::holds);
}

}  // namespace spanwise
