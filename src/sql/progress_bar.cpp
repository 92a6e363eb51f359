#include "sql/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>

#include "base/error.h"

namespace spanwise {
namespace {

// ASCII, so that it can be cut anywhere. A `total` that is only an estimate is marked with ~.
std::string ProgressLine(double done, int64_t total, bool estimated, const Stats& stats) {
  constexpr int kWidth = 20;
  const double share = done / static_cast<double>(std::max<int64_t>(total, 1));
  std::string bar(static_cast<size_t>(share * kWidth), '#');
  bar.resize(kWidth, '-');
  std::string line = "[" + bar + "] " + FormatCount(static_cast<int64_t>(done)) + " of " +
                     (estimated ? "~" : "") + FormatCount(total) + " rows";
  if (stats.fresh_tokens == 0) return line + ", starting the model";
  const double rate = static_cast<double>(stats.fresh_tokens) / std::max(stats.seconds, 1e-3);
  line += ", " + FormatCount(std::llround(rate)) + " tokens/s";
  if (done > 0)
    line += ", " + FormatDuration(std::ceil(stats.seconds * (1 - share) / share)) + " left";
  return line;
}

// A line that wrapped could not be drawn over.
void ReplaceLine(std::string line) {
  winsize terminal{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &terminal) == 0 && terminal.ws_col > 0) {
    line.resize(std::min<size_t>(line.size(), terminal.ws_col - 1));
  }
  std::fputs(("\r" + line + "\x1b[K").c_str(), stderr);
}

}  // namespace

ProgressBar::ProgressBar(bool wanted) : shown_(wanted && isatty(STDERR_FILENO) == 1) {}

ProgressBar::~ProgressBar() {
  if (drawn_) ReplaceLine("");
}

void ProgressBar::Expect(const void* site, int64_t rows, int64_t seen) {
  const std::lock_guard lock(mutex_);
  sites_[site].expected = rows;
  sites_[site].seen += seen;
}

void ProgressBar::AddDone(int64_t rows) {
  const std::lock_guard lock(mutex_);
  done_ += rows;
  part_ = {};
}

void ProgressBar::BeginPart(int64_t rows, double tokens, const Tally& tally) {
  const std::lock_guard lock(mutex_);
  part_ = {rows, tokens, tally.Snapshot().fresh_tokens};
}

void ProgressBar::Draw(const Tally& tally) {
  if (!shown_) return;
  const std::lock_guard lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (now - last_drawn_ < std::chrono::milliseconds(200)) return;
  last_drawn_ = now;
  int64_t total = 0;
  bool estimated = false;
  for (const auto& [_, site] : sites_) {
    total += std::max(site.expected, site.seen);
    estimated = estimated || site.expected > site.seen;
  }
  const Stats stats = tally.Snapshot();
  const double share = static_cast<double>(stats.fresh_tokens - part_.fresh_before) / part_.tokens;
  const double done = double(done_) + double(part_.rows) * std::min(share, 0.95);
  ReplaceLine(ProgressLine(done, total, estimated, stats));
  drawn_ = true;
}

}  // namespace spanwise
