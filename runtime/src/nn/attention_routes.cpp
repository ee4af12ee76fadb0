#include "nn/attention_routes.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/device.h"
#include "device/upload.h"
#include "nn/chunk.h"
#include "nn/node.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

using nn::AttentionOptions;
using AttentionCall = at::Tensor (*)(const Heads& heads, const at::Tensor& mask,
                                     const AttentionOptions& options);

std::optional<at::Tensor> if_defined(const at::Tensor& mask) {
  return mask.defined() ? std::optional(mask) : std::nullopt;
}

bool has_groups(const Heads& heads) { return heads.key.size(1) != heads.query.size(1); }

Heads without_groups(const Heads& heads) {
  if (!has_groups(heads)) return heads;
  const auto group = heads.query.size(1) / heads.key.size(1);
  const auto repeated = [&](const at::Tensor& x) {
    return x.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
  };
  return {heads.query, repeated(heads.key), repeated(heads.value)};
}

at::Tensor fused_call(const Heads& heads, const at::Tensor& mask, const AttentionOptions& options) {
  return at::scaled_dot_product_attention(heads.query, heads.key, heads.value, if_defined(mask), 0,
                                          options.causal && !mask.defined(), options.scale,
                                          has_groups(heads));
}

at::Tensor unfused_call(const Heads& heads, const at::Tensor& mask,
                        const AttentionOptions& options) {
  return std::get<0>(at::_scaled_dot_product_attention_math(
      heads.query, heads.key, heads.value, if_defined(mask), 0, options.causal && !mask.defined(),
      std::nullopt, options.scale));
}

Heads map_heads(const Heads& heads, const std::function<at::Tensor(const at::Tensor&)>& change) {
  return {change(heads.query), change(heads.key), change(heads.value)};
}

/// [batch, heads, length, size] as [tokens, heads, size], and back.
at::Tensor by_token(const at::Tensor& x) { return x.transpose(1, 2).flatten(0, 1); }
at::Tensor by_row(const at::Tensor& x, const at::Tensor& like) {
  return x.unflatten(0, {like.size(0), like.size(2)}).transpose(1, 2);
}

/// Joins parts of rows, and lays them out token by token, as the fused calls do.
at::Tensor join_parts(Tensors parts) {
  for (auto& part : parts) part = part.transpose(1, 2);
  return at::cat(parts, 1).transpose(1, 2);
}

// The first `window` queries need no mask. Later blocks all see the same band of keys.
at::Tensor in_window(AttentionCall call, const Heads& heads, const AttentionOptions& options) {
  const auto window = options.window;
  const auto length = heads.query.size(2);
  if (window == 0 || length <= window) return call(heads, {}, options);
  Tensors parts = {
      call(map_heads(heads, [&](auto& x) { return x.narrow(2, 0, window); }), {}, options)};
  at::Tensor band;
  for (auto start = window; start < length; start += kWindowBlock) {
    const auto count = std::min(kWindowBlock, length - start);
    if (!band.defined() || band.size(0) != count) {
      const auto hidden = at::full({count, count + window}, -INFINITY, heads.query.options());
      band = hidden.tril() + hidden.triu(window + 1);
    }
    auto block =
        map_heads(heads, [&](auto& x) { return x.slice(2, start - window, start + count); });
    block.query = heads.query.narrow(2, start, count);
    parts.push_back(call(block, band, options));
  }
  return join_parts(parts);
}

at::Tensor in_blocks(AttentionCall call, const Heads& heads, const AttentionOptions& options) {
  if (options.documents.empty()) return in_window(call, heads, options);
  const auto documents = [&](const at::Tensor& x) {
    return by_token(x).unsqueeze(0).transpose(1, 2).split_with_sizes(options.documents, 2);
  };
  const auto queries = documents(heads.query), keys = documents(heads.key),
             values = documents(heads.value);
  Tensors parts;
  for (std::size_t i = 0; i < queries.size(); ++i)
    parts.push_back(in_window(call, {queries[i], keys[i], values[i]}, options));
  return by_row(by_token(join_parts(parts)), heads.query);
}

at::Tensor planned_attention(const Heads& heads, const AttentionOptions& options) {
  return fused_call(heads, {}, options);
}

at::Tensor packed_attention(const Heads& heads, const AttentionOptions& options) {
  const auto& query = heads.query;
  auto lengths = options.documents;
  if (lengths.empty()) lengths.assign(query.size(0), query.size(2));
  std::vector<std::int32_t> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  const auto bounds = upload(std::as_bytes(std::span(starts)), query.device()).view(at::kInt);
  // For a length of 1 it would take a path that is meant for decoding.
  const auto longest = std::max<std::int64_t>(std::ranges::max(lengths), 2);

  const auto size = query.size(3);
  const auto [q, k, v] = map_heads(heads, [&](const at::Tensor& x) {
    const auto rows =
        (size % 8 == 0 ? by_token(x) : at::pad(by_token(x), {0, 8 - (size % 8)})).contiguous();
    return rows.storage_offset() % 8 == 0 ? rows : rows.clone();
  });
  std::optional<std::int64_t> before;
  std::optional<std::int64_t> after;
  if (options.window > 0) {
    before = options.window - 1;
    after = 0;
  }
  const auto y = std::get<0>(at::_flash_attention_forward(q, k, v, bounds, bounds, longest, longest,
                                                          0.0, options.causal, false, options.scale,
                                                          before, after));
  return by_row(y.size(2) == size ? y : y.narrow(2, 0, size), query);
}

at::Tensor fused_blocks(const Heads& heads, const AttentionOptions& options) {
  if (!is_gpu(heads.query.device())) return in_blocks(fused_call, heads, options);
  auto& context = at::globalContext();
  const auto restore = c10::make_scope_exit(
      [&context, was = context.userEnabledCuDNNSDP()] { context.setSDPUseCuDNN(was); });
  context.setSDPUseCuDNN(false);
  // The remaining kernel has no grouped heads, and libtorch would then store all scores.
  return in_blocks(fused_call, without_groups(heads), options);
}

at::Tensor unfused_blocks(const Heads& heads, const AttentionOptions& options) {
  return in_blocks(unfused_call, without_groups(heads), options);
}

// From the definition, and sharing nothing with the routes.
at::Tensor with_dense_mask(const Heads& heads, const AttentionOptions& options) {
  const auto batch = heads.query.size(0), length = heads.query.size(2);
  const auto positions = at::arange(length, at::kLong);
  const auto distance = positions.unsqueeze(1) - positions;
  auto seen = distance >= (options.causal ? 0 : -length);
  if (options.window > 0) seen = seen & (distance < options.window);
  if (!options.documents.empty()) {
    const auto numbers =
        at::repeat_interleave(at::tensor(options.documents)).view({batch, 1, length});
    seen = seen & (numbers.unsqueeze(3) == numbers.unsqueeze(2));
  }
  const auto group = heads.query.size(1) / heads.key.size(1);
  const auto scores = heads.query.matmul(heads.key.repeat_interleave(group, 1).mT());
  return (scores * options.scale.value_or(1))
      .masked_fill(~seen, -INFINITY)
      .softmax(-1)
      .matmul(heads.value.repeat_interleave(group, 1));
}

}  // namespace

void AttentionRoute::check(const at::Tensor& like) const {
  const c10::InferenceMode any_caller(false);
  const at::AutoGradMode with_gradients(true);
  const auto generator = at::detail::createCPUGenerator(0);
  const auto random = [&](std::int64_t heads) {
    return at::randn({2, 139, heads, like.size(3)}, generator, at::kFloat).to(like.scalar_type());
  };
  const Tensors drawn = {random(4), random(2), random(2), random(4)};
  const auto evaluate = [&](auto attend, const AttentionOptions& options, at::TensorOptions where) {
    Tensors in;
    for (const auto& each : drawn)
      in.push_back(each.to(where).transpose(1, 2).detach().requires_grad_());
    const auto y = attend({in[0], in[1], in[2]}, options);
    auto results = torch::autograd::grad({y}, {in[0], in[1], in[2]}, {in[3].detach()});
    results.push_back(y.detach());
    return results;
  };

  // Half precision rounds the weights, their gradients and the result. fp32 may be multiplied as
  // TF32, which has the digits of fp16. One key too many or too few in this window is off by 0.1.
  const double tolerance = 4 * (like.scalar_type() == at::kBFloat16 ? 0x1p-8 : 0x1p-11);
  const double scale = 0.8 / std::sqrt(static_cast<double>(like.size(3)));
  std::vector<AttentionOptions> cases = {{.scale = scale}};
  if (takes_masks) {
    cases.push_back({.window = 9, .scale = scale, .documents = {5, 1, 133, 139}});
    cases.push_back({.causal = false, .scale = scale, .documents = {139, 70, 69}});
  }
  for (const auto& options : cases) {
    const auto expected = evaluate(with_dense_mask, options, at::kDouble);
    const auto actual = evaluate(run, options, like.options());
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const auto error =
          (actual[i].to(expected[i].options()) - expected[i]).norm() / expected[i].norm();
      if (error.item<double>() <= tolerance) continue;
      throw Error("it is off a masked reference by ", error.item<double>(), " in its result ", i,
                  ", with heads of ", like.size(3), " in ", like.scalar_type());
    }
  }
}

const AttentionRoute kPlannedAttention = {"planned attention", planned_attention, false};
const AttentionRoute kPackedAttention = {"packed attention", packed_attention, true};
const AttentionRoute kBlockAttention = {"block attention", fused_blocks, true};
const AttentionRoute kUnfusedAttention = {"unfused attention", unfused_blocks, true};

}  // namespace tandem::detail
