// Runs every CPU handler, offload and the threaded copy, for AddressSanitizer and ThreadSanitizer.
// Each call is large enough for several tasks. Usage: handlers SCRATCH_FOLDER
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <future>
#include <numeric>
#include <set>
#include <utility>

#include "cases.h"
#include "core/sparse.h"
#include "cpu/host_pool.h"
#include "offload/copy.h"
#include "offload/transfer.h"
#include "xla_stand_in.h"

namespace jk::testing {
namespace {

using Shape = std::vector<int64_t>;

// In the order of Dtype.
constexpr ffi::DataType kXlaTypes[] = {ffi::F32, ffi::BF16, ffi::F16, ffi::S16,
                                       ffi::U16, ffi::S8,   ffi::U8};
// A leaf's flags, as in cpp/ffi/cursor.cc.
constexpr int32_t kInPlace = 3, kWritesUpdate = 4, kMaster = 32, kScaled = 64, kGuarded = 128;
constexpr int32_t kReadsParam = 1, kStochastic = 8, kFindsScales = 256, kTakesScales = 512;

void expect(bool condition, const std::string& what) {
  if (!condition) throw std::logic_error("failed: " + what);
}

int64_t size_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string_view bytes_of(const Buffer& buffer) {
  return {static_cast<char*>(buffer.data), size_of(buffer.shape) * ffi::ByteWidth(buffer.dtype)};
}

template <class T>
Buffer view(ffi::DataType dtype, std::vector<T>& values) {
  return {dtype, values.data(), {static_cast<int64_t>(values.size())}};
}

class Session {
 public:
  Session(int threads, std::string directory) : pool_(threads), directory_(std::move(directory)) {}

  // Returns a digest of all that it computed.
  uint64_t run() {
    dense_calls();
    batched_and_measured_calls();
    random_tapes();
    sparse_calls();
    calls_for_many_tables();
    calls_for_columns();
    offloaded_shard();
    offloaded_calls(int64_t{1} << 19);
    offloaded_calls(int64_t{13} << 20);  // Its buffers are divided.
    for (const NamedHandler& handler : handlers())
      expect(called_.count(handler.name) == 1, std::string(handler.name) + " has a case");
    return arrays_.digest();
  }

 private:
  struct DenseLeaf {
    int32_t flags;
    Buffer gradient, param;
    std::vector<Buffer> state;
  };

  void call(const std::string& name, std::vector<Buffer> operands, std::vector<Buffer> results,
            Attributes attributes = {}) {
    called_.insert(name);
    testing::call(pool_, name, std::move(operands), std::move(results), std::move(attributes));
  }

  Buffer random(Dtype dtype, const Shape& shape) {
    return {kXlaTypes[static_cast<int>(dtype)], arrays_.random(size_of(shape), dtype, false, true),
            shape};
  }

  Buffer zeros(Dtype dtype, const Shape& shape) {
    Buffer buffer = random(dtype, shape);
    std::memset(buffer.data, 0, bytes_of(buffer).size());
    return buffer;
  }

  // For Momentum: a plain leaf, one with a master, and one with 8-bit state.
  std::vector<DenseLeaf> dense_leaves() {
    constexpr Dtype kF32 = Dtype::kFloat32, kBf16 = Dtype::kBfloat16;
    const Shape plain{300001}, master{140003}, scaled{700, 201};
    return {{kInPlace, random(kF32, plain), random(kF32, plain), {zeros(kF32, plain)}},
            {kInPlace | kMaster,
             random(kBf16, master),
             random(kBf16, master),
             {zeros(kF32, master), zeros(Dtype::kInt16, master)}},
            {kInPlace | kScaled,
             random(kF32, scaled),
             random(kF32, scaled),
             {zeros(Dtype::kInt8, scaled), zeros(kF32, {700, 2})}}};
  }

  // With a handle, the state is in the files and not among the operands.
  void step(const std::vector<DenseLeaf>& leaves, Attributes attributes,
            const Buffer* handle = nullptr) {
    std::vector<Buffer> operands{{ffi::F32, momentum_, {1, 4}}}, results;
    std::vector<int32_t> flags;
    for (const DenseLeaf& leaf : leaves) {
      flags.push_back(leaf.flags);
      operands.insert(operands.end(), {leaf.gradient, leaf.param});
      results.push_back(leaf.param);
      if ((leaf.flags & (kScaled | kStochastic)) != 0) operands.push_back({ffi::U32, key_, {2}});
      for (auto* list : {&operands, &results}) {
        if (handle == nullptr) list->insert(list->end(), leaf.state.begin(), leaf.state.end());
      }
    }
    if (handle != nullptr) {
      operands.insert(operands.end(), {{ffi::PRED, &no_, {}}, *handle});
      results.push_back(*handle);
    }
    attributes.insert({{"rule", "momentum/1"},
                       {"rows", std::vector<int32_t>(flags.size())},
                       {"flags", flags},
                       {"salts", std::vector<uint32_t>(flags.size())}});
    call(handle != nullptr ? "offloaded_step" : "dense_step", operands, results, attributes);
  }

  static Attributes one_leaf(const std::string& rule, int32_t flags) {
    return {{"rule", rule.c_str()},
            {"rows", std::vector<int32_t>{0}},
            {"flags", std::vector{flags}},
            {"salts", std::vector<uint32_t>{0}},
            {"cuts", Shape{}}};
  }

  // Each of two members is a measured step of several tasks.
  void batched_and_measured_calls() {
    constexpr Dtype kF32 = Dtype::kFloat32;
    const Shape shape{2, 700, 201};
    const Buffer param = random(kF32, shape), codes = zeros(Dtype::kInt8, shape);
    const Buffer scales = zeros(kF32, {2, 700, 2});
    uint32_t keys[] = {1, 2, 3, 4};
    Attributes attributes = one_leaf("momentum/1", kInPlace | kScaled);
    attributes.insert({{"measures", std::vector<int32_t>{1, 1}},
                       {"~axes", int64_t{1}},
                       {"~handler", "measured_step"}});
    call("each_member",
         {random(kF32, {2, 1, 4}),
          random(kF32, shape),
          param,
          {ffi::U32, keys, {2, 2}},
          codes,
          scales},
         {param, codes, scales, zeros(kF32, {2, 1}), zeros(kF32, {2, 1})}, attributes);
    called_.insert("measured_step");
  }

  // Half are spoiled in one character. Each must be refused, or stay within its arrays.
  void random_tapes() {
    constexpr Dtype kF32 = Dtype::kFloat32;
    std::mt19937 generator;
    int refused = 0;
    for (int round = 0; round < 600; ++round) {
      const int slots = round % (kMaxSlots + 1);
      std::string text = "tape/" + random_tape(generator, slots, 3);
      const bool spoiled = round % 2 == 1;
      if (spoiled) text[5 + generator() % (text.size() - 5)] = "0123456789,;-x"[generator() % 14];
      const Shape shape{round < 2 ? 140003 : 1 + round % 300};
      std::vector<Buffer> operands{random(kF32, {1, 4}), random(kF32, shape)}, results;
      for (int i = 0; i <= slots; ++i)
        results.push_back(operands.emplace_back(random(kDtypes[round % 3], shape)));
      try {
        call("tape_sums", operands, {zeros(kF32, {1, kMaxResults})}, one_leaf(text, 1));
        call("dense_step", operands, results, one_leaf(text, kInPlace));
      } catch (const std::runtime_error& error) {
        expect(spoiled, error.what());
        ++refused;
      }
    }
    expect(refused > 100, "spoiled tapes are refused");
  }

  void dense_calls() {
    const std::vector<DenseLeaf> leaves = dense_leaves();
    step(leaves, {{"cuts", Shape{}}});

    // A guarded leaf whose results overwrite nothing.
    const DenseLeaf& old = leaves[0];
    const auto fresh = [&] { return zeros(Dtype::kFloat32, old.param.shape); };
    call("dense_step",
         {{ffi::F32, momentum_, {1, 4}},
          old.gradient,
          old.param,
          {ffi::PRED, &no_, {}},
          old.state[0]},
         {fresh(), fresh(), fresh()},
         {{"rule", "momentum"},
          {"rows", std::vector<int32_t>{0}},
          {"flags", std::vector{kInPlace | kWritesUpdate | kGuarded}},
          {"salts", std::vector<uint32_t>{0}},
          {"cuts", Shape{}}});

    const std::vector<Buffer> gradients{leaves[0].gradient, leaves[1].gradient};
    const Buffer norm = zeros(Dtype::kFloat32, {});
    call("global_norm", gradients, {norm});
    call("leaf_norms", gradients, {zeros(Dtype::kFloat32, {2})});
    call("copy_after", {norm, gradients[0]}, {zeros(Dtype::kFloat32, {})});
    call("clear_if", {{ffi::PRED, &yes_, {}}, gradients[0], gradients[1]}, gradients);
  }

  void sparse_calls() {
    constexpr int64_t kRows = 3000, kWidth = 70, kBags = 2500, kIds = 4 * kBags;
    std::vector<int32_t> ids(kIds), lengths(kBags, 4), ends(kBags), starts(kBags), members(kBags);
    std::vector<int32_t> rows(kIds), sources(kIds);
    std::mt19937 generator;
    // One id is so frequent that its run spans several tasks, and -1 is padding.
    for (int32_t& id : ids) id = generator() % 2 == 0 ? 5 : generator() % (kRows + 1) - 1;
    call("bag_ends", {view(ffi::S32, lengths)}, {view(ffi::S32, ends)}, {{"positions", kIds}});
    std::copy(ends.begin(), ends.end() - 1, starts.begin() + 1);

    const Buffer table = random(Dtype::kFloat32, {kRows, kWidth});
    const Buffer sums = zeros(Dtype::kFloat32, {kBags, kWidth});
    std::vector<Buffer> bags{view(ffi::S32, ids), view(ffi::S32, starts), view(ffi::S32, ends),
                             random(Dtype::kFloat32, {kIds})};
    const std::vector<Buffer> sorted{view(ffi::S32, rows), view(ffi::S32, sources),
                                     zeros(Dtype::kFloat32, {kIds})};
    Attributes attributes{{"weighted", true}, {"table_rows", kRows}};
    call("sort_rows", bags, sorted, attributes);
    bags.insert(bags.begin(), table);
    call("bag_sums", bags, {sums, view(ffi::S32, members)}, {{"weighted", true}});

    const Buffer scratch = zeros(Dtype::kFloat32, {kIds / kSegment + 1, kWidth});
    call("sparse_norm", {sums, sorted[0], sorted[1], sorted[2]},
         {scratch, zeros(Dtype::kFloat32, {})}, attributes);
    float scalars[] = {1, 0.1F, 1e-3F, 0.01F, 0};
    const Buffer totals = zeros(Dtype::kFloat32, {kRows});
    attributes.insert(
        {{"rule", "rowwiseadagrad"}, {"row", 0}, {"flags", kInPlace}, {"salt", uint32_t{0}}});
    for (const bool every_row : {false, true}) {
      attributes.insert_or_assign("every_row", every_row);
      call("sparse_step",
           {{ffi::F32, scalars, {1, 5}}, sums, sorted[0], sorted[1], sorted[2], table, totals},
           {scratch, table, totals}, attributes);
    }
  }

  // An even feature and a ragged one share a table, and a third has another. Each table takes
  // another number of passes to sort.
  void calls_for_many_tables() {
    constexpr int64_t kBags = 3000, kIds = 2 * kBags, kLarge = (1 << 22) + 1, kSmall = 50;
    std::vector<int32_t> ids(kIds), lengths(kBags, 2), starts(kBags), ends(kBags);
    std::vector<int32_t> members(3 * kBags), rows(3 * kIds), sources(3 * kIds);
    std::mt19937 generator;
    for (int32_t& id : ids) id = generator() % (kSmall + 1) - 1;
    const Buffer even{ffi::S32, ids.data(), {kBags, 2}};
    const std::vector<Buffer> ragged{view(ffi::S32, ids), view(ffi::S32, starts),
                                     view(ffi::S32, ends)};
    call("feature_bounds", {view(ffi::S32, lengths)}, {ragged[1], ragged[2]},
         {{"numbers", Shape{kIds}}});

    const Buffer large = zeros(Dtype::kBfloat16, {kLarge});
    const Buffer small = random(Dtype::kFloat32, {kSmall, 40});
    const Buffer sums = zeros(Dtype::kFloat32, {kBags * 81, 1});
    call("feature_sums", {small, even, small, ragged[0], ragged[1], ragged[2], large, even},
         {sums, view(ffi::S32, members)},
         {{"numbers", Shape{3, 0, 0, 0, 81, 1, 0, 40, 81, 0, 0, 80, 81}}});

    const auto part = [](std::vector<int32_t>& all, int64_t first, int64_t size) {
      return Buffer{ffi::S32, all.data() + first, {size}};
    };
    const std::vector<Buffer> sorted{part(rows, 0, 2 * kIds), part(sources, 0, 2 * kIds),
                                     part(rows, 2 * kIds, kIds), part(sources, 2 * kIds, kIds)};
    call("table_sort", {even, ragged[0], ragged[1], ragged[2], even}, sorted,
         {{"numbers", Shape{kSmall, 2, 0, 0, 0, 81, 1, 0, 40, 81, kLarge, 1, 0, 0, 80, 81}}});
    const Buffer scratch =
        zeros(Dtype::kFloat32, {(2 * kIds / kSegment + 1) * 40 + kIds / kSegment + 1});
    call("table_norm", {sums, sorted[0], sorted[1], sums, sorted[2], sorted[3]},
         {scratch, zeros(Dtype::kFloat32, {})}, {{"numbers", Shape{kSmall, 40, 0, kLarge, 1, 0}}});
    float scalars[] = {1, 0.1F};
    call("table_step",
         {{ffi::F32, scalars, {1, 2}},
          sums,
          sorted[0],
          sorted[1],
          small,
          sums,
          sorted[2],
          sorted[3],
          large},
         {scratch, small, large},
         {{"numbers", Shape{kSmall, 40, 0, 0, kInPlace, 0, kLarge, 1, 0, 0, kInPlace, 0}},
          {"rule", "sgd"},
          {"every_row", false}});
  }

  // Both passes on 40 of 200 columns. They start at column 100, and so lie in two blocks.
  void calls_for_columns() {
    constexpr int64_t kRows = 3000, kWidth = 40, kIds = 6000;
    constexpr Dtype kF32 = Dtype::kFloat32;
    std::vector<int32_t> rows(kIds), sources(kIds);
    std::iota(sources.begin(), sources.end(), 0);
    for (int64_t i = 0; i < kIds; ++i) rows[i] = static_cast<int32_t>(i / 2);
    const Shape shape{kRows, kWidth};
    const Buffer values = random(kF32, {kIds, kWidth}), table = random(kF32, shape);
    const Buffer scratch = zeros(kF32, {kIds / kSegment + 1, kWidth});
    uint32_t key[] = {1, 0, 100};
    for (const bool is_scaled : {false, true}) {
      std::vector<Buffer> state{zeros(kF32, {kRows})};
      if (is_scaled) {
        state = {zeros(Dtype::kInt8, shape), zeros(Dtype::kUint8, shape), zeros(kF32, {kIds, 4}),
                 zeros(kF32, {kIds, 4})};
      }
      const Buffer whole_rows = zeros(kF32, {2, kIds});
      float scalars[] = {1, 0.1F, 0.5F, 0.5F, 0.5F, 0.5F, 0.1F, 0};
      for (const bool is_first : {true, false}) {
        std::vector<Buffer> operands{{ffi::F32, scalars, {1, is_scaled ? 8 : 5}},
                                     values,
                                     view(ffi::S32, rows),
                                     view(ffi::S32, sources),
                                     table};
        std::vector<Buffer> results{scratch};
        if (is_scaled) operands.push_back({ffi::U32, key, {3}});
        if (!is_first) results.push_back(table);
        for (auto* list : {&operands, &results})
          list->insert(list->end(), state.begin(), state.end());
        operands.push_back(whole_rows);
        if (is_first) results.push_back(whole_rows);
        const int32_t scaled = kScaled | (is_first ? kFindsScales : kTakesScales);
        const int32_t flags = (is_first ? kReadsParam : kInPlace) | (is_scaled ? scaled : 0);
        call("column_step", operands, results,
             {{"numbers", Shape{kRows, kWidth, 0, 0, flags, 0, 200, is_first ? 1 : 0}},
              {"rule", is_scaled ? "sparseadam" : "rowwiseadagrad"},
              {"every_row", false}});
      }
    }
  }

  // Device 7's part of a leaf that is split along two inner axes, so its noise jumps twice.
  void offloaded_shard() {
    const Shape shape{4, 300, 96}, cuts{96, 96, 28800, 57600, 0, 0};
    const Shape layout{78, 115200, 96, 0, 0, -1, -1, -1, -1, -1, -1};
    const Buffer gradient = random(Dtype::kBfloat16, shape), trace = zeros(Dtype::kFloat32, shape);
    const Buffer in_memory = zeros(Dtype::kBfloat16, shape),
                 on_disk = zeros(Dtype::kBfloat16, shape);
    const int64_t budget = int64_t{1} << 19;
    std::filesystem::create_directories(directory_ + "7");
    offload::Store{directory_ + "7", {layout.data(), layout.size()}, budget}.reserve();
    std::vector<uint32_t> handle(offload::Handle::kInitialAt + offload::kArrays);
    handle.push_back(7);
    const Buffer words = view(ffi::U32, handle);
    for (int round = 0; round < 2; ++round) {
      step({{kInPlace | kStochastic, gradient, in_memory, {trace}}}, {{"cuts", cuts}});
      step({{kInPlace | kStochastic, gradient, on_disk, {}}},
           {{"directory", std::vector<uint8_t>(directory_.begin(), directory_.end())},
            {"layout", layout},
            {"stored", std::vector{0}},
            {"first_leaf", uint64_t{0}},
            {"end_leaf", uint64_t{1}},
            {"budget", budget},
            {"place", uint64_t{1}},
            {"writes", true},
            {"cuts", cuts}},
           &words);
    }
    expect(bytes_of(on_disk) == bytes_of(in_memory), "a shard has the same noise on disk");
  }

  void offloaded_calls(int64_t budget) {
    const std::vector<DenseLeaf> in_memory = dense_leaves();
    std::vector<DenseLeaf> on_disk = dense_leaves();
    for (size_t i = 0; i < on_disk.size(); ++i) {
      on_disk[i].gradient = in_memory[i].gradient;
      std::memcpy(on_disk[i].param.data, in_memory[i].param.data,
                  bytes_of(on_disk[i].param).size());
    }
    const Shape layout{77,                                            // The fingerprint.
                       300001, 300001, 0, 0, -1, -1, -1, -1, -1, -1,  // See Layout.
                       140003, 140003, 0, 0, -1, -1, -1, -1, -1, 3,   //
                       140700, 201,    0, 5, -1, -1, 0,  -1, -1, -1};
    std::filesystem::remove_all(directory_);
    std::filesystem::create_directories(directory_);
    const offload::Store store{directory_, {layout.data(), layout.size()}, budget};
    store.reserve();
    offload::Handle handle{std::vector<uint32_t>(offload::Handle::kInitialAt + offload::kArrays)};
    const Buffer words = view(ffi::U32, handle.words);
    // In two calls, which share a block.
    const auto step_on_disk = [&] {
      for (const std::vector<int>& stored : {std::vector{0}, std::vector{1, 2}}) {
        const uint64_t first = stored.front(), end = stored.back() + 1;
        step({on_disk.begin() + first, on_disk.begin() + end},
             {{"directory", std::vector<uint8_t>(directory_.begin(), directory_.end())},
              {"layout", layout},
              {"stored", stored},
              {"first_leaf", first},
              {"end_leaf", end},
              {"budget", budget},
              {"place", uint64_t{1}},
              {"writes", true}},
             &words);
      }
    };
    // As a checkpoint does, between the files and the `state` of `on_disk`.
    const auto transfer = [&](bool writes) {
      std::map<std::pair<size_t, int>, int64_t> moved;
      offload::transfer(store, handle, host_pool().lease(budget), writes,
                        [&](size_t leaf, int array, char* memory, int64_t bytes) {
                          char* own =
                              static_cast<char*>(on_disk[leaf].state[array != 0].data) +
                              std::exchange(moved[{leaf, array}], moved[{leaf, array}] + bytes);
                          std::memcpy(writes ? memory : own, writes ? own : memory, bytes);
                        });
    };
    for (int round = 0; round < 2; ++round) {
      step(in_memory, {{"cuts", Shape{}}});
      step_on_disk();
      transfer(false);
      transfer(true);
    }
    for (size_t i = 0; i < on_disk.size(); ++i) {
      expect(bytes_of(on_disk[i].param) == bytes_of(in_memory[i].param), "equal parameters");
      for (size_t k = 0; k < on_disk[i].state.size(); ++k)
        expect(bytes_of(on_disk[i].state[k]) == bytes_of(in_memory[i].state[k]), "equal states");
    }

    // A step that fails midway must wait for the threads that still read and write.
    for (const auto& file : std::filesystem::directory_iterator(directory_))
      std::fstream(file.path(), std::ios::in | std::ios::out).seekp(1000000) << "damage";
    try {
      step_on_disk();
      expect(false, "damage is noticed");
    } catch (const std::runtime_error& error) {
      expect(std::strstr(error.what(), "is corrupted") != nullptr, error.what());
    }
  }

  Arrays arrays_;
  XLA_FFI_ExecutionContext pool_;
  std::string directory_;
  std::set<std::string> called_;
  float momentum_[4] = {0.7F, 0.1F, 0.9F, 0};
  uint32_t key_[2] = {12345, 0};
  bool no_ = false, yes_ = true;
};

void threaded_copy() {
  // The threads' shares end inside the first run.
  const int64_t first = 2 * offload::kLeastBytesPerThread + 3, second = 77;
  std::string from(first + second, 'a'), to(first + second, 'b');
  offload::copy_all({{to.data(), from.data(), first}, {&to[first], &from[first], second}});
  expect(to == from, "the copy is whole");
}

}  // namespace
}  // namespace jk::testing

int main(int /*count*/, char** arguments) {
  using namespace jk::testing;
  const auto run = [&](int threads) {
    return Session(threads, arguments[1] + ("/" + std::to_string(threads))).run();
  };
  // Two callers at once, as on two devices. They share the buffers of offload.
  std::future<uint64_t> threaded = std::async(std::launch::async, run, 4);
  const uint64_t alone = run(1);
  expect(threaded.get() == alone, "the same bits on one thread and on four");
  threaded_copy();
  std::puts("The handlers, offload and the copy ran cleanly.");
}
