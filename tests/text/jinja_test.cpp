#include <random>

#include "support/testing.h"
#include "text/jinja/render.h"

namespace spanwise {
namespace {

std::optional<std::string> Render(const std::string& source) {
  const Json message = {{"role", "user"}, {"content", "Hi"}};
  return jinja::Render(source, {{"messages", Json::array({message})}});
}

std::string Repeat(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST(JinjaTest, RendersAsTransformersDoes) {
  const Json cases = ReadJsonFile(Fixture("text/jinja.json"));
  ASSERT_GT(cases.size(), 10);
  for (const Json& entry : cases) {
    EXPECT_EQ(Render(entry[0]), entry[1].get<std::string>()) << entry[0];
  }
}

TEST(JinjaTest, RefusesWhatItDoesNotSupportOrCannotAfford) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{{ messages | tojson }}", "tojson"},
      {"{% include 'other' %}", "include"},
      {"{% for m in messages if m %}{% endfor %}", "filtered loop"},
      {"{{ 1 < 2 < 3 }}", "cannot parse"},
      {"{{ 'a' + 1 }}", "misuses a value"},
      {"{{ 1 % 0 }}", "zero"},
      {"{{ 'open }}", "not closed"},
      {"{% if 1 %}", "not closed"},
      {"{% endif %}", "out of place"},
      {Repeat("{% if 1 %}", 1000), "nest"},
      {"{{" + Repeat("(", 100) + "}}", "nests"},
      {"{{" + Repeat("not ", 10'000) + "1}}", "too long"},
      {Repeat("{% set a = [a] %}", 100), "nest"},
      {"{% set a = 'a' %}" + Repeat("{% set a = a + a %}", 60), "too much work"},
      {Repeat("{% for i in range(999) %}", 4) + Repeat("{% endfor %}", 4), "too much work"},
      {Repeat("a", 300'000), "is over"},
  };
  for (const auto& entry : cases) {
    EXPECT_TRUE(FailsWith([&] { Render(entry.first); }, entry.second)) << entry.first.substr(0, 60);
  }
}

TEST(JinjaTest, ADamagedTemplateRendersOrGivesAnError) {
  const Json cases = ReadJsonFile(Fixture("text/jinja.json"));
  std::mt19937 random(1);
  int errors = 0;
  constexpr int kTrials = 4000;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string source = cases[random() % cases.size()][0];
    const std::string other = cases[random() % cases.size()][0];
    const std::string insert = other.substr(random() % other.size(), trial % 5);
    source.replace(random() % source.size(), trial % 4, insert);
    try {
      Render(source);
    } catch (const Error&) {
      ++errors;
    }
  }
  EXPECT_GT(errors, 0);
  EXPECT_LT(errors, kTrials);
}

}  // namespace
}  // namespace spanwise
