#include "device/all_to_all.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "device/device.h"
#include "device/group_name.h"
#include "device/inline_collective.h"
#include "io/text.h"

namespace tandem {
namespace detail {
namespace {

using RowCounts = std::vector<std::int64_t>;

/// How many all-to-alls of a world have made an autograd node.
struct AllToAllNodes {
  std::int64_t made = 0;
};

struct RowExchange {
  ProcessGroup group;
  std::string operation;
  RowCounts send_rows;
  RowCounts receive_rows;
  /// Whether the hosts meet before the reverse exchange, which they do for the public call.
  bool is_checked = false;
};

bool needs_derivative(const at::Tensor& tensor) {
  return tensor.requires_grad() && at::GradMode::is_enabled();
}

std::int64_t total_rows(at::IntArrayRef rows) {
  return std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
}

std::vector<ByteRange> ranges_of_rows(const RowCounts& rows, std::size_t row_bytes) {
  std::vector<ByteRange> ranges;
  std::size_t offset = 0;
  for (const auto count : rows) {
    ranges.push_back({offset, count * row_bytes});
    offset += ranges.back().bytes;
  }
  return ranges;
}

at::Tensor send_and_receive(const RowExchange& exchange, const at::Tensor& tensor) {
  const auto from = tensor.resolve_conj().resolve_neg().contiguous();
  auto shape = from.sizes().vec();
  shape[0] = total_rows(exchange.receive_rows);
  auto to = at::empty(shape, from.options());
  const auto row_bytes = c10::multiply_integers(from.sizes().slice(1)) * from.element_size();
  all_to_all_bytes(*exchange.group.state(), exchange.operation, from,
                   ranges_of_rows(exchange.send_rows, row_bytes), to,
                   ranges_of_rows(exchange.receive_rows, row_bytes), shape_of(exchange.group));
  return to;
}

at::Tensor exchange_rows(const RowExchange& exchange, const at::Tensor& tensor);

// An undefined gradient reaches `backward` as zeros, so the rank still takes part.
struct AllToAll : torch::autograd::Function<AllToAll> {
  struct Saved : torch::CustomClassHolder {
    explicit Saved(RowExchange forward)
        : exchange(std::move(forward)),
          number(++exchange.group.state()->shared<AllToAllNodes>().made) {}

    RowExchange exchange;
    std::int64_t number;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& tensor,
                            const RowExchange* exchange) {
    context->saved_data["saved"] = c10::IValue::make_capsule(c10::make_intrusive<Saved>(*exchange));
    return send_and_receive(*exchange, tensor);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto capsule = context->saved_data["saved"].toCapsule();
    const auto& saved = static_cast<const Saved&>(*capsule);
    auto reverse = saved.exchange;
    auto& world = *reverse.group.state();
    std::swap(reverse.send_rows, reverse.receive_rows);
    // Ranks that each leave out the backward of another exchange would pair the remaining two. So
    // the journal says which it is, counted from the latest to keep the names few.
    const auto later = world.shared<AllToAllNodes>().made - saved.number;
    reverse.operation = concat("the backward of ", reverse.operation);
    const auto entry = concat(reverse.operation, ", with ", later,
                              " later all-to-all(s); every rank's loss must depend on its result");
    if (reverse.is_checked) {
      world.host().agree(entry);
    } else {
      world.note(entry);
    }
    return {exchange_rows(reverse, gradients[0]), at::Tensor()};
  }
};

at::Tensor exchange_rows(const RowExchange& exchange, const at::Tensor& tensor) {
  if (!needs_derivative(tensor)) return send_and_receive(exchange, tensor);
  return AllToAll::apply(tensor, &exchange);
}

/// Why `tensor` cannot be cut into these parts, or into equal ones if there are none.
std::string find_bad_rows(const ProcessGroup& group, const at::Tensor& tensor,
                          at::OptionalIntArrayRef rows) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.dim() == 0)
    return "the tensor is undefined, a scalar or not dense";
  const auto count = tensor.size(0);
  if (!rows) {
    const auto fewer = count - (count % group.size());
    if (fewer == count) return "";
    return concat(count, " rows do not divide among ", group.size(), " ranks; use ", fewer, " or ",
                  fewer + group.size(), ", or pass send_rows");
  }
  if (std::ssize(*rows) != group.size()) {
    return concat("send_rows is ", *rows, ", but the group has ", group.size(),
                  " ranks; give a count for each");
  }
  if (std::ranges::min(*rows) >= 0 && total_rows(*rows) == count) return "";
  return concat("send_rows is ", *rows, "; use counts from 0 up that sum to the tensor's ", count,
                " rows");
}

/// Has the hosts exchange the counts, and throws on all ranks if any has a bad argument.
RowExchange agree_on_rows(const ProcessGroup& group, const at::Tensor& tensor,
                          at::OptionalIntArrayRef rows) {
  RowExchange exchange{group, "all_to_all", {}, {}, true};
  const auto problem = find_bad_rows(group, tensor, rows);
  if (group.size() == 1 && !problem.empty()) throw Error("[all_to_all] ", problem);
  auto& world = *group.state();
  std::string text = problem;
  if (problem.empty()) {
    exchange.send_rows =
        rows ? rows->vec() : RowCounts(group.size(), tensor.size(0) / group.size());
    // Three lines, where a problem is one.
    text = concat("a ", tensor.scalar_type(), " tensor ", rows ? "with rows " : "", "of shape ",
                  tensor.sizes().slice(rows ? 1 : 0), "\n", needs_derivative(tensor) ? "a" : "no",
                  " gradient\n", join(exchange.send_rows, " "));
  }
  if (group.size() == 1) {
    exchange.receive_rows = exchange.send_rows;
    return exchange;
  }

  const auto texts = world.host().all_gather(name_with_shape("all_to_all", group), text);
  std::vector<std::vector<std::string_view>> lines;
  for (const auto& each : texts) {
    lines.push_back(split_text(each, '\n'));
    if (lines.back().size() == 1)
      throw Error("[all_to_all] on rank ", lines.size() - 1, ", ", each);
  }
  const auto require_same = [&](int line, int first, int rank) {
    if (lines[rank][line] == lines[first][line]) return;
    throw Error("[all_to_all] the ranks differ: rank ", first, " has ", lines[first][line],
                ", but rank ", rank, " has ", lines[rank][line]);
  };
  for (int rank = 0; rank < world.size(); ++rank) {
    require_same(0, shape_of(group).member(rank, 0), rank);
    require_same(1, 0, rank);
  }
  for (int member = 0; member < group.size(); ++member) {
    const auto counts = split_text(lines[group.member(member)][2], ' ');
    exchange.receive_rows.push_back(std::stoll(std::string(counts[group.rank()])));
  }
  return exchange;
}

AllToAllResult checked_all_to_all(const ProcessGroup& group, const at::Tensor& tensor,
                                  at::OptionalIntArrayRef rows) {
  auto exchange = agree_on_rows(group, tensor, rows);
  auto result = group.size() == 1
                    ? tensor.clone(at::MemoryFormat::Contiguous)
                    : exchange_rows(exchange, tensor.to(tensor_device(*group.state())));
  return {result.to(tensor.device()), std::move(exchange.receive_rows)};
}

void check_ranges(std::string_view operation, const at::Tensor& tensor,
                  std::span<const ByteRange> ranges, int members) {
  const auto fits = [&](const ByteRange& range) {
    return range.bytes == 0 || range.offset + range.bytes <= tensor.nbytes();
  };
  if (tensor.is_contiguous() && std::ssize(ranges) == members && std::ranges::all_of(ranges, fits))
    return;
  throw Error("[", operation, "] ", ranges.size(), " parts for ", members,
              " ranks do not lie within a contiguous tensor of ", tensor.nbytes(), " bytes");
}

}  // namespace

at::Tensor unchecked_all_to_all(const ProcessGroup& group, std::string_view operation,
                                const at::Tensor& tensor, at::IntArrayRef send_rows,
                                at::IntArrayRef receive_rows) {
  if (const auto problem = find_bad_rows(group, tensor, send_rows); !problem.empty())
    throw Error("[", operation, "] ", problem);
  if (group.size() == 1) return tensor;
  return exchange_rows({group, std::string(operation), send_rows.vec(), receive_rows.vec()},
                       tensor);
}

at::Tensor unchecked_all_to_all(const ProcessGroup& group, std::string_view operation,
                                const at::Tensor& tensor) {
  const RowCounts rows(group.size(), tensor.size(0) / group.size());
  return unchecked_all_to_all(group, operation, tensor, rows, rows);
}

void all_to_all_bytes(WorldState& world, std::string_view operation, const at::Tensor& from,
                      std::span<const ByteRange> sends, const at::Tensor& to,
                      std::span<const ByteRange> receives, Group group) {
  const int members = group.among(world.size()).size;
  check_ranges(operation, from, sends, members);
  check_ranges(operation, to, receives, members);
  if (members == 1 && sends[0].bytes > 0) {
    const auto part = [](const at::Tensor& tensor, const ByteRange& range) {
      return tensor.view(-1).view(at::kByte).narrow(0, static_cast<std::int64_t>(range.offset),
                                                    static_cast<std::int64_t>(range.bytes));
    };
    part(to, receives[0]).copy_(part(from, sends[0]));
  }
  const auto issue = [&](Communicator& communicator) {
    communicator.all_to_all_v(from.const_data_ptr(), sends, to.data_ptr(), receives, group);
  };
  inline_collective(world, operation, issue, group);
}

at::Tensor copy_to_host(WorldState& world, std::string_view operation, const at::Tensor& tensor) {
  auto host = at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(tensor.is_cuda()));
  host.copy_(tensor.detach().contiguous(), /*non_blocking=*/true);
  const auto copied = world.backend().make_event();
  copied->record(compute_stream(world));
  world.await_event(operation, *copied);
  return host;
}

}  // namespace detail

at::Tensor all_to_all(const ProcessGroup& group, const at::Tensor& tensor) {
  return detail::checked_all_to_all(group, tensor, std::nullopt).tensor;
}

AllToAllResult all_to_all(const ProcessGroup& group, const at::Tensor& tensor,
                          at::IntArrayRef send_rows) {
  return detail::checked_all_to_all(group, tensor, send_rows);
}

}  // namespace tandem
