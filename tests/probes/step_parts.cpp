// Times variants of one Llama's step in turns, inside one job, so that a change in the machine's
// load reaches them all. benchmarks/parts.py runs it, and says what the variants are.
#include <sys/resource.h>
#include <torch/utils.h>

#include <chrono>
#include <functional>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "device/memory_meter.h"
#include "engine/engine_state.h"
#include "matrix_products.h"
#include "probes.h"
#include "tandem/collectives.h"
#include "tandem/models/decoder.h"
#include "tandem/train/setup.h"

namespace step_parts {
namespace {

namespace models = tandem::models;
using Json = nlohmann::json;
using Kind = tandem::detail::Operation::Kind;
/// Runs once, and returns its figures.
using Variant = std::function<Json()>;

double page_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_minflt);
}

// The time runs until the last rank is done, and so are the gathers that it has begun ahead.
Json timed(tandem::World& world, const std::function<void()>& work) {
  const auto slowest = torch::zeros({2}, torch::kDouble);
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  const double faults = page_faults();
  work();
  world.state()->backend().drain();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  slowest[0] = time.count();
  slowest[1] = page_faults() - faults;
  tandem::all_reduce(world, slowest, tandem::ReduceOp::kMax);
  return {{"ms", slowest[0].item<double>()}, {"page_faults", slowest[1].item<double>()}};
}

class Training {
 public:
  Training(tandem::World& world, const models::DecoderConfig& config, const Json& settings)
      : world_(world),
        settings_(settings),
        engine_(world, {.max_grad_norm = 1,
                        .weight_buffers = settings.value("weight_buffers", 2),
                        .overlap = settings.value("overlap", true),
                        .share_buffers = settings.value("share_buffers", true)}),
        model_(build(config)),
        optimizer_(tandem::train::make_optimizer(engine_, 0.1)) {
    const std::int64_t sequences = settings.at("sequences");
    const std::int64_t length = settings.at("length");
    torch::manual_seed(world.rank());
    const auto rows = torch::randint(config.vocab_size, {sequences, length + 1});
    for (const auto& part : rows.chunk(settings.value("micro_batches", 1))) {
      batches_.push_back({part.slice(1, 0, -1).contiguous(), part.slice(1, 1).contiguous(),
                          torch::ones({part.size(0)})});
    }
    engine_.state().passes().executor().observe([this](const tandem::detail::Operation& operation) {
      const auto layout = [&] {
        return engine_.state().passes().executor().unit(operation.unit).layout();
      };
      if (operation.kind == Kind::kGather) moved_ += layout().bytes;
      if (operation.kind == Kind::kReduce || operation.kind == Kind::kReduceToShard)
        moved_ += 4 * layout().length;
    });
  }

  Json operator()() {
    std::optional<tandem::detail::MemoryMeter> meter;
    std::optional<tandem::StepStats> stats;
    if (settings_.value("memory", false)) meter.emplace(engine_.device());
    at::globalContext().setUserEnabledMkldnn(settings_.value("tiles", true));
    moved_ = 0;
    auto figures = timed(world_, [&] {
      if (settings_.value("by_layer", false)) {
        models::accumulate(engine_, model_, batches_);
      } else {
        for (const auto& batch : batches_) models::accumulate(engine_, model_, {batch});
      }
      if (!is_alone()) stats = engine_.step(optimizer_);
    });
    at::globalContext().setUserEnabledMkldnn(true);
    if (!stats) stats = engine_.step(optimizer_);
    if (meter) figures["activation_bytes"] = meter->take_peak();
    figures.update({{"waiting_ms", 1000 * stats->exposed_communication_seconds()},
                    {"moved_bytes", moved_},
                    {"loss", stats->loss()},
                    {"grad_norm", stats->grad_norm()}});
    return figures;
  }

 private:
  bool is_alone() const { return settings_.value("alone", false); }

  models::Decoder build(const models::DecoderConfig& config) {
    const auto layers =
        settings_.value("plain", false) ? models::Layers::kPlain : models::Layers::kFused;
    const auto recompute = settings_.value("recompute", false) ? config.num_hidden_layers : 0;
    if (!is_alone())
      return models::build_decoder(engine_, config, {.recompute = recompute, .layers = layers});
    // Without units, nothing is sent before the step.
    torch::manual_seed(0);
    models::Decoder model(config, engine_.device(), layers);
    engine_.attach(*model);
    return model;
  }

  tandem::World& world_;
  Json settings_;
  tandem::Engine engine_;
  models::Decoder model_;
  tandem::AdamW optimizer_;
  std::vector<models::MicroBatch> batches_;
  std::int64_t moved_ = 0;
};

Variant make_variant(tandem::World& world, const models::DecoderConfig& config,
                     const Json& settings) {
  if (!settings.contains("products")) {
    return
        [training = std::make_shared<Training>(world, config, settings)] { return (*training)(); };
  }
  const std::string library = settings.value("library", "tandem");
  const auto products = settings.at("products") == "large"
                            ? large_products()
                            : products_of_step(config, settings.at("sequences"),
                                               settings.at("length"), library == "onednn");
  return [&world, products, library] {
    double flops = 0;
    auto figures = timed(world, [&] { flops = multiply(products, library); });
    figures["flops"] = flops;
    return figures;
  };
}

}  // namespace

int run(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    if (argc != 2) throw tandem::Error("step-parts is run by benchmarks/compare and overlap");
    const auto request = Json::parse(argv[1]);
    tandem::World world(argc, argv,
                        {.device = tandem::DeviceKind::kCpu, .threads = request.at("threads")});
    const auto config = models::find_model(request.at("model")).config;
    std::vector<Variant> variants;
    for (const auto& settings : request.at("variants"))
      variants.push_back(make_variant(world, config, settings));

    std::vector<Json> figures(variants.size(), Json::array());
    for (const auto& variant : variants) variant();
    for (std::size_t round = 0; round < request.at("rounds"); ++round) {
      for (std::size_t turn = 0; turn < variants.size(); ++turn) {
        const auto which = (round + turn) % variants.size();
        figures[which].push_back(variants[which]());
      }
    }
    if (world.rank() == 0) std::cout << Json(figures) << '\n';
    return 0;
  });
}

}  // namespace step_parts
