#include "models/listed_operations.h"

#include <algorithm>
#include <cmath>

#include "io/text.h"

namespace tandem::models {
namespace {

namespace cost = detail::cost;
using cost::FusedCosts;
using cost::LibtorchCosts;
using cost::real;
using cost::Symbol;
using cost::Symbols;

template <auto kOperation>
Listed list_unary(ListEntry& /*entry*/, const Operands& in) {
  return {in.width(), [](const Symbols& x) { return kOperation(x[0]); }};
}

template <auto kOperation>
Listed list_binary(ListEntry& /*entry*/, const Operands& in) {
  if (in.widths[0] != in.widths[1])
    throw Error("its inputs' widths are ", detail::join(in.widths, " and "),
                "; they must be equal");
  return {in.width(), [](const Symbols& x) { return kOperation(x[0], x[1]); }};
}

template <typename Costs>
Listed list_embedding(ListEntry& entry, const Operands& /*in*/) {
  const auto width = entry.count("width");
  const auto weight = entry.matrix(entry.count("vocabulary"), width);
  weight.tape->mark_embedding(weight);
  return {width, [weight](const Symbols& x) { return Costs::embedding(weight, x[0], -1); }};
}

template <typename Costs, auto kLayer>
Listed list_linear(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs");
  return {outputs, [layer = (entry.*kLayer)(in.width(), outputs)](const Symbols& x) {
            return Costs::linear(x[0], layer);
          }};
}

template <typename Costs>
Listed list_rms_norm(ListEntry& entry, const Operands& in) {
  return {in.width(), [gain = entry.vector(in.width())](const Symbols& x) {
            return Costs::rms_norm(x[0], gain, 0);
          }};
}

Listed list_layer_norm(ListEntry& entry, const Operands& in) {
  const cost::Affine weights{entry.vector(in.width()), entry.vector(in.width())};
  return {in.width(),
          [weights](const Symbols& x) { return LibtorchCosts::layer_norm(x[0], weights); }};
}

Listed list_cross_entropy(ListEntry& /*entry*/, const Operands& /*in*/) {
  return {1, [](const Symbols& x) { return LibtorchCosts::cross_entropy(x[0]); }};
}

Listed list_norm_linear(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs");
  const auto gain = entry.vector(in.width());
  return {outputs, [gain, layer = entry.fused_layer(in.width(), outputs)](const Symbols& x) {
            return FusedCosts::add_norm_linear(x[0], {}, gain, 0, {layer})[1];
          }};
}

Listed list_swiglu(ListEntry& /*entry*/, const Operands& in) {
  return {in.half(), [](const Symbols& x) { return FusedCosts::swiglu(x[0]); }};
}

template <auto kOperation>
Listed list_gated_linear(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs");
  return {outputs, [layer = entry.fused_layer(in.half(), outputs)](const Symbols& x) {
            return kOperation(x[0], layer);
          }};
}

Listed list_attention(ListEntry& entry, const Operands& in) {
  const cost::AttentionShape shape{in.seq_len, entry.count("head_size"), entry.count("window", 0),
                                   entry.flag("causal", true)};
  const auto keys = in.widths[1];
  if (keys != in.widths[2] || keys % shape.head_size != 0 || in.width() % keys != 0) {
    throw Error("the widths of query, key and value are ", detail::join(in.widths, ", "),
                "; the last two must be equal, divide the first, and be whole heads of ",
                shape.head_size);
  }
  if (shape.window > 0 && !shape.causal) throw Error("a window needs causal attention");
  entry.note_heads(in.width() / shape.head_size);
  return {in.width(),
          [shape](const Symbols& x) { return cost::split_attention(x[0], x[1], x[2], shape); }};
}

Listed list_experts(ListEntry& entry, const Operands& in) {
  const auto layer = entry.experts(in.width());
  return {in.width(), [layer](const Symbols& x) {
            return cost::add_norm_experts(x[0], {}, {}, 0, layer).output;
          }};
}

template <auto kLoss>
Listed list_head(ListEntry& entry, const Operands& in) {
  const auto head = entry.layer(in.width(), entry.count("classes"));
  head.weight.tape->mark_embedding(head.weight);
  return {1, [head](const Symbols& x) { return kLoss(x[0], head, 0); }};
}

// The user's own figures, for one row in forward. Backward takes twice the work.
Listed list_custom(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs", in.width());
  const auto elements = std::llround(entry.amount("parameters"));
  const auto weight = elements > 0 ? entry.vector(elements) : Symbol();
  const cost::Work per_row{.flops = entry.amount("flops"), .traffic = entry.amount("bytes_moved")};
  const cost::Work launches{.launches = entry.amount("launches", 1)};
  return {outputs, [=, bytes_saved = entry.amount("bytes_saved")](const Symbols& inputs) {
            const auto& x = inputs[0];
            auto& tape = *x.tape;
            const auto work = (per_row * x.rows) + launches;
            const auto saved = tape.tensor(x.rows, bytes_saved, 1);
            auto y = tape.tensor(x.rows, real(outputs), tape.job().width);
            tape.add(work);
            tape.record({x, weight}, {&y},
                        [work, saved, weight, input = x.shape()](const Symbols&) {
                          saved.tape->add(work * 2);
                          return Symbols{input.needs_gradient() ? input.like() : Symbol(),
                                         weight.needs_gradient() ? weight.like() : Symbol()};
                        });
            return y;
          }};
}

}  // namespace

void check_keys(const Json& object, const std::set<std::string>& known) {
  if (!object.is_object()) throw Error("it is no JSON object");
  for (const auto& item : object.items()) {
    if (!known.contains(item.key()))
      throw Error(detail::excerpt(item.key()), " is no setting here; use ",
                  detail::quoted_list(known));
  }
}

double ListEntry::amount(const char* key, double fallback) {
  const Json* value = find_field(asked(key), key);
  if (value == nullptr) return fallback;
  if (!value->is_number() || *value < 0 || *value > cost::kMostParameters)
    throw Error(key, " is ", dump_json(*value), "; use a number from 0 to ", cost::kMostParameters);
  return value->get<double>();
}

std::vector<std::string> ListEntry::names(const char* key) {
  const Json* value = find_field(asked(key), key);
  if (value == nullptr) return {};
  const Json list = value->is_array() ? *value : Json::array({*value});
  if (!std::all_of(list.begin(), list.end(), [](const Json& each) { return each.is_string(); }))
    throw Error(key, " is ", dump_json(*value), "; use a name in quotes");
  return list.get<std::vector<std::string>>();
}

Symbol ListEntry::matrix(std::int64_t rows, std::int64_t columns) {
  const auto name = names("weight");
  const bool frozen = is_frozen();
  if (name.empty()) return tape_.parameter(rows, columns, frozen);
  if (shared_weights_ == nullptr) throw Error("only the root's weights can be tied");
  auto& weight = (*shared_weights_)[name[0]];
  if (!weight.defined()) weight = tape_.parameter(rows, columns, frozen);
  if (weight.rows != real(rows) || weight.columns != real(columns)) {
    throw Error("the weight ", detail::excerpt(name[0]), " is ", weight.rows, " x ", weight.columns,
                ", but here it would be ", rows, " x ", columns);
  }
  if (weight.needs_gradient() == frozen)
    throw Error("the weight ", detail::excerpt(name[0]), " is frozen in only one of its uses");
  return weight;
}

cost::Affine ListEntry::layer(std::int64_t inputs, std::int64_t outputs) {
  const auto rank = count("lora_rank", 0);
  cost::Affine made{matrix(outputs, inputs), flag("bias", false) ? vector(outputs) : Symbol()};
  if (rank == 0) return made;
  made.lora_a = tape_.parameter(rank, inputs);
  made.lora_b = tape_.parameter(outputs, rank);
  return made;
}

cost::Affine ListEntry::fused_layer(std::int64_t inputs, std::int64_t outputs) {
  auto made = layer(inputs, outputs);
  if (flag("fp8", true)) tape_.allow_fp8({made.weight});
  return made;
}

cost::ExpertLayer ListEntry::experts(std::int64_t width) {
  const auto all = count("experts");
  const auto top_k = count("top_k");
  const auto inner = count("inner_width");
  if (all > cost::kMostExperts || top_k > all) {
    throw Error("top_k is ", top_k, " of ", all, " experts; use up to ", cost::kMostExperts,
                " experts, and no larger top_k");
  }
  const bool frozen = is_frozen();
  const cost::ExpertLayer layer{tape_.parameter(all, width, frozen),
                                tape_.experts(all, top_k, 2 * inner, width, frozen),
                                tape_.experts(all, top_k, width, inner, frozen), top_k};
  tape_.mark_joined(layer.gate_up, {inner, inner});
  return layer;
}

const std::map<std::string, ListedKind>& listed_kinds() {
  static const std::map<std::string, ListedKind> kKinds = {
      {"add", {2, list_binary<LibtorchCosts::add>}},
      {"cross_entropy", {1, list_cross_entropy}},
      {"custom", {1, list_custom}},
      {"embedding", {1, list_embedding<LibtorchCosts>}},
      {"gelu", {1, list_unary<LibtorchCosts::silu>}},
      {"layer_norm", {1, list_layer_norm}},
      {"linear", {1, list_linear<LibtorchCosts, &ListEntry::layer>}},
      {"multiply", {2, list_binary<LibtorchCosts::multiply>}},
      {"relu", {1, list_unary<LibtorchCosts::relu>}},
      {"rms_norm", {1, list_rms_norm<LibtorchCosts>}},
      {"silu", {1, list_unary<LibtorchCosts::silu>}},
      {"nn::DeferredLoss", {1, list_head<FusedCosts::deferred_cross_entropy>}},
      {"nn::attention", {3, list_attention}},
      {"nn::embedding", {1, list_embedding<FusedCosts>}},
      {"nn::experts", {1, list_experts}},
      {"nn::geglu_linear", {1, list_gated_linear<FusedCosts::geglu_linear>}},
      {"nn::linear", {1, list_linear<FusedCosts, &ListEntry::fused_layer>}},
      {"nn::linear_cross_entropy", {1, list_head<FusedCosts::linear_cross_entropy>}},
      {"nn::norm_linear", {1, list_norm_linear}},
      {"nn::rms_norm", {1, list_rms_norm<FusedCosts>}},
      {"nn::rotary", {1, list_unary<FusedCosts::rotary>}},
      {"nn::swiglu", {1, list_swiglu}},
      {"nn::swiglu_linear", {1, list_gated_linear<FusedCosts::swiglu_linear>}}};
  return kKinds;
}

}  // namespace tandem::models
