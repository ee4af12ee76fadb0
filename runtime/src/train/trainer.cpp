#include "tandem/train/trainer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <exception>

#include "tandem/planning.h"
#include "train/run.h"
#include "train/split_loss.h"

namespace tandem::train {
namespace {

class ExplainedOutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace

/// Adds loss functions and the program's metrics to the loop.
class Trainer::State : public detail::TrainingRun {
 public:
  using LossFunction = std::function<Loss(const std::vector<Batch>&)>;
  using TrainingRun::TrainingRun;

  /// Passes the summed loss of each micro-batch to `use`, or by layer that of all together.
  void for_each_loss(Step& step, const LossFunction& loss, const std::function<void(Loss)>& use) {
    const auto group = flags().accumulate_by == "layer" ? step.size() : 1;
    std::vector<Batch> together;
    for (const auto& batch : step) {
      together.push_back(batch);
      if (std::ssize(together) == group) use(summed_loss(loss, std::exchange(together, {})));
    }
  }

  Meter& meter_for(const std::string& key) {
    if (key == "loss" && sample_weights.defined())
      throw Error("[Trainer] 'loss' is the Trainer's own metric; give yours another name");
    return meter();
  }

  /// `summed`, over the samples that the loss function is working on.
  Loss sum_over_batches(Loss loss) const {
    return summed(detail::without_split_padding(std::move(loss), *batches_), sample_weights);
  }

  /// Of those samples; undefined outside that function.
  at::Tensor sample_weights;
  std::int64_t units = 0;

 private:
  Loss summed_loss(const LossFunction& loss, const std::vector<Batch>& batches) {
    std::vector<at::Tensor> weights;
    weights.reserve(batches.size());
    for (const auto& batch : batches) weights.push_back(batch.weights());
    sample_weights = weights.size() == 1 ? weights.front() : at::cat(weights);
    batches_ = &batches;
    const auto leave = c10::make_scope_exit([this] {
      sample_weights.reset();
      batches_ = nullptr;
    });
    return sum_over_batches(loss(batches));
  }

  const std::vector<Batch>* batches_ = nullptr;
};

Trainer::Trainer(World& world, const Flags& flags, const Data& data, TrainerOptions options)
    : state_(std::make_unique<State>(world, flags, data, std::move(options))) {}

Trainer::~Trainer() = default;

UnitOptions Trainer::next_unit() { return {.recompute = state_->units++ < flags().recompute}; }

void Trainer::rethrow_explained() {
  try {
    throw;
  } catch (const ExplainedOutOfMemory&) {  // by a call of `build` inside this one
    throw;
  } catch (...) {
    const auto text = explain_out_of_memory(std::current_exception(), state_->world(),
                                            state_->settings(), &engine());
    if (text) throw ExplainedOutOfMemory(*text);
    throw;
  }
}

int Trainer::fit(torch::nn::Module& model, const std::function<Loss(const Batch&)>& loss,
                 const Callbacks& callbacks) {
  if (flags().accumulate_by != "batch") {
    throw Error("--accumulate-by is '", flags().accumulate_by,
                "', but Trainer::fit runs one micro-batch at a time; use Trainer::fit_by_layer");
  }
  return fit_by_layer(
      model, [&](const std::vector<Batch>& batches) { return loss(batches.front()); }, callbacks);
}

int Trainer::fit_by_layer(torch::nn::Module& model,
                          const std::function<Loss(const std::vector<Batch>&)>& loss,
                          const Callbacks& callbacks) {
  const auto backward = [&](Loss sum) {
    if (sum.deferred) {
      sum.deferred->backward(engine(), sum.weight);
    } else {
      engine().backward(sum.value, sum.weight);
    }
  };
  // The loss is to be the first metric, but the loss function records its own before it returns.
  const auto mean_loss = [&](DataLoader& loader) {
    auto& meter = state_->meter();
    const auto zero = at::scalar_tensor(0);
    meter.add_mean("loss", zero, zero);
    for (auto& each : loader) {
      state_->for_each_loss(each, loss, [&](const Loss& sum) {
        meter.add_mean("loss", sum.deferred ? sum.deferred->value() : sum.value, sum.weight);
      });
    }
    return Metrics();
  };
  auto with_validation = callbacks;
  if (!callbacks.validate) with_validation.validate = mean_loss;
  return fit_manually(
      model, [&](Step& each) { state_->for_each_loss(each, loss, backward); }, with_validation);
}

int Trainer::fit_manually(torch::nn::Module& model, const std::function<void(Step&)>& accumulate,
                          const Callbacks& callbacks) {
  return build([&] { return state_->fit(model, {accumulate, callbacks}); });
}

void Trainer::record(const std::string& key, const at::Tensor& values, const at::Tensor& weights) {
  if (!values.defined()) throw Error("[Trainer] the metric '", key, "' is undefined");
  if (values.dim() == 0)
    return state_->meter_for(key).add_mean(key, values,
                                           weights.defined() ? weights : at::scalar_tensor(1));
  if (!state_->sample_weights.defined()) {
    throw Error("[Trainer] the metric '", key, "' has shape ", values.sizes(),
                " outside a loss function; record a sum and its weight");
  }
  auto& meter = state_->meter_for(key);
  try {
    const auto sum = state_->sum_over_batches({values.detach(), weights});
    meter.add_mean(key, sum.value, sum.weight);
  } catch (const Error& error) {
    throw Error("[Trainer] the metric '", key, "': ", error.what());
  }
}

void Trainer::record(const std::string& key, double value) {
  record(key, at::scalar_tensor(value, at::kDouble));
}

void Trainer::record_count(const std::string& key, const at::Tensor& count) {
  state_->meter_for(key).add_count(key, count);
}

void Trainer::evaluate(const std::function<void()>& function) { state_->evaluate(function); }
void Trainer::stop() { state_->stop(); }
Engine& Trainer::engine() { return state_->engine(); }
const Flags& Trainer::flags() const { return state_->flags(); }
std::int64_t Trainer::step() const { return state_->step(); }
void Trainer::say(const std::string& line) { state_->report().say(line); }

}  // namespace tandem::train
