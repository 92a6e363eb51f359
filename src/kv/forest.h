#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/brief_mutex.h"
#include "kv/context.h"
#include "kv/index.h"
#include "kv/page_pool.h"

namespace spanwise {

// Tokens whose KV a step is to compute.
struct Stretch {
  std::vector<Token> tokens;
  // What the last of them attends to. It ends with their own pages.
  std::vector<Extent> context;
  // Of the first.
  int position = 0;
};

class Lease;

// All KV: which contexts there are, which pages they have, and what gives way when pages run out.
// It computes nothing and never sees the KV itself. Safe to share between threads.
class Forest : public std::enable_shared_from_this<Forest> {
 public:
  // A token costs twice as much to recompute when it attends to `parity` others as to none.
  Forest(int pages, double parity);

  Context Root();
  // An empty context whose extensions share no KV with any others.
  Context PrivateRoot();

  int capacity() const { return pool_.capacity(); }
  // The pages that `context` takes with nothing else in memory.
  int64_t PagesFor(const Context& context);

  // Gives pages to all of `context`, and `extra` more to the lease, evicting if need be. Null if
  // there is no room, with `spare` pages left that nobody holds, until another lease ends.
  // PagesFor(context) + extra must fit the capacity.
  std::unique_ptr<Lease> Admit(const Context& context, int extra, int spare = 0);

  // Ends the step under way: what was claimed is now computed, or is to be claimed again.
  // No lease may end between a claim and this.
  void EndStep(bool computed);

  struct Census {
    int free = 0;
    int cached = 0;  // Nobody holds them.
    int held = 0;    // By handles or leases.
    int high_water = 0;
    int nodes = 0;
  };
  // Quick, and without the nodes.
  Census Count();
  // Counts the pages, and asserts that each is in exactly one place and that every count is right.
  Census Audit();

 private:
  friend class Context;
  friend class Lease;

  // These need the lock.
  Context Handle(Node* node);
  void Retain(Node* node, int Node::*count);
  void Release(Node* node, int Node::*count);
  double CostOf(const Node& node) const;
  void Settle(Node* node);
  void DropPages(Node* node);
  void MakeRoom(int pages);

  BriefMutex mutex_;
  Index index_;
  PagePool pool_;
  const double parity_;
  // The nodes that nobody holds or depends on, by worth.
  std::map<std::pair<double, uint64_t>, Node*> evictable_;
  // The worth of the last node evicted. New worths start from it, so that old ones age.
  double floor_ = 0;
  // Pages of nodes that nobody holds.
  int cached_ = 0;
  std::vector<const Lease*> leases_;
  std::vector<Node*> claims_;
  // For walks, which never nest.
  std::vector<Node*> stack_;
};

// A running job's right to its pages: none is evicted or moved while this lives.
class Lease {
 public:
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  // Appends up to `budget` tokens of the context that are neither computed nor claimed, inputs
  // first, and lowers `budget`. Returns whether the whole context is then one or the other.
  bool Claim(int& budget, std::vector<Stretch>& out);

  // The context's last token. It must have one.
  Stretch Last() const;
  int LastPage() const;

  // What a token after the context attends to.
  std::vector<Extent> Pages() const;
  // Notes that the KV of the whole context, which has no pieces, has been put in its pages.
  void MarkComputed();

  const std::vector<Extent>& extra_pages() const { return extra_; }

  // Leaves in the cache the KV of `tokens`, which follow the context and fill the first extra
  // pages.
  void Keep(std::span<const Token> tokens);

 private:
  friend class Forest;
  Lease(Context context, std::vector<Extent> extra);

  const Context context_;
  Forest& forest_;
  Node* const node_;
  std::vector<Extent> extra_;
};

struct Context::Hold {
  Hold(std::shared_ptr<Forest> owner, Node* end) : forest(std::move(owner)), node(end) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold();

  const std::shared_ptr<Forest> forest;
  Node* const node;
};

}  // namespace spanwise
