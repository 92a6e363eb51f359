// The answers of every family on every device: against `transformers`, and against themselves.
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "base/json.h"
#include "engine/fingerprint.h"
#include "engine/job_group.h"
#include "engine/runner.h"
#include "support/devices.h"
#include "support/run_jobs.h"
#include "support/trivial_model.h"

namespace spanwise {
namespace {

using Tokens = std::vector<Token>;
using Logits = std::vector<float>;

Logits LogitsAfter(Engine& engine, const Context& context, const Tokens& wanted = {}) {
  return RunJobs(engine, {{0, context, Read{wanted}}})[0].logits;
}

// As a share of the length of `b`. That of unrelated logits is about 1.4.
double Distance(const Logits& a, const Logits& b) {
  EXPECT_EQ(a.size(), b.size());
  if (a == b) return 0;
  double difference = 0;
  double length = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    difference += std::pow(a[i] - b.at(i), 2);
    length += std::pow(b[i], 2);
  }
  return std::sqrt(difference / length);
}

class Answers : public testing::TestWithParam<std::tuple<std::string, Path>> {
 protected:
  static const Path& path() { return std::get<1>(GetParam()); }
  void SetUp() override { path().SkipIfAbsent(); }

  // Random weights magnify rounding, so but for f32 these bounds only tell right from wrong.
  // `spanwise bench fidelity` measures real models.
  static double Tolerance() {
    const std::map<std::string, double> tolerances = {
        {"f32", 1e-4}, {"bf16", 0.06}, {"int8", 0.15}, {"fp8", 0.5}};
    return tolerances.at(path().precision);
  }
  // Between two runs on one device.
  static double Unsteadiness() { return path().on_gpu() ? Tolerance() : 0; }

  static std::unique_ptr<Engine> Open(Settings settings) {
    settings.model = Fixture("models/" + std::get<0>(GetParam()));
    if (settings.kv_memory == 0) settings.kv_memory = 4'000'000;
    if (settings.step_tokens == 0) settings.step_tokens = 512;
    auto engine = std::make_unique<Engine>(path().With(settings));
    engine->Load();
    return engine;
  }

  Context Prompt(const Engine& engine, int length) const {
    return engine.Root().Extend(std::span(tokens_).first(length));
  }

  Context Plus(const Engine& engine) const {
    const Json& plus = expected_["plus"];
    const Context opening = engine.Root().Extend(plus["opening"].get<Tokens>());
    std::vector<Context> spans;
    for (const Json& span : plus["spans"]) spans.push_back(opening.Extend(span.get<Tokens>()));
    return Combine(engine.Root().Extend(plus["prefix"].get<Tokens>()), opening, spans)
        .Extend(plus["suffix"].get<Tokens>());
  }

  // Prompts that share parts of one another, read whole, read in part and continued.
  std::vector<Job> Mixture(const Engine& engine) const {
    std::mt19937 random(1);
    std::vector<Job> jobs = {{0, Plus(engine), Read{}}};
    for (uint64_t i = 0; i < 12; ++i) {
      Tokens own(1 + random() % 70);
      for (Token& token : own) token = static_cast<Token>(random() % 500);
      jobs.push_back({0, Prompt(engine, i % 2 ? 80 : random() % 80).Extend(own), Read{}});
      if (i % 3 == 1) jobs.back().task = Read{{7, 300, 21, 499, 150, 88, 412, 260}};
      if (i % 3 == 2) jobs.back().task = Generate{8, 1.5F, i};
    }
    return jobs;
  }

  const Json expected_ =
      ReadJsonFile(Fixture("models") / std::get<0>(GetParam()) / "expected.json");
  const Tokens tokens_ = expected_["tokens"];
};

TEST_P(Answers, AgreeWithTransformers) {
  const auto engine = Open({});
  ASSERT_EQ(expected_["logits"].size(), 5);
  for (const auto& [position, json] : expected_["logits"].items()) {
    const Context prompt = Prompt(*engine, std::stoi(position) + 1);
    const Logits logits = json;
    EXPECT_LT(Distance(LogitsAfter(*engine, prompt), logits), Tolerance()) << position;
    Tokens some;
    Logits theirs;
    for (Token token = 500; token > 0; token -= 17) {
      some.push_back(token);
      theirs.push_back(logits[token]);
    }
    EXPECT_LT(Distance(LogitsAfter(*engine, prompt, some), theirs), Tolerance()) << position;
  }
  // That is a masked pass.
  EXPECT_LT(Distance(LogitsAfter(*engine, Plus(*engine)), expected_["plus"]["logits"]),
            Tolerance());
  if (path().precision != "f32") return;
  const Generate greedy = {.max_tokens = 12, .ignore_end = true};
  EXPECT_EQ(RunJobs(*engine, {{0, Prompt(*engine, 80), greedy}})[0].tokens,
            expected_["greedy"].get<Tokens>());
}

class Steadiness : public Answers {};

// On a CPU, to the bit.
TEST_P(Steadiness, AnswersAreTheSameWhateverElseRuns) {
  std::vector<Outcome> alone;
  std::unique_ptr<Engine> cold;
  for (size_t i = 0; i < 13; ++i) {
    if (!cold || !path().on_gpu()) cold = Open({.threads = 1});
    alone.push_back(RunJobs(*cold, {Mixture(*cold)[i]})[0]);
  }
  const auto page_bytes = static_cast<int64_t>(cold->runner().cost().machine().page_bytes);
  // 170 pages hold the longest job and little else.
  for (const auto [threads, step_tokens, pages] :
       {std::array{2, 512, 2000}, {1, 1, 2000}, {2, 7, 170}, {3, 65, 300}}) {
    // Thousands of steps take the emulator too long.
    if (path().on_gpu() && step_tokens < 10) continue;
    const auto engine =
        Open({.threads = threads, .kv_memory = pages * page_bytes, .step_tokens = step_tokens});
    for (const char* state : {"cold", "warm or evicted"}) {
      const std::vector<Outcome> batched = RunJobs(*engine, Mixture(*engine));
      for (size_t i = 0; i < batched.size(); ++i) {
        ASSERT_LE(Distance(batched[i].logits, alone[i].logits), Unsteadiness())
            << "job " << i << ", steps of " << step_tokens << ", " << state;
        ASSERT_TRUE(path().on_gpu() || batched[i].tokens == alone[i].tokens) << "job " << i;
      }
    }
  }
}

TEST_P(Steadiness, DecodingLeavesTheKvThatPrefillWould) {
  const auto decoder = Open({});
  const Generate generate = {.max_tokens = 20, .temperature = 1, .ignore_end = true};
  const Tokens said = RunJobs(*decoder, {{0, Prompt(*decoder, 55), generate}})[0].tokens;
  const int cached = decoder->runner().forest().Audit().cached;
  EXPECT_EQ(cached, 55 + 19);
  const auto reader = Open({});
  EXPECT_LE(Distance(LogitsAfter(*decoder, Prompt(*decoder, 55).Extend(said)),
                     LogitsAfter(*reader, Prompt(*reader, 55).Extend(said))),
            Unsteadiness());
}

// If this fails, the arithmetic has changed: raise kArithmeticVersion, and put the new values here.
TEST(Arithmetic, IsThatOfItsVersion) {
  const std::map<std::string, uint64_t> digests = {{"avx512", 7715835365021994945U},
                                                   {"avx2", 7714245833742923284U},
                                                   {"portable", 10458876604320595618U}};
  ASSERT_EQ(kArithmeticVersion, 3);
  for (const std::string& kernels : RunnableKernels()) {
    uint64_t digest = 0;
    for (const Precision precision : {Precision::kInt8, Precision::kF32}) {
      for (const char* family : {"models/granite", "models/llama3", "models/qwen3"}) {
        Engine engine({.model = Fixture(family), .precision = precision, .kernels = kernels});
        engine.Load();
        Tokens tokens(150);
        std::iota(tokens.begin(), tokens.end(), 0);
        const Logits logits = LogitsAfter(engine, engine.Root().Extend(tokens), {1, 2, 3, 4});
        digest = HashBytes(std::as_bytes(std::span(logits)), digest);
      }
    }
    EXPECT_EQ(digest, digests.at(kernels)) << kernels;
  }
}

std::string NameOf(const testing::TestParamInfo<Answers::ParamType>& test) {
  return std::get<0>(test.param) + "_" + std::get<1>(test.param).Name();
}

INSTANTIATE_TEST_SUITE_P(, Answers,
                         testing::Combine(testing::Values("llama", "llama3", "granite", "qwen2",
                                                          "qwen3", "qwen3_fp8"),
                                          testing::ValuesIn(AllPaths())),
                         NameOf);
// One has biases, and the other norms in its heads.
INSTANTIATE_TEST_SUITE_P(, Steadiness,
                         testing::Combine(testing::Values("qwen2", "qwen3"),
                                          testing::ValuesIn(AllPaths())),
                         NameOf);

}  // namespace
}  // namespace spanwise
