#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "support/job.h"
#include "support/net.h"
#include "support/plain_muon.h"
#include "tandem/muon.h"

namespace tandem::test {

struct MuonParameter {
  enum class Mark : std::uint8_t { kNone, kExperts, kEmbedding, kFrozen };

  std::string name;
  std::vector<std::int64_t> shape;
  /// Of the matrices that Muon should find in it. More than one are marked as joined.
  std::vector<std::int64_t> rows;
  Mark mark = Mark::kNone;
};
/// Each unit's parameters, and last the root's.
using MuonModel = std::vector<std::vector<MuonParameter>>;

/// Two blocks with one of everything, a unit too small to reach a second rank, and a root.
MuonModel mixed_model();

constexpr MuonOptions kMuonOptions{.lr = 0.1, .weight_decay = 0.3, .momentum = 0.8};

struct MuonStep {
  /// The gradient's size. With a power of two, the sums over ranks are exact.
  double size = 1;
  int micro_batches = 1;
  /// Parameters of these names take no part, or get zeros.
  std::set<std::string> unused;
  std::set<std::string> zero;
};

/// A model whose loss is linear in its parameters, so that its gradients are known: the same random
/// ones of full rank on any number of ranks. Beside it `PlainMuon` updates whole copies.
class MuonRun {
 public:
  explicit MuonRun(const EngineOptions& options = {}, const MuonOptions& muon = kMuonOptions,
                   MuonModel model = mixed_model());

  /// Runs the engine's part of a step up to `Engine::step`.
  void backward(const MuonStep& step = {});
  StepStats step(const MuonStep& step = {});
  /// Three steps of very different sizes, which the reference takes too.
  void train(MuonStep step = {});
  void step_reference(const MuonStep& step = {});
  /// Each matrix, and each other parameter, may differ by this fraction of how far it has moved.
  void expect_as_reference(double tolerance = 0.05);

  /// Whole, on the host.
  Tensor weight(const std::string& name);
  Tensors weights();
  /// Copies of this rank's part of the optimizer's state.
  Tensors state() const;

  Engine engine;
  std::shared_ptr<Net> net;
  std::unique_ptr<Muon> optimizer;
  /// Seeds the gradients.
  std::int64_t steps = 0;

 private:
  const MuonParameter& declared(const std::string& name) const;
  Tensor gradient(const MuonParameter& parameter, const std::string& name, int part) const;
  Tensor loss_of(LayerImpl& layer, std::size_t unit) const;

  MuonModel model_;
  MuonStep step_;
  int micro_batch_ = 0;
  std::map<std::string, Tensor> start_;
  std::map<std::string, Tensor> masters_;
  std::unique_ptr<PlainMuon> reference_;
};

}  // namespace tandem::test
