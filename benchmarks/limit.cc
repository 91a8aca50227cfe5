// The memory limit: a loop that reads and writes an optimizer's streams, and only adds.
// It shares no code with the kernels, and is compiled for the machine at hand.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace {

constexpr int64_t kChunkWords = int64_t{1} << 16;

struct Chunk {
  uint32_t* const* streams;
  int64_t begin, end;
};

template <int kWritten>
void add(const Chunk& chunk) {
  const uint32_t* __restrict gradient = chunk.streams[0];
  uint32_t* __restrict first = chunk.streams[1];
  uint32_t* __restrict second = kWritten > 1 ? chunk.streams[2] : nullptr;
  uint32_t* __restrict third = kWritten > 2 ? chunk.streams[3] : nullptr;
  for (int64_t i = chunk.begin, end = chunk.end; i < end; ++i) {
    first[i] += gradient[i];
    if constexpr (kWritten > 1) second[i] += gradient[i];
    if constexpr (kWritten > 2) third[i] += gradient[i];
  }
}

}  // namespace

// `streams` holds, for each leaf, its gradient and then the 1 to 3 arrays that are written.
extern "C" void add_streams(uint32_t* const* streams, const int64_t* words, int64_t leaves,
                            int written, int threads) {
  std::vector<Chunk> chunks;
  for (int64_t leaf = 0; leaf < leaves; ++leaf) {
    for (int64_t begin = 0; begin < words[leaf]; begin += kChunkWords) {
      chunks.push_back(
          {streams + leaf * (1 + written), begin, std::min(begin + kChunkWords, words[leaf])});
    }
  }
  void (*const loops[])(const Chunk&) = {add<1>, add<2>, add<3>};
  std::atomic<size_t> next{0};
  const auto work = [&] {
    for (size_t i = next++; i < chunks.size(); i = next++) loops[written - 1](chunks[i]);
  };
  std::vector<std::thread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
}
