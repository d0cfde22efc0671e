// Prints how many bytes a second the given number of threads can read: the best of several ways.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

using Line = uint64_t __attribute__((vector_size(64)));
constexpr size_t kLines = (1 << 30) / sizeof(Line);
constexpr int kPasses = 4;

void read_streams(const Line* from, size_t lines, int streams, int lines_ahead) {
  const size_t length = lines / streams - 7;  // so that the streams fall in different cache sets
  Line sum{};
  for (size_t at = 0; at < length; ++at) {
    for (int stream = 0; stream < streams; ++stream) {
      if (lines_ahead) __builtin_prefetch(from + stream * length + at + lines_ahead, 0, 2);
      sum ^= from[stream * length + at];
    }
  }
  asm volatile("" ::"m"(sum));
}

int main(int, char** arguments) {
  const int threads = atoi(arguments[1]);
  const size_t bytes = kLines * sizeof(Line), share = kLines / threads;
  auto* data = (Line*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  memset(data, 1, bytes);

  // The ways take turns, so that none is favoured by a quiet moment on a shared machine.
  constexpr int kWays = 8;
  double seconds[kWays] = {};
  for (int turn = 0; turn < kWays * kPasses; ++turn) {
    const int way = turn % kWays;
    const auto began = std::chrono::steady_clock::now();
    const auto read = [=](int i) { read_streams(data + i * share, share, 1 << way / 2, way % 2 * 16); };
    std::vector<std::thread> helpers;
    for (int i = 1; i < threads; ++i) helpers.emplace_back(read, i);
    read(0);
    for (std::thread& helper : helpers) helper.join();
    seconds[way] += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  }
  printf("%.0f\n", kPasses * bytes / *std::min_element(seconds, seconds + kWays));
}
