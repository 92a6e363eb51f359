#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "base/arena.h"
#include "base/json.h"
#include "base/resources.h"
#include "base/settings.h"
#include "base/thread_pool.h"
#include "support/testing.h"

namespace spanwise {
namespace {

TEST(Error, NumbersAreWrittenForPeople) {
  EXPECT_EQ(FormatCount(999), "999");
  EXPECT_EQ(FormatCount(-1'234'567), "-1,234,567");
  EXPECT_EQ(FormatBytes(512), "512 B");
  EXPECT_EQ(FormatBytes(2'560'000'000), "2.6 GB");
}

TEST(Error, AnExcerptIsOneLineCutBetweenCharacters) {
  EXPECT_EQ(Excerpt("a\nb"), "\"a b\"");
  const std::string start(47, 'a');
  EXPECT_EQ(Excerpt(start + "éé"), "\"" + start + "…\"");
}

TEST(Arena, PopulatingProvidesABlockAndKeepsItsBytes) {
  constexpr size_t kBytes = size_t{6} << 20;
  Arena arena;
  const std::span<std::byte> all = arena.Allocate(3 * kBytes);
  // That is MADV_POPULATE_WRITE.
  if (madvise(all.data(), 0, 23) != 0) GTEST_SKIP() << "This kernel cannot populate.";
  const auto provided = [&](size_t third) {
    std::vector<unsigned char> pages(kBytes / getpagesize());
    EXPECT_EQ(mincore(&all[third * kBytes], kBytes, pages.data()), 0);
    return getpagesize() * std::ranges::count_if(pages, [](int page) { return page % 2 == 1; });
  };
  all[kBytes + 100] = std::byte{7};
  ThreadPool pool(2);
  Populate(all.subspan(kBytes + 64, kBytes - 64), pool);
  EXPECT_EQ(provided(0), 0);
  EXPECT_EQ(provided(1), kBytes);
  EXPECT_EQ(provided(2), 0);
  EXPECT_EQ(all[kBytes + 100], std::byte{7});
}

TEST(Json, DeepNestingIsRefused) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(ParseJson(nested(kMaxJsonDepth), "It").is_array());
  EXPECT_TRUE(FailsWith([&] { ParseJson(nested(100'000), "It"); }, "512"));
}

TEST(Settings, EachReadsBackWhatItShows) {
  const Settings changed = {"m", "e", "cpu", Precision::kF32, "portable", 3, 5'000'000, 9, 17};
  for (const Settings& from : {Settings(), changed}) {
    Settings to = from == changed ? Settings() : changed;
    for (const SettingInfo& setting : AllSettings()) to.Set(setting.name, from.Get(setting.name));
    EXPECT_TRUE(to == from);
  }
}

TEST(Settings, SizesHaveUnitsInAnyCase) {
  Settings settings;
  for (const auto& [text, bytes] :
       {std::pair("512MB", 512'000'000), {" 1.5 gib ", 3 << 29}, {"4096", 4096}}) {
    settings.Set("KV_Memory", text);
    EXPECT_EQ(settings.kv_memory, bytes);
  }
}

TEST(Settings, ABadOneIsRefusedByName) {
  for (const auto& bad : {std::pair("threads", "0"),
                          {"threads", "2.5"},
                          {"kv_memory", "-1GB"},
                          {"kv_memory", "nan"},
                          {"precision", "int4"},
                          {"device", "cuda:"},
                          {"device", "cuda:N"},
                          {"modle", "m"}}) {
    EXPECT_TRUE(FailsWith([&] { Settings().Set(bad.first, bad.second); }, bad.first));
  }
}

TEST(Settings, ThePrecisionAndTheStepFollowTheDevice) {
  Settings settings;
  EXPECT_EQ(settings.Resolved().Get("precision"), "int8");
  settings.Set("device", " CUDA:2");
  EXPECT_EQ(settings.Gpu(), 2);
  EXPECT_EQ(settings.Resolved().Get("precision"), "bf16");
  EXPECT_EQ(settings.Resolved().step_tokens, 8448);
  settings.Set("precision", "f32");
  EXPECT_TRUE(FailsWith([&] { settings.Resolved(); }, "f32 is for a CPU"));
  EXPECT_TRUE(FailsWith([] { Settings{.precision = Precision::kFp8}.Resolved(); }, "device=cuda"));
}

TEST(ThreadPool, EachTaskRunsOnceOnAThreadOfThePool) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int tasks = 0; tasks < 200; ++tasks) {
      std::vector<std::atomic<int>> runs(tasks);
      pool.Run(tasks, [&](int task, int thread) { runs[task] += thread < threads ? 1 : 100; });
      for (const auto& count : runs) ASSERT_EQ(count, 1);
    }
  }
}

TEST(Resources, AContainersLimitsHold) {
  const TempFolder root;
  root.Write("proc/meminfo", "MemTotal: 8000000 kB\nMemFree: 1 kB\nMemAvailable: 6000000 kB\n");
  EXPECT_EQ(UsableMemory(root.path()).available, 6'144'000'000);

  root.Write("proc/self/cgroup", "0::/pod/app\n");
  root.Write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  root.Write("sys/fs/cgroup/pod/memory.max", "2000000000\n");
  root.Write("sys/fs/cgroup/pod/memory.stat", "anon 500000000\nfile 1400000000\n");
  root.Write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(UsableMemory(root.path()).total, 2'000'000'000);
  EXPECT_EQ(UsableMemory(root.path()).available, 1'500'000'000);
  EXPECT_EQ(UsableCores(root.path()), 1);
}

}  // namespace
}  // namespace spanwise
