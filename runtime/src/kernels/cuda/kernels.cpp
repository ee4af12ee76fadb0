// From tensors to the launches of the kernels in this folder.
#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <span>

#include "device/device.h"
#include "device/upload.h"
#include "kernels/choice.h"
#include "kernels/cuda/gpu.h"
#include "kernels/table.h"

namespace tandem::detail::kernels {
namespace gpu {
namespace {

using cuda::Grid;
using cuda::Index;
using cuda::Kernel;
using cuda::kMostThreads;
using cuda::kUsualThreads;
using cuda::kWarp;

Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }

cuda::Gpu& gpu_of(const at::Tensor& x) { return cuda::Gpu::at(gpu_index(x.device())); }

/// In the format of `like`, on the current stream of its device.
template <typename Arguments>
void launch(Kernel kernel, const at::Tensor& like, Grid grid, Arguments arguments) {
  auto format = cuda::Format::kFp32;
  if (like.scalar_type() == at::kBFloat16) format = cuda::Format::kBf16;
  if (like.scalar_type() == at::kHalf) format = cuda::Format::kFp16;
  const c10::DeviceGuard guard(like.device());
  gpu_of(like).launch(kernel, format, grid, &arguments, compute_stream(like.device()));
}

at::Tensor dense(const at::Tensor& x) { return x.defined() ? x.contiguous() : x; }

template <typename T = void>
T* address(const at::Tensor& x) {
  return x.defined() ? static_cast<T*>(x.data_ptr()) : nullptr;
}

Index count_rows(const at::Tensor& x) { return x.numel() / std::max<Index>(x.size(-1), 1); }

Index vectors_in(Index elements, const at::Tensor& like) {
  return divide_up(elements * like.element_size(), cuda::kVectorBytes);
}

/// Whether these addresses, and any steps of `stride` elements from them, are those of vectors.
bool are_aligned(std::initializer_list<const void*> addresses, Index stride,
                 const at::Tensor& like) {
  auto bits = static_cast<std::uintptr_t>(stride * like.element_size());
  for (const void* each : addresses) bits |= reinterpret_cast<std::uintptr_t>(each);
  return bits % cuda::kVectorBytes == 0;
}

/// Whole warps, which get through `items` in as few rounds as `most` threads would.
int threads_for(Index items, int most) {
  const Index rounds = std::max<Index>(divide_up(items, most), 1);
  return static_cast<int>(std::max<Index>(divide_up(items, rounds * kWarp), 1)) * kWarp;
}

struct NormBlock {
  NormBlock(const at::Tensor& x, bool aligned)
      : keeps_row(aligned && vectors_in(x.size(-1), x) <= kMostThreads),
        threads(threads_for(vectors_in(x.size(-1), x), keeps_row ? kMostThreads : kUsualThreads)) {}

  bool keeps_row;
  int threads;
};

at::Tensor norm(const NormOperands& in, const at::Tensor& branch, const at::Tensor& sum) {
  const auto x = dense(in.x), other = dense(branch), gain = dense(in.gain);
  auto y = at::empty(x.sizes(), x.options());
  cuda::NormArguments a{.x = address(x),
                        .branch = address(other),
                        .sum = address(sum),
                        .gain = gain.const_data_ptr(),
                        .y = address(y),
                        .rows = count_rows(x),
                        .width = x.size(-1),
                        .eps = static_cast<float>(in.eps)};
  a.aligned = are_aligned({a.x, a.branch, a.sum, a.gain, a.y}, a.width, x);
  const NormBlock block(x, a.aligned);
  launch({"norm", block.keeps_row ? "norm" : "norm_general"}, x, {a.rows, 1, block.threads}, a);
  return y;
}

InputGradient norm_backward(const NormOperands& in, const at::Tensor& dy,
                            const at::Tensor& d_stream, const Destination& d_gain,
                            bool recomputes) {
  const auto x = dense(in.x), gain = dense(in.gain), gradient = dense(dy), other = dense(d_stream);
  const auto dx = at::empty(x.sizes(), x.options());
  cuda::NormBackwardArguments a{.x = address(x),
                                .gain = gain.const_data_ptr(),
                                .dy = address(gradient),
                                .d_stream = address(other),
                                .dx = address(dx),
                                .rows = count_rows(x),
                                .width = x.size(-1),
                                .eps = static_cast<float>(in.eps),
                                .recomputes = recomputes};
  a.aligned = are_aligned({a.x, a.gain, a.dy, a.d_stream, a.dx}, a.width, x);
  const NormBlock block(x, a.aligned);
  // As many as run at once, with up to 64 registers a thread.
  const Index blocks =
      std::min<Index>(a.rows, Index{gpu_of(x).multiprocessors()} * (kMostThreads / block.threads));
  const auto parts = at::empty({blocks, a.width}, x.options().dtype(at::kFloat));
  a.d_gain_parts = address<float>(parts);
  launch({"norm", block.keeps_row ? "norm_backward" : "norm_backward_general"}, x,
         {blocks, 1, block.threads}, a);
  if (d_gain.place.defined()) {
    launch({"norm", "column_sums"}, x,
           {divide_up(a.width, kWarp), 1, threads_for(blocks * kWarp / 2, kMostThreads)},
           cuda::ColumnSumArguments{a.d_gain_parts, d_gain.place.data_ptr<float>(), blocks, a.width,
                                    d_gain.adds});
  }
  return {dx, recomputes ? gradient : at::Tensor()};
}

void launch_swiglu(const char* name, const at::Tensor& x, const at::Tensor& y, const at::Tensor& dx,
                   bool recomputes) {
  cuda::SwigluArguments a{address(x),    address(y), address(dx),
                          count_rows(y), y.size(-1), recomputes};
  a.aligned = are_aligned({a.x, a.y, a.dx}, a.width, x);
  const Index vectors = vectors_in(a.width, x);
  const int threads = threads_for(vectors, kUsualThreads);
  launch({"swiglu", name}, x, {a.rows, divide_up(vectors, threads), threads}, a);
}

at::Tensor swiglu(const at::Tensor& x) {
  auto sizes = x.sizes().vec();
  sizes.back() /= 2;
  auto y = at::empty(sizes, x.options());
  launch_swiglu("swiglu", dense(x), y, {}, false);
  return y;
}

InputGradient swiglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes) {
  const auto gradient = dense(dy);
  const auto dx = at::empty(x.sizes(), x.options());
  launch_swiglu("swiglu_backward", dense(x), gradient, dx, recomputes);
  return {dx, recomputes ? gradient : at::Tensor()};
}

void rotary(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
            at::TensorList to) {
  const auto& like = from[0];
  const auto cosines = dense(cos), sines = dense(sin);
  cuda::RotaryArguments a{.cos = address(cosines),
                          .sin = address(sines),
                          .batch = like.size(0),
                          .length = like.size(2),
                          .half = like.size(3) / 2,
                          .backward = backward};
  bool aligned = are_aligned({a.cos, a.sin}, a.half, like);
  Index heads = 0;
  Tensors sources;
  for (std::size_t i = 0; i < from.size(); ++i) {
    const auto& source = sources.emplace_back(from[i].stride(3) == 1 ? from[i] : dense(from[i]));
    auto& part =
        a.parts[i] = {.from = address(source), .to = address(to[i]), .count = source.size(1)};
    for (int dim = 0; dim < 3; ++dim) {
      if (source.size(dim) == 1) continue;  // its stride may be anything
      part.from_strides[dim] = source.stride(dim);
      part.to_strides[dim] = to[i].stride(dim);
      aligned = aligned && are_aligned({}, source.stride(dim) | to[i].stride(dim), like);
    }
    aligned = aligned && are_aligned({part.from, part.to}, 0, like);
    heads += part.count;
  }
  launch({"rotary", aligned ? "rotary" : "rotary_general"}, like,
         {a.length, a.batch, threads_for(heads * vectors_in(a.half, like), kUsualThreads)}, a);
}

void cross_entropy(const at::Tensor& logits, const at::Tensor& targets, std::int64_t ignore_index,
                   const at::Tensor& scales, const at::Tensor& losses) {
  cuda::CrossEntropyArguments a{.logits = address(logits),
                                .targets = address<Index>(targets),
                                .scales = address<float>(scales),
                                .losses = address<float>(losses),
                                .rows = logits.size(0),
                                .classes = logits.size(1),
                                .row_stride = logits.stride(0),
                                .ignore_index = ignore_index};
  a.aligned = are_aligned({a.logits}, a.row_stride, logits);
  launch({"cross_entropy", "cross_entropy"}, logits,
         {a.rows, 1, threads_for(vectors_in(a.classes, logits), kMostThreads)}, a);
}

/// The addresses of a launch's tensors, on the device. They would not fit into its arguments.
struct SliceTable {
  Grid grid() const { return {chunks, 1, kUsualThreads}; }

  cuda::Slices slices;
  Index chunks;
  at::Tensor memory;
  /// A float for each chunk, if the table has only gradients.
  at::Tensor parts;
};

// The same addresses come in every step, so their tables are kept. They go by stream too, since
// libtorch's allocator orders a block's uses only on the one that took it.
struct KeptTables {
  using Key = std::pair<void*, std::vector<std::byte>>;
  static constexpr std::size_t kMost = 256;

  std::mutex mutex;
  std::map<Key, SliceTable> tables;
};

KeptTables& kept_tables() {
  static auto* const instance = new KeptTables;
  return *instance;
}

SliceTable table_of(const UpdateOperands& on) {
  std::vector<cuda::Slice> slices;
  Index chunks = 0;
  for (std::size_t i = 0; i < on.gradients.size(); ++i) {
    const auto of = [i](const Tensors& all) {
      return all.empty() ? nullptr : all[i].data_ptr<float>();
    };
    const Index count = on.gradients[i].numel();
    slices.push_back({of(on.gradients),
                      of(on.weights),
                      {of(on.state[0]), of(on.state[1]), of(on.state[2])},
                      of(on.steps),
                      count,
                      chunks});
    chunks += divide_up(count, cuda::kChunk);
  }
  const auto bytes = std::as_bytes(std::span(slices));
  const auto& like = on.gradients[0];

  KeptTables::Key key{compute_stream(like.device()).handle, {bytes.begin(), bytes.end()}};
  auto& [mutex, tables] = kept_tables();
  const std::scoped_lock lock(mutex);
  if (const auto known = tables.find(key); known != tables.end()) return known->second;
  if (tables.size() == KeptTables::kMost) tables.clear();
  const auto memory = upload(bytes, like.device());
  return tables[std::move(key)] = {
             {address<cuda::Slice>(memory), std::ssize(slices)},
             chunks,
             memory,
             on.weights.empty() ? at::empty({chunks}, like.options()) : at::Tensor()};
}

at::Tensor squared_norm(at::TensorList gradients) {
  const auto& like = gradients[0];
  const auto table = table_of({.gradients = gradients.vec()});
  auto* parts = address<float>(table.parts);
  auto total = at::empty({}, like.options().dtype(at::kDouble));
  launch({"update", "squares"}, like, table.grid(), cuda::SquaresArguments{table.slices, parts});
  launch({"update", "total"}, like, {1, 1, kMostThreads},
         cuda::TotalArguments{parts, address<double>(total), table.chunks});
  return total;
}

cuda::UpdateArguments update_arguments(const SliceTable& table, const UpdateOperands& on) {
  return {table.slices, on.divisor.const_data_ptr<float>(), on.skip.const_data_ptr<float>()};
}

float single(double value) { return static_cast<float>(value); }

void adamw(const UpdateOperands& on, const AdamWSettings& settings) {
  const auto table = table_of(on);
  const auto update = update_arguments(table, on);
  const auto beta = [](double value) {
    return cuda::Beta{single(value), single(1 - value), single(std::log(value))};
  };
  launch({"update", "count_step"}, on.divisor, {divide_up(update.slices.count, kWarp), 1, kWarp},
         update);
  launch(
      {"update", "adamw"}, on.divisor, table.grid(),
      cuda::AdamWArguments{update, beta(settings.beta1), beta(settings.beta2), single(settings.lr),
                           single(settings.eps), single(settings.lr * settings.weight_decay)});
}

void sgd(const UpdateOperands& on, const SgdSettings& settings) {
  const auto table = table_of(on);
  launch({"update", "sgd"}, on.divisor, table.grid(),
         cuda::SgdArguments{update_arguments(table, on), single(settings.lr),
                            single(settings.momentum), single(settings.weight_decay),
                            settings.nesterov});
}

}  // namespace
}  // namespace gpu

void free_slice_tables() {
  const std::scoped_lock lock(gpu::kept_tables().mutex);
  gpu::kept_tables().tables.clear();
}

const Table& cuda_table() {
  static constexpr Table kTable = {
      gpu::norm,   gpu::norm_backward, gpu::swiglu,       gpu::swiglu_backward,
      gpu::rotary, gpu::cross_entropy, gpu::squared_norm, gpu::adamw,
      gpu::sgd};
  return kTable;
}

}  // namespace tandem::detail::kernels
