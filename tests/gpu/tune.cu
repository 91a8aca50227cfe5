// Times the variants of the CUDA kernels by the device's own clock, and checks that they give equal
// bits. It needs no Python. Usage: tune [ELEMENTS], where the default is far past any L2 cache.
#include <cstdio>
#include <functional>
#include <memory>
#include <random>
#include <string>

#include "../../cuda/fixed.cuh"

namespace jk::cuda {
namespace {

constexpr int kRounds = 7;
constexpr float kAdamScalars[] = {1, 1e-3F, 0.1F, 0.9F, 0.1F, 0.999F, 1e-3F, 1e-8F, 0, 1, 0, 1, 0};

void copy(void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, nullptr));
  check(cudaStreamSynchronize(nullptr));
}

// As any dtype, these bytes are a small positive number.
__global__ void fill_kernel(uint32_t* words, int64_t count, uint32_t mask) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count)
    words[index] = ((mix(static_cast<uint32_t>(index)) & 0x00FF00FFU) | 0x3C003C00U) & mask;
}

class Arrays {
 public:
  Stream add(int64_t size, Dtype dtype) {
    void* memory = nullptr;
    const int64_t words = pieces(size * byte_width(dtype), 4);
    check(cudaMalloc(&memory, 4 * words));
    arrays_.push_back({{memory, [](void* own) { cudaFree(own); }}, words});
    return {memory, memory, dtype};
  }

  template <class T>
  const T* constant(const T* values, int64_t count) {
    void* memory = add(count, Dtype::kFloat32).out;
    copy(memory, values, 4 * count);
    arrays_.back().words = 0;
    return static_cast<const T*>(memory);
  }

  void fill(bool zeros) const {
    for (const Array& array : arrays_) {
      launch(fill_kernel, pieces(array.words, kThreads), nullptr,
             static_cast<uint32_t*>(array.memory.get()), array.words, zeros ? 0U : ~0U);
    }
  }

  // Of each array's end.
  [[nodiscard]] uint32_t digest() const {
    uint32_t hash = 0;
    for (const Array& array : arrays_) {
      std::vector<uint32_t> words(std::min<int64_t>(array.words, 1 << 16));
      if (words.empty()) continue;
      copy(words.data(), static_cast<uint32_t*>(array.memory.get()) + array.words - words.size(),
           4 * words.size());
      for (const uint32_t word : words) hash = (hash ^ word) * kGolden + 1;
    }
    return hash;
  }

 private:
  struct Array {
    std::unique_ptr<void, void (*)(void*)> memory;
    int64_t words;
  };
  std::vector<Array> arrays_;
};

float median_milliseconds(const std::function<void()>& work) {
  cudaEvent_t events[kRounds + 1];
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  for (cudaEvent_t event : events) {
    work();
    check(cudaEventRecord(event));
  }
  check(cudaStreamSynchronize(nullptr));
  float times[kRounds];
  for (int i = 0; i < kRounds; ++i)
    check(cudaEventElapsedTime(&times[i], events[i], events[i + 1]));
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  std::sort(times, times + kRounds);
  return times[kRounds / 2];
}

float copied_bytes_per_millisecond(int64_t size) {
  Arrays arrays;
  const Stream from = arrays.add(size, Dtype::kFloat32);
  const Stream to = arrays.add(size, Dtype::kFloat32);
  return 8.0F * size / median_milliseconds([&] {
           check(cudaMemcpyAsync(to.out, from.in, 4 * size, cudaMemcpyDeviceToDevice, nullptr));
         });
}

template <class Format>
Leaf leaf_in(Arrays& arrays, int64_t size, Dtype dtype, Rounding rounding, bool master) {
  const uint32_t key[] = {1, 0};
  Leaf leaf{};
  leaf.size = leaf.width = size;
  leaf.scalars = arrays.constant(kAdamScalars, std::size(kAdamScalars));
  leaf.key = Format::kNoisy ? arrays.constant(key, 2) : nullptr;
  leaf.gradient = {arrays.add(size, dtype).in, nullptr, dtype};
  leaf.param = arrays.add(size, dtype);
  for (int slot = 0; slot < Adam::kSlots; ++slot) {
    leaf.state[slot] = arrays.add(size, Format::state_dtype(slot));
    if (Format::kScaled) leaf.scales[slot] = arrays.add(size / kTileWidth, Dtype::kFloat32);
  }
  if (master) leaf.remainder = arrays.add(size, Dtype::kInt16);
  leaf.precise = Format::kPrecise;
  leaf.scaled = Format::kScaled;
  leaf.rounding = rounding;
  return leaf;
}

template <class Format>
bool tune_dense(const char* name, int64_t size, float rate, float bytes_each, Dtype dtype,
                Rounding rounding = Rounding::kNearest, bool master = false) {
  Arrays arrays;
  const std::vector<Leaf> leaves{leaf_in<Format>(arrays, size, dtype, rounding, master)};
  std::vector<uint32_t> digests;
  const auto time = [&](const std::string& variant, bool zeros, const std::function<void()>& work) {
    arrays.fill(zeros);
    const float milliseconds = median_milliseconds(work);
    if (!zeros) digests.push_back(arrays.digest());
    std::printf("AdamW, %s, %s: %.4f ms, %.0f%% of copy bandwidth\n", name, variant.c_str(),
                milliseconds, 100 * bytes_each * size / milliseconds / rate);
  };
  constexpr int kAdam = 2;  // Its place in DenseRules.
  time("as shipped", false, [&] { enqueue_dense(nullptr, kAdam, leaves); });
  time("as shipped, on zeros", true, [&] { enqueue_dense(nullptr, kAdam, leaves); });
  time("the kernel for any mode", false, [&] { enqueue_precise(nullptr, kAdam, leaves); });
  for (const int turns : {1, 2, 4, 8, 16}) {
    const std::string start = std::to_string(turns) + " turns, ";
    time(start + "3 blocks", false, [&] { launch_fixed<Adam, Format, 3>(nullptr, leaves, turns); });
    time(start + "4 blocks", false, [&] { launch_fixed<Adam, Format, 4>(nullptr, leaves, turns); });
    time(start + "2 blocks", false, [&] { launch_fixed<Adam, Format, 2>(nullptr, leaves, turns); });
  }
  return std::equal(digests.begin() + 1, digests.end(), digests.begin());
}

// Row-wise Adagrad on sorted ids, of which each 20 share a row of values.
void time_rows(int64_t table_rows, int64_t entries, bool skewed) {
  constexpr int64_t kWidth = 64;
  constexpr int kRowwiseAdagrad = 4;  // Its place in SparseRules.
  std::mt19937 random;
  std::vector<int32_t> rows(entries);
  std::vector<int32_t> sources(entries);
  const int64_t bags = pieces(entries, 20);
  for (int64_t i = 0; i < entries; ++i) {
    const double share = std::generate_canonical<double, 32>(random);
    rows[i] = static_cast<int32_t>(skewed ? std::pow(table_rows, share) - 1 : share * table_rows);
    sources[i] = static_cast<int32_t>(random() % bags);
  }
  std::sort(rows.begin(), rows.end());
  Arrays arrays;
  SparseCall call{kRowwiseAdagrad, false, {}, {}, {}};
  const Stream sums = arrays.add((entries / kSegment + 1) * kWidth, Dtype::kFloat32);
  call.gradient = {arrays.constant(rows.data(), entries),
                   arrays.constant(sources.data(), entries),
                   nullptr,
                   entries,
                   arrays.add(bags * kWidth, Dtype::kFloat32),
                   kWidth,
                   bags,
                   table_rows,
                   kWidth,
                   static_cast<float*>(sums.out)};
  call.leaf.scalars = arrays.constant(kAdamScalars, std::size(kAdamScalars));
  call.leaf.param = arrays.add(table_rows * kWidth, Dtype::kFloat32);
  call.leaf.state[0] = arrays.add(table_rows, Dtype::kFloat32);
  arrays.fill(false);
  std::printf("Row-wise Adagrad, %ld %s ids: %.4f ms\n", static_cast<long>(entries),
              skewed ? "Zipf" : "uniform",
              median_milliseconds([&] { enqueue_sparse(nullptr, {call}); }));
}

bool tune(int64_t size) {
  const float rate = copied_bytes_per_millisecond(size);
  std::printf("%ld elements. A copy moves %.0f GB/s\n", static_cast<long>(size), rate / 1e6);
  constexpr Dtype kHalf = Dtype::kBfloat16;
  bool same = tune_dense<Float32>("float32", size, rate, 28, Dtype::kFloat32);
  same &= tune_dense<Bfloat16>("bfloat16", size, rate, 14, kHalf);
  same &= tune_dense<Master>("master weights", size, rate, 26, kHalf, Rounding::kNearest, true);
  same &= tune_dense<Stochastic>("stochastic", size, rate, 14, kHalf, Rounding::kStochastic);
  same &= tune_dense<EightBit>("8-bit state", size, rate, 10.125F, kHalf, Rounding::kStochastic);
  for (const bool skewed : {false, true}) {
    for (const int64_t share : {6554, 512}) time_rows(size / 256, pieces(size, share), skewed);
  }
  return same;
}

}  // namespace
}  // namespace jk::cuda

int main(int count, char** arguments) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A run that is cut short keeps its lines.
  const int64_t size = count > 1 ? std::stoll(arguments[1]) : int64_t{1} << 29;
  if (size < 1 || size % jk::cuda::kWarpTiles != 0)
    throw std::invalid_argument("ELEMENTS must be a positive multiple of 256");
  if (!jk::cuda::tune(size)) throw std::runtime_error("the variants' results differ");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "tune: %s\n", error.what());
  return 1;
}
