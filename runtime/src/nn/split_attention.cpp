// A message is [positions, batch, heads, size], in equal parts for the members. With positions in
// front, what arrives from all members is already the whole rows, and attention reads it in place.
#include "nn/split_attention.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "device/all_to_all.h"
#include "device/device.h"
#include "device/group_agreement.h"
#include "hash.h"
#include "io/divisors.h"
#include "nn/node.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

/// How many heads each of several tensors has.
using HeadCounts = std::vector<std::int64_t>;

/// The sizes of one exchange, and the copies between its messages and the heads on either side.
class HeadExchange {
 public:
  HeadExchange(const SequenceSplit& split, const at::Tensor& like, HeadCounts heads)
      : members_(split.group.size()),
        length_(split.length),
        part_length_(split.part_length()),
        batch_(like.size(0)),
        size_(like.size(3)),
        options_(like.options()),
        heads_(std::move(heads)) {
    for (const auto count : heads_) shares_.push_back(count / std::gcd(count, members_));
  }

  /// Takes [batch, heads, part length, size]. An undefined tensor stands for zeros.
  at::Tensor pack_parts(const Tensors& parts) const {
    auto message = empty_message();
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto place = by_member(message, i);
      if (!parts[i].defined()) {
        place.zero_();
        continue;
      }
      const auto source = parts[i].unflatten(1, {place.size(1), shares_[i], 1});
      place.copy_(source.expand({-1, -1, -1, repeats(i), -1, -1}).reshape(place.sizes()));
    }
    return message;
  }

  /// The reverse, which sums what came for the repeats of a head.
  Tensors unpack_parts(const at::Tensor& message) const {
    Tensors parts;
    for (std::size_t i = 0; i < heads_.size(); ++i) {
      const auto source = by_member(message, i);
      auto by_head =
          source.reshape({batch_, source.size(1), shares_[i], repeats(i), part_length_, size_});
      by_head = repeats(i) == 1 ? by_head.squeeze(3)
                                : by_head.sum(3, false, at::toOpMathType(message.scalar_type()));
      const auto part =
          at::empty_permuted({batch_, heads_[i], part_length_, size_}, {0, 2, 1, 3}, options_);
      part.unflatten(1, {source.size(1), shares_[i]}).copy_(by_head);
      parts.push_back(part);
    }
    return parts;
  }

  /// Takes [batch, share of the heads, length, size]. An undefined tensor stands for zeros.
  at::Tensor pack_rows(const Tensors& rows) const {
    const auto padding = (members_ * part_length_) - length_;
    if (rows.size() == 1 && padding == 0)
      return rows[0].permute({2, 0, 1, 3}).contiguous().variable_data();
    auto message = empty_message();
    if (padding > 0) message.narrow(0, length_, padding).zero_();
    const auto places = rows_in(message);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (rows[i].defined()) {
        places[i].copy_(rows[i]);
      } else {
        places[i].zero_();
      }
    }
    return message;
  }

  /// The reverse, in the message's own memory.
  Tensors rows_in(const at::Tensor& message) const {
    auto rows = message.narrow(0, 0, length_).permute({1, 2, 0, 3}).split_with_sizes(shares_, 1);
    for (auto& each : rows) each = each.variable_data();
    return rows;
  }

 private:
  std::int64_t repeats(std::size_t i) const { return members_ * shares_[i] / heads_[i]; }

  at::Tensor empty_message() const {
    const auto heads = std::reduce(shares_.begin(), shares_.end());
    return at::empty({members_ * part_length_, batch_, heads, size_}, options_);
  }

  /// Tensor `i` in a message of parts, as [batch, teams, repeats, share, part length, size]. The
  /// `repeats` members of a team hold `share` different heads between them, each `repeats` times.
  at::Tensor by_member(const at::Tensor& message, std::size_t i) const {
    const auto own = message.split_with_sizes(shares_, 2)[i];
    return own.unflatten(0, {members_ / repeats(i), repeats(i), part_length_})
        .permute({3, 0, 1, 4, 2, 5});
  }

  std::int64_t members_;
  std::int64_t length_;
  std::int64_t part_length_;
  std::int64_t batch_;
  std::int64_t size_;
  at::TensorOptions options_;
  HeadCounts heads_;
  /// Those that a member attends with.
  HeadCounts shares_;
};

std::string describe_split_call(const Heads& parts, const nn::AttentionOptions& options,
                                const SequenceSplit& split) {
  const auto& [query, key, value] = parts;
  auto text = concat("a ", query.scalar_type(), " query of ", query.sizes(), " and ", key.size(1),
                     " key heads for rows of ", split.length, ", causal ", options.causal,
                     ", window ", options.window, ", ");
  if (options.scale) text += concat("scale ", *options.scale, ", ");
  if (!options.documents.empty()) {
    const auto hash = std::accumulate(options.documents.begin(), options.documents.end(),
                                      std::uint64_t{0}, combine);
    text += concat(options.documents.size(), " documents (checksum ", hash, "), ");
  }
  const bool records = torch::autograd::compute_requires_grad(query, key, value);
  return text + (records ? "with a gradient" : "without a gradient");
}

}  // namespace

void check_split(const Heads& parts, const nn::AttentionOptions& options,
                 const SequenceSplit& split) {
  const auto& group = split.group;
  if (group.size() > 1) {
    const auto difference =
        difference_within_groups(group, "attention", describe_split_call(parts, options, split));
    if (!difference.empty()) {
      throw Error("[attention] the ranks that split a sequence differ: ", difference,
                  "; give all the options of the whole rows, and parts of one length");
    }
  }
  const auto& query = parts.query;
  if (split.length < 0 || query.size(2) != split.part_length()) {
    throw Error("[attention] the query is ", query.sizes(), ", but rows of ", split.length,
                " over ", group.size(), " ranks have parts of ", split.part_length(),
                "; cut them with SequenceSplit::part_of");
  }
  if (query.size(1) == 0 || query.size(1) % group.size() != 0) {
    throw Error("[attention] ", query.size(1), " query heads cannot be shared out among ",
                group.size(), " ranks; split sequences over ",
                divisors_text(std::gcd<std::int64_t>(query.size(1), group.state()->size())));
  }
  if (const auto device = tensor_device(*group.state());
      group.size() > 1 && query.device() != device) {
    throw Error("[attention] the query is on ", query.device(), "; split sequences must be on ",
                device);
  }
}

Heads to_whole_rows(const Heads& parts, const SequenceSplit& split) {
  const Tensors inputs = {parts.query, parts.key, parts.value};
  const HeadExchange exchange(split, parts.query,
                              {parts.query.size(1), parts.key.size(1), parts.value.size(1)});
  const auto message = unchecked_all_to_all(
      split.group, "heads to attention",
      as_one_node(
          "pack_heads", inputs, {}, [&] { return Tensors{exchange.pack_parts(inputs)}; },
          [exchange](const Tensors&, const Tensors& gradients, const auto&) {
            return exchange.unpack_parts(gradients[0]);
          })[0]);
  const auto rows = as_one_node(
      "unpack_heads", {message}, {}, [&] { return exchange.rows_in(message); },
      [exchange](const Tensors&, const Tensors& gradients, const auto&) {
        return Tensors{exchange.pack_rows(gradients)};
      });
  return {rows[0], rows[1], rows[2]};
}

at::Tensor to_parts(const at::Tensor& whole_rows, const SequenceSplit& split) {
  const HeadExchange exchange(split, whole_rows, {whole_rows.size(1) * split.group.size()});
  const auto message = unchecked_all_to_all(
      split.group, "heads from attention",
      as_one_node(
          "pack_heads", {whole_rows}, {}, [&] { return Tensors{exchange.pack_rows({whole_rows})}; },
          [exchange](const Tensors&, const Tensors& gradients, const auto&) {
            return exchange.rows_in(gradients[0]);
          })[0]);
  return as_one_node(
      "unpack_heads", {message}, {}, [&] { return exchange.unpack_parts(message); },
      [exchange](const Tensors&, const Tensors& gradients, const auto&) {
        return Tensors{exchange.pack_parts(gradients)};
      })[0];
}

}  // namespace tandem::detail
