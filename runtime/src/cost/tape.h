#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cost/workload.h"

// Runs a model on tensors that have sizes and lifetimes but no values, with autograd and the
// engine's units, and adds up what its operations state.
namespace tandem::detail::cost {

class Tape;

/// A tensor without values. Its memory counts until the last copy of it is gone.
struct Symbol {
  /// Null if it is undefined.
  Tape* tape = nullptr;
  double rows = 0;
  double columns = 0;
  /// Bytes per element.
  double width = 0;
  /// Which part of the `Footprint` it counts in.
  bool is_logits = false;
  /// Autograd adds to a gradient in place only if that is no view.
  bool is_view = false;
  /// Where its gradient is collected, if it needs one.
  std::int64_t slot = -1;
  /// Its number, if it is a parameter. Those have no memory here, since the engine holds them.
  int parameter = -1;
  std::shared_ptr<void> memory;
  /// Whether the kernel that wrote it has found its largest magnitude. A sum of gradients has none.
  bool has_amax = false;

  bool defined() const { return tape != nullptr; }
  bool needs_gradient() const { return slot >= 0; }
  double elements() const { return rows * columns; }
  double bytes() const { return elements() * width; }
  /// The same memory, outside autograd.
  Symbol detached() const;
  /// All but the memory, for a backward that does not save this tensor.
  Symbol shape() const;
  /// The same tensor, in rows of `count` columns.
  Symbol reshaped(double count) const;
  /// A new tensor like this one, or with other columns, or with another width.
  Symbol like() const;
  Symbol with_columns(double count) const;
  Symbol with_width(double bytes_per_element) const;
};

using Symbols = std::vector<Symbol>;

/// One of libtorch's elementwise kernels on operands that are strided, broadcast or widened. It
/// works out each element's address apart, which takes longer than moving the bytes.
Work strided_kernel(double elements);

class Tape {
 public:
  enum class Mode : std::uint8_t { kTraining, kRecomputed, kInference };
  /// From the gradients of a node's outputs, some of which may be undefined, to those of its
  /// inputs. What it captures is what the operation saves.
  using Backward = std::function<Symbols(const Symbols& gradients)>;
  using Forward = std::function<Symbol(const Symbol&)>;

  Tape(const Job& job, bool cuda, Mode mode, int micro_batches);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  const Job& job() const { return job_; }
  bool is_cuda() const { return cuda_; }
  /// Whether it computes in half precision on the CPU, whose kernels mix no dtypes but by copies.
  bool is_half_on_cpu() const { return !cuda_ && job_.width < kFloat; }
  /// Whether operations save anything for a backward.
  bool is_recording() const { return is_recording_; }
  /// How many micro-batches the model is to run, layer by layer.
  int micro_batches() const { return micro_batches_; }

  // For a model.
  /// Of the root, or of the unit that is being built. `is_frozen` stands for `tandem::freeze`.
  Symbol parameter(std::int64_t rows, std::int64_t columns, bool is_frozen = false);
  /// `count` such matrices in one parameter, as `tandem::mark_experts` has it, of which a token
  /// goes to `chosen`. The result has the rows of this rank's experts.
  Symbol experts(std::int64_t count, std::int64_t chosen, std::int64_t rows, std::int64_t columns,
                 bool is_frozen = false);
  /// As the calls of tandem/matrices.h. Muon takes any other trained matrix of a unit whole.
  void mark_joined(const Symbol& weight, const std::vector<std::int64_t>& rows);
  void mark_embedding(const Symbol& weight);
  /// Tells of an attention layer's query heads.
  void note_heads(std::int64_t heads);
  /// What `Model` has under these names, by the layers so far.
  std::int64_t experts() const { return std::max<std::int64_t>(common_experts_, 1); }
  std::int64_t heads() const { return std::max<std::int64_t>(common_heads_, 1); }
  /// Makes a unit of the parameters that `build` asks for. Units are numbered from 0.
  void add_unit(const std::function<void()>& build, bool is_recomputable = true);
  /// As `tandem::allow_fp8`: for weights of [outputs, inputs] that are joined in this order. Once
  /// for each, and it does nothing outside a unit or without `Job::fp8`.
  void allow_fp8(const Symbols& joined);
  /// `forward` may be kept and run again in backward.
  Symbol call_unit(int unit, const Symbol& x, const Forward& forward);
  /// Follows the last call of a unit.
  void begin_head();
  /// Runs backward from `losses`, unless this is inference. Nothing counts after it.
  void finish(const Symbols& losses);

  // For an operation.
  Symbol tensor(double rows, double columns, double width, bool is_logits = false);
  /// Bytes that are freed again at once.
  void borrow(double bytes, bool is_logits = false);
  void add(const Work& work);
  /// Runs `body` once, and charges its work `times`. That must hold no all-to-all.
  void repeat(double times, const std::function<void()>& body);
  /// Makes `outputs` the results of one autograd node, if any input needs a gradient.
  void record(const Symbols& inputs, const std::vector<Symbol*>& outputs, Backward backward);
  /// Notes a write to a weight's range of the gradient buffer. Says whether it has to add.
  bool write_gradient(const Symbol& weight);
  /// Whether the engine holds the weight in FP8.
  bool is_in_fp8(const Symbol& weight) const;

  /// After `finish`: fills in the weights, and the passes of this tape's mode.
  void describe(Workload& workload) const;

 private:
  struct Node {
    Symbols inputs;
    std::vector<std::int64_t> outputs;
    Backward backward;
    /// For a gate: the pass that backward goes on in.
    Pass* opens = nullptr;
  };
  struct ParameterState {
    /// -1 for the root.
    int unit;
    /// In its `Weights::counts`, or if it is frozen in `stored_frozen`.
    std::size_t index;
    bool is_written;
    bool is_in_fp8 = false;
    /// Autograd holds a root parameter's gradient back until all its uses have added theirs.
    int uses = 0;
  };
  struct UnitCall {
    int unit;
    Passes passes;
    bool has_backward = false;
  };

  Weights& weights_in_making();
  void hold(double bytes, bool is_logits);
  void add_node(const Symbols& inputs, const std::vector<Symbol*>& outputs, Backward backward);
  Symbol recompute(const Symbol& x, const Forward& forward, const Symbol& gradient);
  /// Runs and removes all nodes but the first `kept`.
  void run_backward(std::size_t kept);
  Symbol take_gradient(std::int64_t slot);
  void accumulate(const Symbol& input, Symbol gradient);
  void deliver(const Symbol& weight);

  Job job_;
  bool cuda_;
  Mode mode_;
  int micro_batches_;
  bool is_recording_;
  bool is_building_unit_ = false;
  double parameter_count_ = 0;
  std::int64_t common_experts_ = 0;
  std::int64_t common_heads_ = 0;
  Weights early_root_;
  Weights late_root_;
  std::vector<Weights> units_;
  std::vector<ParameterState> parameters_;
  Fp8Counts fp8_layers_;

  Passes before_;
  std::deque<UnitCall> calls_;
  Passes after_;
  Pass uncounted_;
  Pass* pass_ = &before_.forward;

  // These hold symbols, which report to the passes as they go, so they are destroyed first.
  std::int64_t slots_ = 0;
  std::vector<Node> nodes_;
  std::map<std::int64_t, Symbol> gradients_;
};

/// What a model costs in `job`. `run` builds it on the tape, runs it and calls `finish`.
Workload trace_workload(const Job& job, bool cuda, const std::function<void(Tape&)>& run);

}  // namespace tandem::detail::cost
