#include "span/plan.h"

#include <algorithm>
#include <random>
#include <set>

#include "support/testing.h"

namespace spanwise {
namespace {

using Kind = SpanNode::Kind;

// All that decides what a part says: its shape, its texts and the streams of its calls.
std::string Spell(const SpanPlan& plan, const PromptPart& part, bool with_streams) {
  if (part.kind == PromptPart::Kind::kMessage) return plan.messages[part.index]->text;
  if (part.kind == PromptPart::Kind::kAnswer) {
    const SpanPlan::Call& call = plan.calls[part.index];
    if (!with_streams) return "g";
    return "g" + std::to_string(call.stream) + "/" + std::to_string(call.node->options.max_tokens) +
           Spell(plan, call.input, true);
  }
  std::vector<std::string> children;
  children.reserve(part.children.size());
  for (const PromptPart& child : part.children) {
    children.push_back(Spell(plan, child, with_streams));
  }
  const bool ordered = part.kind == PromptPart::Kind::kOrdered;
  if (!ordered) std::ranges::sort(children);
  std::string text = ordered ? "(x" : "(+";
  for (const std::string& child : children) text += " " + child;
  return text + ")";
}

std::string Shape(const std::string& input) {
  const SpanNode query = ParseSpanQuery("(g " + input + ")");
  const SpanPlan plan = PlanSpanQuery(query, 0);
  return Spell(plan, plan.calls[0].input, false);
}

std::vector<uint64_t> Streams(std::string_view text, uint64_t seed) {
  const SpanNode query = ParseSpanQuery(text);
  std::vector<uint64_t> streams;
  for (const SpanPlan::Call& call : PlanSpanQuery(query, seed).calls) {
    streams.push_back(call.stream);
  }
  return streams;
}

// The calls in the rounds in which they would run if each round took all that are ready.
std::vector<std::set<size_t>> Rounds(std::string_view text) {
  const SpanNode query = ParseSpanQuery(text);
  SpanPlan plan = PlanSpanQuery(query, 0);
  std::vector<std::set<size_t>> rounds;
  for (std::vector<size_t> done = {0};;) {
    std::set<size_t> ready;
    for (size_t i = 0; i < done.size(); ++i) {
      for (const size_t next : plan.steps[done[i]].next) {
        if (--plan.steps[next].waits_for > 0) continue;
        if (const std::optional<size_t> call = plan.steps[next].call) {
          ready.insert(*call);
        } else {
          done.push_back(next);
        }
      }
    }
    if (ready.empty()) return rounds;
    done.clear();
    for (const size_t call : ready) done.push_back(plan.calls[call].step);
    rounds.push_back(ready);
  }
}

// Few texts, seeds and options, so that equal and nearly equal nodes are common.
SpanNode RandomNode(std::mt19937& random, int depth) {
  if (depth == 0) return {.text = random() % 4 == 0 ? "a" : "b"};
  if (random() % 2 == 0) {
    SpanNode node{.kind = Kind::kGenerate, .children = {RandomNode(random, depth - 1)}};
    if (random() % 3 == 0) node.options.seed = random() % 2;
    if (random() % 4 == 0) node.options.max_tokens = 1;
    if (random() % 4 != 0) return node;
    return {.kind = Kind::kRepeat, .children = {node}, .count = 2};
  }
  SpanNode list{.kind = random() % 3 == 0 ? Kind::kCross : Kind::kPlus};
  for (size_t n = 1 + random() % 3; n > 0; --n) {
    list.children.push_back(RandomNode(random, depth - 1));
  }
  return list;
}

void ShufflePluses(SpanNode& node, std::mt19937& random) {
  if (node.kind == Kind::kPlus) std::ranges::shuffle(node.children, random);
  for (SpanNode& child : node.children) ShufflePluses(child, random);
}

TEST(SpanPlan, MakesOneSpanOfEachChildOfAPlus) {
  EXPECT_EQ(Shape(R"((+ (user "a") (+ (user "b") (user "a"))))"), "(x (+ a a b))");
  EXPECT_EQ(Shape(R"((+ (repeat 2 (g (user "q"))) (user "a")))"), "(x (+ a g g))");
  EXPECT_EQ(Shape(R"((+ (x (repeat 2 (g (user "q")))) (user "a")))"), "(x (+ (x g g) a))");
  EXPECT_EQ(Shape(R"((+ (seq (user "a") (+ (user "b") (user "c"))) (par (user "d"))))"),
            "(x (+ (x a (+ b c)) d))");
  EXPECT_EQ(Shape(R"((x (user "b") (+) (+ (x)) (x (user "a") (+ (user "c")))))"), "(x b a (+ c))");
}

TEST(SpanPlan, CallsWaitOnlyForTheirInputsAndTheirTurnInASeq) {
  using Sets = std::vector<std::set<size_t>>;
  const std::string g = R"((g (user "a")))";
  EXPECT_EQ(Rounds("(g (x " + g + " (par " + g + " (g " + g + "))))"), (Sets{{1, 2, 4}, {3}, {0}}));
  EXPECT_EQ(Rounds("(+ (seq (repeat 2 " + g + ") (x) (g " + g + ") " + g + ") " + g + ")"),
            (Sets{{0, 1, 5}, {3}, {2}, {4}}));
}

TEST(SpanPlan, EqualCallsHaveDifferentStreams) {
  const std::vector<uint64_t> streams =
      Streams(R"((x (repeat 3 (g (repeat 4 (g (user "a") :seed 1)))) (g (user "a") :seed 1)))", 1);
  EXPECT_EQ(std::set(streams.begin(), streams.end()).size(), 16);
}

TEST(SpanPlan, ASeedCoversTheCallsInsideThatHaveNone) {
  const std::string_view open = R"((g (x (g (user "a")) (g (user "b") :seed 9))))";
  const std::string_view seeded = R"((g (x (g (user "a")) (g (user "b") :seed 9)) :seed 1))";
  EXPECT_EQ(Streams(seeded, 2), Streams(open, 1));
  EXPECT_NE(Streams(open, 2)[1], Streams(open, 1)[1]);
  EXPECT_EQ(Streams(open, 2)[2], Streams(R"((g (user "b") :seed 9 :max_tokens 3))", 5)[0]);
}

TEST(SpanPlan, TheOrderOfAPlusChangesNoStream) {
  std::mt19937 random(2);
  int reordered = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const SpanNode query{.kind = Kind::kGenerate, .children = {RandomNode(random, 4)}};
    SpanNode shuffled = query;
    ShufflePluses(shuffled, random);
    if (shuffled != query) ++reordered;
    const SpanPlan first = PlanSpanQuery(query, 7);
    const SpanPlan second = PlanSpanQuery(shuffled, 7);
    const PromptPart root{.kind = PromptPart::Kind::kAnswer};
    ASSERT_EQ(Spell(first, root, true), Spell(second, root, true));
  }
  EXPECT_GT(reordered, 100);
}

}  // namespace
}  // namespace spanwise
