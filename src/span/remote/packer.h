// For source files only.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <unordered_map>
#include <vector>

#include "span/remote/wire.h"

namespace spanwise {

// Writes the requests of one session, so that each head, tail and form is in only one. Heads and
// tails must stay where they are while it lives.
class Packer {
 public:
  // What the numbers of a request's routine stand for in the one that it was taken from.
  struct Packed {
    std::vector<size_t> rows;
    std::vector<size_t> prompts;
    size_t columns = 0;

    // Throws an Error unless the server could have made it.
    RoutineCall CallAt(const std::vector<size_t>& call) const;
  };

  // Whether the request in hand should take no more.
  bool IsFull() const;
  void AddCall(const Caller::Call& call);
  // Instead of calls: takes rows from the front of `queue` until the request is full. A head that
  // is not the server's is left out, and its prompts are open.
  Packed AddRows(const Routine& routine, const Caller::Parts& parts,
                 const std::function<bool(const Caller::Head*)>& is_servers,
                 std::deque<size_t>& queue);

  // Ends the request. Its session, turn and visits are not filled in.
  AskRequest Take();

 private:
  size_t NumberOf(const Caller::Head* head);
  size_t NumberOf(const std::vector<Token>* tail);
  size_t NumberOf(const Asking& asking);
  void AddDocument(const Caller::Call& call);

  // The numbers that the server knows things by.
  std::unordered_map<const Caller::Head*, size_t> heads_;
  std::unordered_map<const std::vector<Token>*, size_t> tails_;
  std::set<const Caller::Head*> documents_;
  std::unordered_map<Digest, size_t, Digest::Hash> forms_;
  // In tokens, bytes of text and entries: what the server keeps of earlier requests, and what it
  // will keep of this one.
  size_t kept_size_ = 0;
  size_t new_size_ = 0;
  // How many numbers it has beside that.
  size_t numbers_ = 0;
  AskRequest request_ = {.forgets = true};
};

}  // namespace spanwise
