// Which of libtorch's calls computes attention.
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>

#include "device/device.h"
#include "kernels/choice.h"
#include "kernels/cuda/gpu.h"
#include "nn/attention_routes.h"
#include "nn/plan_policy.h"
#include "nn/split_attention.h"
#include "tandem/error.h"
#include "tandem/nn.h"

namespace tandem::nn {
namespace {

using detail::AttentionRoute;
using detail::Heads;

void check_heads(const Heads& heads) {
  const auto& [query, key, value] = heads;
  if (query.dim() != 4 || key.dim() != 4 || value.sizes() != key.sizes() ||
      key.sizes() != at::IntArrayRef{query.size(0), key.size(1), query.size(2), query.size(3)} ||
      key.size(1) == 0 || query.size(1) % key.size(1) != 0) {
    throw Error("[attention] query, key and value are ", query.sizes(), ", ", key.sizes(), " and ",
                value.sizes(), "; all must be the same [batch, heads, length, size], but that the ",
                "last two may have a divisor of the query's heads");
  }
  const auto is_like_query = [&](const at::Tensor& x) {
    return x.dtype() == heads.query.dtype() && x.device() == heads.query.device();
  };
  if (!query.is_floating_point() || !is_like_query(key) || !is_like_query(value)) {
    throw Error("[attention] query, key and value are ", query.toString(), ", ", key.toString(),
                " and ", value.toString(), "; they need one floating-point dtype and one device");
  }
}

/// Checks the options, and removes a window or documents that mask nothing.
AttentionOptions simplified(AttentionOptions options, const at::Tensor& query) {
  if (options.window < 0)
    throw Error("[attention] the window is ", options.window, "; use 1 or more, or 0 for none");
  if (options.window > 0 && !options.causal)
    throw Error("[attention] a window needs causal attention");
  const double scale = options.scale.value_or(
      1 / std::sqrt(std::max<double>(1, static_cast<double>(query.size(3)))));
  if (!(scale > 0) || std::isinf(scale))
    throw Error("[attention] the scale is ", scale, "; use a positive number");
  options.scale = scale;
  detail::check_documents("attention", options.documents, query.size(0), query.size(2));
  if (std::ssize(options.documents) == query.size(0)) options.documents.clear();
  const auto longest =
      options.documents.empty() ? query.size(2) : std::ranges::max(options.documents);
  if (options.window >= longest) options.window = 0;
  return options;
}

bool is_worth_a_plan(const Heads& heads, bool causal) {
  // The answer depends on earlier calls, which a resumed run has not made.
  if (at::globalContext().deterministicAlgorithms()) return false;
  std::vector<std::int64_t> shape = {static_cast<int>(heads.query.scalar_type()), causal ? 1 : 0};
  for (const auto& x : {heads.query, heads.key, heads.value}) {
    shape.insert(shape.end(), x.sizes().begin(), x.sizes().end());
    shape.insert(shape.end(), x.strides().begin(), x.strides().end());
  }
  static std::mutex mutex;
  static detail::PlanPolicy policy;
  const std::scoped_lock lock(mutex);
  return policy.admits(shape);
}

bool passes_check(const AttentionRoute& route, const at::Tensor& like) {
  const auto variant = detail::concat(like.scalar_type(), " ", like.size(3));
  return detail::kernels::passes(route.name, variant, [&] { route.check(like); });
}

bool suits_flash_attention(const at::Tensor& query) {
  return query.element_size() == 2 && query.size(3) <= 256 &&
         detail::cuda::Gpu::at(detail::gpu_index(query.device())).capability() >= 80;
}

const AttentionRoute& choose_route(const Heads& heads, const AttentionOptions& options) {
  const auto& query = heads.query;
  if (query.numel() == 0) return detail::kUnfusedAttention;
  if (!detail::is_gpu(query.device())) return detail::kBlockAttention;
  if (suits_flash_attention(query)) {
    if (options.window == 0 && options.documents.empty() &&
        is_worth_a_plan(heads, options.causal) && passes_check(detail::kPlannedAttention, query))
      return detail::kPlannedAttention;
    const bool fits = query.size(0) * query.size(2) <= std::numeric_limits<std::int32_t>::max();
    if (fits && passes_check(detail::kPackedAttention, query)) return detail::kPackedAttention;
  }
  return passes_check(detail::kBlockAttention, query) ? detail::kBlockAttention
                                                      : detail::kUnfusedAttention;
}

at::Tensor attend_whole_rows(const Heads& heads, const AttentionOptions& options) {
  const auto simple = simplified(options, heads.query);
  return choose_route(heads, simple).run(heads, simple);
}

}  // namespace

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& options) {
  if (!query.defined() || !key.defined() || !value.defined())
    throw Error("[attention] query, key or value is undefined");
  Heads heads{query, key, value};
  if (const auto type = query.device().type();
      (query.is_cpu() || query.is_cuda()) && at::autocast::is_autocast_enabled(type)) {
    for (auto* x : {&heads.query, &heads.key, &heads.value})
      *x = at::autocast::cached_cast(at::autocast::get_autocast_dtype(type), *x, type);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  check_heads(heads);
  const auto& split = options.split;
  if (split) detail::check_split(heads, options, *split);
  if (!split || split->group.size() == 1) return attend_whole_rows(heads, options);
  const auto whole_rows = attend_whole_rows(detail::to_whole_rows(heads, *split), options);
  return detail::to_parts(whole_rows, *split);
}

}  // namespace tandem::nn

void tandem::detail::check_documents(const char* call, const std::vector<std::int64_t>& documents,
                                     std::int64_t batch, std::int64_t length) {
  std::int64_t tokens = 0;
  for (std::size_t i = 0; i < documents.size(); ++i) {
    const auto room = tokens < batch * length ? length - (tokens % length) : 0;
    if (documents[i] < 1 || documents[i] > room) {
      throw Error("[", call, "] document ", i, " has ", documents[i], " tokens, where its row has ",
                  room, " left; documents of 1 token or more must fill each of the ", batch,
                  " rows of ", length);
    }
    tokens += documents[i];
  }
  if (!documents.empty() && tokens != batch * length) {
    throw Error("[", call, "] the documents have ", tokens, " tokens; they must fill the ", batch,
                " rows of ", length, ", so make any padding a document too");
  }
}

void tandem::detail::check_attention_routes(const at::Tensor& like) {
  nn::passes_check(kBlockAttention, like);
  if (!nn::suits_flash_attention(like)) return;
  nn::passes_check(kPlannedAttention, like);
  nn::passes_check(kPackedAttention, like);
}
