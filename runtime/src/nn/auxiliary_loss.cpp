// Sums over a sequence go through tiles of a few of its tokens, so that a long one keeps a whole
// GPU busy, and a layer leaves little behind.
#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <span>
#include <utility>

#include "device/upload.h"
#include "kernels/table.h"
#include "nn/attention_routes.h"
#include "nn/expert_checks.h"
#include "nn/node.h"
#include "nn/products.h"
#include "tandem/error.h"
#include "tandem/experts.h"

namespace tandem::nn {
namespace {

constexpr std::int64_t kTileTokens = 64;

/// Of the rows from each offset to the next, in their order.
at::Tensor segment_sums(const at::Tensor& rows, const at::Tensor& offsets) {
  if (rows.numel() == 0) return rows.new_zeros({offsets.numel() - 1, rows.size(1)});
  return at::segment_reduce(rows, "sum", {}, {}, offsets, /*axis=*/0, /*unsafe=*/true, 0);
}

at::Tensor uploaded_numbers(const std::vector<std::int64_t>& numbers, c10::Device device) {
  if (numbers.empty()) return at::empty({0}, at::dtype(at::kLong).device(device));
  return detail::upload(std::as_bytes(std::span(numbers)), device).view(at::kLong);
}

void check_per_token(const char* name, const at::Tensor& values, at::IntArrayRef shape,
                     c10::Device device) {
  if (values.defined() && (values.sizes() != shape.slice(0, 2) || values.device() != device)) {
    throw Error("[AuxiliaryLoss] `", name, "` is ", values.sizes(), " on ", values.device(),
                "; it must be ", shape.slice(0, 2), " on ", device, ", like the logits");
  }
}

}  // namespace

struct AuxiliaryLoss::Tiles {
  Tiles(const Sequences& sequences, const at::Tensor& logits);

  /// Of the logits.
  std::vector<std::int64_t> shape;
  /// [tokens, 1], or undefined for none.
  at::Tensor is_padding;
  /// Each tile's first token and each sequence's first tile, and then the count of all.
  at::Tensor first_tokens;
  at::Tensor first_tiles;
  at::Tensor tile_of_token;
  at::Tensor sequence_of_tile;
};

AuxiliaryLoss::Tiles::Tiles(const Sequences& sequences, const at::Tensor& logits)
    : shape(logits.sizes().vec()) {
  const auto& split = sequences.split;
  const auto device = logits.device();
  const auto rows = shape[0], part = shape[1];
  if (split && part != split->part_length()) {
    throw Error("[AuxiliaryLoss] the logits are ", logits.sizes(), "; for rows of ", split->length,
                " split over ", split->group.size(), " ranks their length must be ",
                split->part_length());
  }
  check_per_token("mask", sequences.mask, shape, device);
  if (sequences.mask.defined()) is_padding = sequences.mask == 0;
  if (split && split->unpadded_length() < part) {
    const auto is_past = at::arange(part, device).ge(split->unpadded_length()).expand({rows, part});
    is_padding = is_padding.defined() ? is_padding | is_past : is_past;
  }
  if (is_padding.defined()) is_padding = is_padding.reshape({rows * part, 1});

  const auto length = split ? split->length : part;
  const auto offset = split ? split->offset() : 0;
  auto lengths = sequences.documents;
  detail::check_documents("AuxiliaryLoss", lengths, rows, length);
  if (lengths.empty() && length > 0) lengths.assign(rows, length);
  std::vector<std::int64_t> tokens = {0}, tiles = {0}, of_tokens, of_tiles;
  for (std::int64_t done = 0; const auto count : lengths) {
    const auto position = (done % length) + count;
    // What lies past a split row goes with its last sequence.
    const auto within =
        position == length ? part : std::clamp<std::int64_t>(position - offset, 0, part);
    for (const auto end = (done / length * part) + within; tokens.back() < end;) {
      tokens.push_back(std::min(tokens.back() + kTileTokens, end));
      of_tokens.resize(tokens.back(), std::ssize(of_tiles));
      of_tiles.push_back(std::ssize(tiles) - 1);
    }
    tiles.push_back(std::ssize(of_tiles));
    done += count;
  }
  first_tokens = uploaded_numbers(tokens, device);
  first_tiles = uploaded_numbers(tiles, device);
  tile_of_token = uploaded_numbers(of_tokens, device);
  sequence_of_tile = uploaded_numbers(of_tiles, device);
}

AuxiliaryLoss::AuxiliaryLoss(std::int64_t top_k, Sequences sequences)
    : top_k_(top_k), sequences_(std::move(sequences)) {}

void AuxiliaryLoss::add(const at::Tensor& router_logits) {
  if (!router_logits.defined() || router_logits.dim() != 3 || !router_logits.is_floating_point()) {
    throw Error("[AuxiliaryLoss] the logits are ", router_logits.sizes(),
                "; they must be floating-point, and [rows, length, experts]");
  }
  detail::check_top_k("AuxiliaryLoss", top_k_, router_logits.size(2));
  if (!tiles_) tiles_ = std::make_shared<const Tiles>(sequences_, router_logits);
  if (router_logits.sizes() != tiles_->shape) {
    throw Error("[AuxiliaryLoss] the logits are ", router_logits.sizes(),
                ", but the first layer's were ", at::IntArrayRef(tiles_->shape),
                "; use one AuxiliaryLoss for each micro-batch");
  }
  const auto wide = at::toOpMathType(router_logits.scalar_type());
  const auto without_padding = [tiles = tiles_](const at::Tensor& rows) {
    return tiles->is_padding.defined() ? rows.masked_fill_(tiles->is_padding, 0) : rows;
  };
  const auto forward = [&] {
    const auto logits = detail::as_rows(router_logits).contiguous();
    const auto chosen =
        detail::kernels::expert_table_for(logits).route(logits, top_k_, true).experts;
    const auto sums = [&](const at::Tensor& rows) {
      return segment_sums(without_padding(rows), tiles_->first_tokens);
    };
    counts_.push_back(
        sums(logits.new_zeros(logits.sizes(), wide).scatter_(1, chosen.to(at::kLong), 1)));
    return detail::Tensors{sums(logits.softmax(1, wide))};
  };
  const auto backward = [tiles = tiles_, without_padding, wide](const detail::Tensors& saved,
                                                                const detail::Tensors& gradients,
                                                                const auto&) {
    const auto& logits = saved[0];
    const auto gradient =
        at::_softmax_backward_data(gradients[0].index_select(0, tiles->tile_of_token),
                                   detail::as_rows(logits).softmax(1, wide), 1, wide);
    return detail::Tensors{without_padding(gradient).type_as(logits).view(logits.sizes())};
  };
  const auto own =
      detail::as_one_node("AuxiliaryLoss", {router_logits}, {router_logits}, forward, backward)[0];
  probabilities_ = probabilities_.defined() ? probabilities_ + own : own;
}

at::Tensor AuxiliaryLoss::sum(const at::Tensor& scales) const {
  if (!tiles_)
    throw Error("[AuxiliaryLoss] it has no layer; call add with each one's logits first");
  const auto& tiles = *tiles_;
  const auto options = probabilities_.options().dtype(at::kDouble);
  check_per_token("scales", scales, tiles.shape, options.device());
  const auto tokens = tiles.shape[0] * tiles.shape[1], experts = tiles.shape[2];
  auto of_tokens = scales.defined() ? scales.detach().to(options).reshape({tokens, 1})
                                    : at::ones({tokens, 1}, options);
  if (tiles.is_padding.defined()) of_tokens = of_tokens.masked_fill(tiles.is_padding, 0);

  const auto totals = segment_sums(at::cat({at::stack(counts_).sum(0, false, at::kDouble),
                                            segment_sums(of_tokens, tiles.first_tokens)},
                                           1),
                                   tiles.first_tiles);
  if (sequences_.split) all_reduce(sequences_.split->group, totals);
  // With n tokens over all layers, the loss is experts * sum(counts / n * probabilities / n).
  const auto counts = totals.narrow(1, 0, experts);
  const auto pooled = (counts.sum(1, true) / top_k_).clamp_min_(1);
  const auto factors = counts * (totals.narrow(1, experts, 1) * experts / pooled.square());
  return (factors.type_as(probabilities_).index_select(0, tiles.sequence_of_tile) * probabilities_)
      .sum();
}

at::Tensor AuxiliaryLoss::load() const {
  if (!tiles_)
    throw Error("[AuxiliaryLoss] it has no layer; call add with each one's logits first");
  return at::stack(counts_).sum(1, false, at::kLong);
}

}  // namespace tandem::nn
