// From tensors to the launches of the kernels in this folder.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <span>

#include "device/device.h"
#include "device/upload.h"
#include "kernels/choice.h"
#include "kernels/cuda/launch.h"
#include "kernels/table.h"

namespace tandem::detail::kernels {
namespace gpu {

at::Tensor gain_parts(const Destination& d_gain, Index blocks, Index width) {
  return d_gain.place.defined() ? at::empty({blocks, width}, d_gain.place.options()) : at::Tensor();
}

void sum_gain_parts(const at::Tensor& parts, const Destination& d_gain, const at::Tensor& like) {
  if (!parts.defined()) return;
  const Index width = d_gain.place.numel();
  const Index rows = parts.numel() / std::max<Index>(width, 1);
  launch({"norm", "column_sums"}, like,
         {divide_up(width, kWarp), 1, threads_for(rows * kWarp / 2, kMostThreads)},
         cuda::ColumnSumArguments{address<float>(parts), d_gain.place.data_ptr<float>(), rows,
                                  width, d_gain.adds});
}

namespace {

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
                        .eps = static_cast<float>(in.eps),
                        .gain_offset = static_cast<float>(in.gain_offset)};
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
                                .recomputes = recomputes,
                                .gain_offset = static_cast<float>(in.gain_offset)};
  a.aligned = are_aligned({a.x, a.gain, a.dy, a.d_stream, a.dx}, a.width, x);
  const NormBlock block(x, a.aligned);
  const Index blocks = std::min(a.rows, resident_blocks(x, block.threads));
  const auto parts = gain_parts(d_gain, blocks, a.width);
  a.d_gain_parts = address<float>(parts);
  launch({"norm", block.keeps_row ? "norm_backward" : "norm_backward_general"}, x,
         {blocks, 1, block.threads}, a);
  sum_gain_parts(parts, d_gain, x);
  return {dx, recomputes ? gradient : at::Tensor()};
}

void launch_gate(const char* name, const at::Tensor& x, const at::Tensor& y, const at::Tensor& dx,
                 bool recomputes) {
  cuda::GateArguments a{address(x), address(y), address(dx), count_rows(y), y.size(-1), recomputes};
  a.aligned = are_aligned({a.x, a.y, a.dx}, a.width, x);
  const Index vectors = vectors_in(a.width, x);
  const int threads = threads_for(vectors, kUsualThreads);
  launch({"gate", name}, x, {a.rows, divide_up(vectors, threads), threads}, a);
}

at::Tensor gate(const char* name, const at::Tensor& x) {
  auto sizes = x.sizes().vec();
  sizes.back() /= 2;
  auto y = at::empty(sizes, x.options());
  launch_gate(name, dense(x), y, {}, false);
  return y;
}

InputGradient gate_backward(const char* name, const at::Tensor& x, const at::Tensor& dy,
                            bool recomputes) {
  const auto gradient = dense(dy);
  const auto dx = at::empty(x.sizes(), x.options());
  launch_gate(name, dense(x), gradient, dx, recomputes);
  return {dx, recomputes ? gradient : at::Tensor()};
}

at::Tensor swiglu(const at::Tensor& x) { return gate("swiglu", x); }
at::Tensor geglu(const at::Tensor& x) { return gate("geglu", x); }

InputGradient swiglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes) {
  return gate_backward("swiglu_backward", x, dy, recomputes);
}

InputGradient geglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes) {
  return gate_backward("geglu_backward", x, dy, recomputes);
}

void cross_entropy(const at::Tensor& logits, const at::Tensor& targets, std::int64_t ignore_index,
                   const at::Tensor& scales, const at::Tensor& losses,
                   const LogitTransform& transform) {
  cuda::CrossEntropyArguments a{.logits = address(logits),
                                .targets = address<Index>(targets),
                                .scales = address<float>(scales),
                                .losses = address<float>(losses),
                                .rows = logits.size(0),
                                .classes = logits.size(1),
                                .row_stride = logits.stride(0),
                                .ignore_index = ignore_index,
                                .logit_scale = static_cast<float>(transform.scale),
                                .cap = static_cast<float>(transform.cap)};
  a.aligned = are_aligned({a.logits}, a.row_stride, logits);
  const char* name = transform.is_identity() ? "cross_entropy" : "cross_entropy_scaled";
  launch({"cross_entropy", name}, logits,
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
  static constexpr Table kTable = {gpu::norm,
                                   gpu::norm_backward,
                                   gpu::swiglu,
                                   gpu::swiglu_backward,
                                   gpu::geglu,
                                   gpu::geglu_backward,
                                   gpu::rotary,
                                   gpu::qk_norm,
                                   gpu::qk_norm_backward,
                                   gpu::cross_entropy,
                                   gpu::squared_norm,
                                   gpu::adamw,
                                   gpu::sgd};
  return kTable;
}

}  // namespace tandem::detail::kernels
