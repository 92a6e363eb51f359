#pragma once

#include <functional>
#include <unordered_map>
#include <utility>

#include "base/hash.h"

namespace spanwise {

// The values that were used last: at least a generation's weight of them, and at most about two.
// What it returns is valid until the next call that is not const.
template <class Value>
class Recent {
 public:
  Recent(size_t generation, std::function<size_t(const Value&)> weigh)
      : generation_(generation), weigh_(std::move(weigh)) {}

  // Null if there is none. It counts as a use.
  Value* Find(const Digest& key) {
    if (const auto found = newer_.find(key); found != newer_.end()) return &found->second;
    auto known = older_.extract(key);
    return known ? &Add(key, std::move(known.mapped())) : nullptr;
  }

  Value& Add(const Digest& key, Value value) {
    if (weight_ >= generation_) {
      older_ = std::exchange(newer_, {});
      weight_ = 0;
    }
    weight_ += weigh_(value);
    return newer_.insert_or_assign(key, std::move(value)).first->second;
  }

  // For when a value that has just been found or added has grown.
  void AddWeight(size_t weight) { weight_ += weight; }

 private:
  using Values = std::unordered_map<Digest, Value, Digest::Hash>;

  const size_t generation_;
  const std::function<size_t(const Value&)> weigh_;
  Values newer_;
  Values older_;
  size_t weight_ = 0;
};

}  // namespace spanwise
