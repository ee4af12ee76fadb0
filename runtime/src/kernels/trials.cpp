#include "kernels/trials.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/OpMathType.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <string_view>

#include "device/device.h"
#include "kernels/cuda/gpu.h"
#include "tandem/error.h"

namespace tandem::detail::kernels {

/// Random tensors whose values `dtype` holds exactly, so that the reference can have the very same.
class Operands {
 public:
  Operands(at::TensorOptions options, at::ScalarType dtype, std::int64_t offset)
      : options_(options), dtype_(dtype), offset_(offset) {}

  at::Tensor elements(at::IntArrayRef sizes, double spread = 1) {
    return random(sizes, spread, dtype_, options_);
  }
  /// In fp32, or for the reference in fp64.
  at::Tensor wide(at::IntArrayRef sizes) {
    return random(sizes, 1, at::kFloat,
                  options_.dtype(at::toOpMathType(options_.dtype().toScalarType())));
  }
  at::Tensor scalar(double value) const { return at::full({}, value, options_.dtype(at::kFloat)); }
  at::Tensor below(std::int64_t limit, std::int64_t count) {
    return at::randint(limit, {count}, generator_, at::kLong).to(options_.device());
  }

 private:
  at::Tensor random(at::IntArrayRef sizes, double spread, at::ScalarType exact_in,
                    at::TensorOptions options) {
    constexpr std::int64_t kMostDrawn = 100'003;  // a prime, so that rows differ
    const auto count = c10::multiply_integers(sizes) + offset_;
    const auto drawn = at::randn({std::min(count, kMostDrawn)}, generator_, at::kFloat) * spread;
    const auto values = drawn.to(exact_in).to(options);
    return (count > kMostDrawn ? values.repeat({1 + (count / kMostDrawn)}) : values)
        .slice(0, offset_, count)
        .view(sizes);
  }

  at::TensorOptions options_;
  at::ScalarType dtype_;
  std::int64_t offset_;
  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

namespace {

bool is_odd(const Problem& problem) { return problem.variant % 2 == 1; }

NormOperands norm_operands(Operands& make, const Problem& problem) {
  return {make.elements({problem.rows, problem.width}), make.elements({problem.width}), 0.01,
          problem.variant > 1 ? 1.0 : 0.0};
}

Trial try_norm(Operands& make, const Problem& problem) {
  const auto in = norm_operands(make, problem);
  const auto optional = [&] {
    return is_odd(problem) ? at::Tensor() : make.elements(in.x.sizes());
  };
  return [in, branch = optional(), sum = optional()](const Table& table) {
    return Tensors{table.norm(in, branch, sum), sum};
  };
}

Trial try_norm_backward(Operands& make, const Problem& problem) {
  const auto in = norm_operands(make, problem);
  const bool full = !is_odd(problem);
  return
      [in, full, dy = make.elements(in.x.sizes()),
       d_stream = full ? make.elements(in.x.sizes()) : at::Tensor(),
       d_gain = Destination{make.wide({problem.width}), problem.variant > 1}](const Table& table) {
        const auto [dx, y] = table.norm_backward(in, dy, d_stream, d_gain, full);
        return Tensors{dx, d_gain.place, full ? y : dy};
      };
}

template <auto kEntry>
Trial try_gate(Operands& make, const Problem& problem) {
  return [x = make.elements({problem.rows, 2 * problem.width}, is_odd(problem) ? 40 : 2)](
             const Table& table) { return Tensors{(table.*kEntry)(x)}; };
}

template <auto kEntry>
Trial try_gate_backward(Operands& make, const Problem& problem) {
  return [x = make.elements({problem.rows, 2 * problem.width}, problem.variant > 1 ? 40 : 2),
          dy = make.elements({problem.rows, problem.width}),
          recomputes = !is_odd(problem)](const Table& table) {
    const auto [dx, y] = (table.*kEntry)(x, dy, recomputes);
    return Tensors{dx, recomputes ? y : dy};
  };
}

// Heads of 128 if they fill the width, and otherwise six of about a sixth of it. Variants 1
// and 2 rotate only a part of each, and 1 has tables for each token.
Trial try_rotary(Operands& make, const Problem& problem) {
  const bool many = problem.width % (6 * 128) == 0;
  const auto multiple = problem.width % 8 == 0 ? 16 : 2;
  const auto size = many ? 128 : multiple * (1 + (problem.width / multiple / 6));
  const auto group = many ? problem.width / size / 6 : 1;
  const auto batch = problem.variant == 0 ? 1 : 2;
  const auto heads = [&] {
    auto parts = make.elements({batch, problem.rows, 6 * group, size})
                     .transpose(1, 2)
                     .split_with_sizes({4 * group, group, group}, 1);
    parts.resize(problem.variant == 3 ? 1 : 3);
    return parts;
  };
  const bool is_partial = (problem.variant == 1 || problem.variant == 2) && size > multiple;
  const auto tables = make.elements({2, batch, problem.rows, size - (is_partial ? multiple : 0)});
  return
      [from = heads(), to = heads(), tables = problem.variant == 1 ? tables : tables.select(1, 0),
       backward = is_odd(problem)](const Table& table) {
        table.rotary(from, tables[0], tables[1], backward, to);
        return to;
      };
}

// Only sizes that the kernel takes, since it leaves others to norm and rotary. By variant: heads of
// 128; a partial rotation with tables for each token; whole projections; and no rotation.
QkNormOperands qk_norm_operands(Operands& make, const Problem& problem) {
  constexpr std::int64_t kSizes[] = {128, 64, 48, 16};
  constexpr std::int64_t kRotated[] = {128, 32, 48, 0};
  const auto [rows, width, variant, offset] = problem;
  const auto size = kSizes[variant];
  const auto group = std::clamp<std::int64_t>(width / size / 6, 1, 21);
  const auto batch = variant == 0 ? 1 : 2;
  const auto gain = [&](std::int64_t heads) {
    return make.elements({variant == 2 ? heads * size : size});
  };
  const auto table = [&] {
    if (variant == 3) return at::Tensor();
    const auto all = make.elements({batch, rows, kRotated[variant]});
    return variant == 1 ? all : all[0];
  };
  return {.joined = make.elements({batch, rows, 6 * group * size}),
          .size = size,
          .key_heads = group,
          .gains = {gain(4 * group), gain(group)},
          .eps = 0.01,
          .gain_offset = is_odd(problem) ? 1.0 : 0.0,
          .cos = table(),
          .sin = table()};
}

Trial try_qk_norm(Operands& make, const Problem& problem) {
  return [in = qk_norm_operands(make, problem)](const Table& table) { return table.qk_norm(in); };
}

Trial try_qk_norm_backward(Operands& make, const Problem& problem) {
  const auto in = qk_norm_operands(make, problem);
  Tensors gradients;
  for (const auto& part : split_heads(in.joined, in.size, in.key_heads))
    gradients.push_back(make.elements(part.sizes()));
  const std::array<Destination, 2> d_gains = {
      {{problem.variant == 3 ? at::Tensor() : make.wide(in.gains[0].sizes()), problem.variant == 2},
       {make.wide(in.gains[1].sizes()), problem.variant == 1}}};
  return [=](const Table& table) {
    return Tensors{table.qk_norm_backward(in, gradients, d_gains), d_gains[0].place,
                   d_gains[1].place};
  };
}

// Rows are padded as the head pads them, and the padding must stay as it is.
Trial try_cross_entropy(Operands& make, const Problem& problem) {
  constexpr std::int64_t kIgnored = -100;
  const auto [rows, width, variant, offset] = problem;
  const auto targets = make.below(width, rows);
  targets.slice(0, 0, 1).fill_(width - 1);
  if (variant > 0) targets.slice(0, 1, rows, 3).fill_(kIgnored);
  constexpr LogitTransform kTransforms[] = {{}, {.scale = 0.75}, {.scale = 1.5, .cap = 6}, {}};
  return [targets, classes = width, transform = kTransforms[variant], losses = make.wide({rows}),
          logits = make.elements({rows, (width + 7) / 8 * 8}, variant == 1 ? 30 : 3),
          scales = variant == 3 ? at::Tensor() : make.wide({rows})](const Table& table) {
    table.cross_entropy(logits.narrow(1, 0, classes), targets, kIgnored, scales, losses, transform);
    return Tensors{losses, logits};
  };
}

// One slice of the problem's size, among or after small ones.
Tensors slices(Operands& make, const Problem& problem) {
  Tensors all = {make.wide({3}), make.wide({problem.rows * problem.width})};
  for (int i = 1; i <= (problem.variant == 1 ? 70 : 2); ++i) all.push_back(make.wide({2 * i}));
  if (problem.variant == 0) std::swap(all[1], all.back());
  return all;
}

Trial try_squared_norm(Operands& make, const Problem& problem) {
  return [gradients = slices(make, problem)](const Table& table) {
    return Tensors{table.squared_norm(gradients)};
  };
}

UpdateOperands update_operands(Operands& make, const Problem& problem, int states) {
  UpdateOperands on{.weights = slices(make, problem),
                    .gradients = slices(make, problem),
                    .divisor = make.scalar(1.5),
                    .skip = make.scalar(problem.variant == 2 ? 1 : 0)};
  for (int i = 0; i < states; ++i) {
    on.state[i] = slices(make, problem);
    for (const auto& each : i > 0 ? on.state[i] : Tensors()) each.abs_().clamp_min_(0.125);
  }
  for (std::size_t i = 0; i < on.weights.size(); ++i)
    on.steps.push_back(make.scalar(static_cast<double>(i)));
  return on;
}

Tensors updated(const UpdateOperands& on) {
  auto all = on.weights;
  for (const auto& more : {on.state[0], on.state[1], on.state[2], on.steps})
    all.insert(all.end(), more.begin(), more.end());
  return all;
}

Trial try_adamw(Operands& make, const Problem& problem) {
  return [on = update_operands(make, problem, problem.variant == 3 ? 3 : 2)](const Table& table) {
    table.adamw(on, {.lr = 0.1, .beta1 = 0.8, .beta2 = 0.95, .eps = 0.01, .weight_decay = 0.2});
    return updated(on);
  };
}

Trial try_sgd(Operands& make, const Problem& problem) {
  const bool is_plain = problem.variant == 1;
  return [on = update_operands(make, problem, is_plain ? 0 : 1),
          settings =
              SgdSettings{0.1, is_plain ? 0 : 0.9, 0.2, problem.variant == 3}](const Table& table) {
    table.sgd(on, settings);
    return updated(on);
  };
}

template <auto kEntry>
void copy(Table& to, const Table& from) {
  to.*kEntry = from.*kEntry;
}

// Results in half precision are rounded up to three times: a sum, the scale that follows from it,
// and the result. fp32's own errors, in sums of thousands and in fast exponentials, stay under 2e-6
// of a tensor's largest value.
bool is_close(const at::Tensor& actual, const at::Tensor& expected) {
  const auto dtype = actual.scalar_type();
  const double rounding = dtype == at::kBFloat16 ? 0x1p-8 : dtype == at::kHalf ? 0x1p-11 : 0x1p-24;
  const auto exact = expected.to(at::kDouble);
  const double least = dtype == at::kHalf ? 0x1p-24 : 0x1p-126;
  return actual.sizes() == exact.sizes() &&
         actual.to(at::kCPU, at::kDouble)
             .allclose(exact, 3 * rounding, least + (1e-5 * exact.abs().max().item<double>()));
}

}  // namespace

Trial Operation::trial(const Problem& problem, c10::Device device, at::ScalarType dtype) const {
  Operands operands(at::dtype(dtype).device(device), dtype, problem.offset);
  return make_trial(operands, problem);
}

void Operation::check(const Problem& problem, c10::Device device, at::ScalarType dtype) const {
  const c10::InferenceMode any_caller(false);
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Operands exact(at::kDouble, dtype, problem.offset);
  const auto expected = make_trial(exact, problem)(libtorch_table());
  const auto actual = trial(problem, device, dtype)(cuda_table());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (!expected[i].defined() || is_close(actual[i], expected[i])) continue;
    throw Error("it differs from libtorch in its result ", i, ", on ", problem.rows, " rows of ",
                problem.width, " in ", dtype, " (variant ", problem.variant, ", offset ",
                problem.offset, ")");
  }
}

void Operation::check(c10::Device device, at::ScalarType dtype) const {
  // The blocks of these kernels take several rows each only once they fill the GPU.
  const std::string_view own(name);
  const auto per_multiprocessor = own == "norm_backward" ? 4 : own.starts_with("qk_norm") ? 1 : 0;
  const auto many = std::max<std::int64_t>(
      5, (per_multiprocessor * cuda::Gpu::at(gpu_index(device)).multiprocessors()) + 1);
  for (const auto& problem : {Problem{3, 77, 1, 1}, Problem{5, 264, 3}, Problem{2, 8208, 2},
                              Problem{many, 2047, 0}, Problem{many, 4096, 0}})
    check(problem, device, dtype);
}

std::span<const Operation> operations() {
  static constexpr Operation kAll[] = {
      {"norm", true, copy<&Table::norm>, try_norm, 4, 4096},
      {"norm_backward", true, copy<&Table::norm_backward>, try_norm_backward, 5, 4096},
      {"swiglu", true, copy<&Table::swiglu>, try_gate<&Table::swiglu>, 3, 14336},
      {"swiglu_backward", true, copy<&Table::swiglu_backward>,
       try_gate_backward<&Table::swiglu_backward>, 6, 14336},
      {"geglu", true, copy<&Table::geglu>, try_gate<&Table::geglu>, 3, 14336},
      {"geglu_backward", true, copy<&Table::geglu_backward>,
       try_gate_backward<&Table::geglu_backward>, 6, 14336},
      {"rotary", true, copy<&Table::rotary>, try_rotary, 2, 6144},
      {"qk_norm", true, copy<&Table::qk_norm>, try_qk_norm, 2, 6144},
      {"qk_norm_backward", true, copy<&Table::qk_norm_backward>, try_qk_norm_backward, 3, 6144},
      {"cross_entropy", true, copy<&Table::cross_entropy>, try_cross_entropy, 2, 128256},
      {"squared_norm", false, copy<&Table::squared_norm>, try_squared_norm, 1, 16384},
      {"adamw", false, copy<&Table::adamw>, try_adamw, 7, 16384},
      {"sgd", false, copy<&Table::sgd>, try_sgd, 5, 16384}};
  return kAll;
}

}  // namespace tandem::detail::kernels
