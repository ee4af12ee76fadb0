// Every public call, as a user's program makes it. It is compiled and linked, but never run.
// test_public_calls.py compares its symbols with the headers.
#include <tandem/tandem.h>
#include <tandem/vision.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include <iostream>

namespace {

using torch::nn::Linear;
using torch::nn::LinearImpl;
using DatasetPointer = std::shared_ptr<const tandem::Dataset>;

template <typename... Results>
void use(const Results&... /*results*/) {}

struct OwnDataset : tandem::Dataset {
  std::int64_t size() const override { return 1; }
  std::vector<tandem::Field> fields() const override { return {{"x", {4}, at::kFloat, 0}}; }
  void read(std::int64_t /*index*/, const tandem::Sample& sample) const override {
    sample.set_length("x", 2);
    use(sample["x"], sample.values<float>("x"), sample.length("x"), sample.seed());
  }
};

struct OwnOptimizer : tandem::ElementwiseOptimizer {
  explicit OwnOptimizer(std::vector<at::Tensor> slices)
      : ElementwiseOptimizer({.algorithm = "Signum", .state = {"momentum"}}, {std::move(slices)},
                             std::make_unique<torch::optim::SGDOptions>(1e-4)) {}
  void update_slice(const tandem::OptimizerSlice& slice,
                    const torch::optim::OptimizerOptions& options, std::int64_t /*step*/) override {
    slice.weights.sub_(slice.state[0].lerp_(slice.gradient, 0.1).sign(), options.get_lr());
  }
};

void call_log() {
  tandem::log::set_level(tandem::log::Level::kDebug);
  tandem::log::debug("text");
  tandem::log::info("text");
  tandem::log::warning("text");
  tandem::log::error(tandem::Error("step ", 1).what());
}

void call_world(tandem::World& world) {
  const tandem::World part(MPI_COMM_SELF, {.threads = 1});
  use(world.rank(), world.size(), world.local_rank(), world.local_size(), world.threads());
  use(world.device_kind(), world.device_index(), world.device_name(), world.has_fast_bf16());
  use(tandem::device(world), tandem::peak_flops(world, at::kBFloat16));
  const tandem::Timestamp now(world);
  use(now.seconds_since(now), tandem::max_over_ranks(world, {1}));
  world.barrier();
  tandem::all_reduce(world, at::ones(1), tandem::ReduceOp::kMax);
  tandem::broadcast(world, at::ones(1));

  tandem::Trace trace(world);
  tandem::Trace::check_path("all.json");
  trace.write("all.json");
  const std::filesystem::path own = "own.json";
  const tandem::DiskCall call("write", own);
  trace.write_own(own);
}

void call_model(tandem::World& world, tandem::Engine& engine) {
  torch::nn::Module model;
  tandem::Sharded<Linear> unit;
  unit = model.register_module("held", engine.shard(Linear(1, 1), {.recompute = true}));
  model.register_module("shared", engine.shard(std::make_shared<LinearImpl>(1, 1)));
  engine.attach(model);
  engine.backward(unit(at::ones(1)), 2.0);
  engine.backward(unit->forward(at::ones(1)) + (*unit).forward(at::ones(1)), at::ones(1));
  engine.finish_gradients();
  engine.edit(model, [] {});
  engine.edit(model, [](const std::string& /*name*/, at::Tensor& weight) { weight.zero_(); });
  engine.edit(unit, [] {});
  engine.edit_slices([] {});
  use(engine.compute_dtype(), engine.device(), engine.memory(), engine.kernels(),
      engine.is_attached());
  use(engine.options(), engine.fp8_layers());

  const auto report = tandem::verify(
      world, [](tandem::Engine& /*engine*/) { return Linear(1, 1); },
      [](Linear& net) { return net(at::ones(1)); });
  if (!report) std::cerr << report.message << '\n';
}

void call_layers(tandem::Engine& engine) {
  namespace nn = tandem::nn;
  const auto x = at::ones(1);
  const nn::Affine layer = {.weight = x, .bias = x};
  use(nn::linear(x, x), nn::joined_linear(x, {layer, layer}), nn::embedding(x, x));
  use(nn::rms_norm(x, x, 1e-6), nn::norm_linear(x, x, 1e-6, {layer}));
  use(nn::add_norm_linear(x, x, x, 1e-6, {layer}), nn::attention(x, x, x, {.window = 1}));
  use(nn::swiglu(x), nn::swiglu_linear(x, x), nn::rotary(x, x, x), nn::rotary_heads(x, x, x, 1));
  use(nn::Linear(1, 1)(x), nn::Embedding(1, 1)(x), nn::RMSNorm(1)(x), nn::SwiGLU(1, 1)(x));
  const nn::Linear marked(torch::nn::LinearOptions(1, 1));
  tandem::allow_fp8({marked->weight});
  use(tandem::allows_fp8(marked->weight));
  tandem::forbid_fp8(marked->weight);
  tandem::forbid_fp8(*marked);

  std::vector<at::Tensor> states = {x, x};
  nn::by_layer(std::vector{nn::RMSNorm(1)}, states,
               [](nn::RMSNorm& norm, at::Tensor& state) { state = norm(state); });
  nn::DeferredLoss loss;
  loss.add(nn::linear_cross_entropy(x, layer, x, {.chunk_tokens = 1}).sum());
  loss.add_cross_entropy(x, layer, x);
  use(loss.value(), loss.backward(engine), loss.backward(engine, x));
}

void call_optimizers(tandem::Engine& engine) {
  const std::vector<torch::optim::OptimizerParamGroup> groups = {engine.parameters()};
  tandem::AdamW adamw(engine.parameters(), {.lr = 1});
  tandem::AdamW grouped_adamw(groups);
  adamw.add_group(engine.parameters(), {.weight_decay = 0});
  tandem::SGD sgd(engine.parameters(), {.momentum = 0.9});
  tandem::SGD grouped_sgd(groups);
  sgd.add_group(engine.parameters(), {.lr = 1});

  OwnOptimizer own(engine.parameters());
  use(own.schema(), own.needs_state("momentum", own.defaults()));

  engine.step({&grouped_adamw, &grouped_sgd, &own});
  const tandem::StepStats stats = engine.step(adamw, sgd);
  use(stats.loss(), stats.weight(), stats.grad_norm(), stats.skipped(), stats.loss_scale());
  use(stats.exposed_communication_seconds(), stats.skipped_on_device());
}

void call_loader(tandem::World& world, const DatasetPointer& dataset) {
  tandem::DataLoader sharing(world, dataset, {.global_batch = 1});
  tandem::DataLoader loader(std::move(sharing));
  loader = tandem::DataLoader(world, *dataset, {.last_batch = tandem::LastBatch::kFill});
  loader = tandem::DataLoader(world, OwnDataset(), {.shuffle = false});
  loader.seek(loader.position());
  for (auto& step : loader) {
    for (auto& batch : step) {
      batch.set("y", batch["x"]);
      use(batch.lengths("x"), batch.size(), batch.weights(), step.epoch(), step.size());
    }
  }
  use(loader.wait_seconds(), loader.skipped());
}

void call_datasets(const DatasetPointer& dataset) {
  const auto fields = dataset->fields();
  dataset->read(0, tandem::Sample(fields, {at::empty(4)}, 0));
  use(dataset->data_files(), tandem::Subset(dataset, {0}),
      tandem::Subset::with_labels(dataset, {0}));
  use(tandem::Mixture({dataset, dataset}, {1, 2}));

  const tandem::TokenDataset tokens("tokens", {.seq_len = 8});
  use(tokens.validation(), tokens.split(0.1), tokens.is_text());
  const tandem::ChatDataset chats("chats", {.seq_len = 8});
  use(tandem::ChatDataset::is_at("chats"), chats.split(0.1), chats.overlong(), chats.validation());

  tandem::TarDataset::write_indexes("*.tar");
  const tandem::TarSample stored = tandem::TarDataset("*.tar").members(0);
  use(stored.shard(), stored.key(), stored.members(), stored.find("txt"), stored["txt"]);
}

void call_checkpoints(tandem::World& world, tandem::Engine& engine) {
  tandem::SGD optimizer(engine.parameters());
  torch::optim::StepLR scheduler(optimizer, 1);
  tandem::DataLoader loader(world, OwnDataset(), {});
  std::int64_t count = 0;
  double best = 0;
  std::string note;
  const auto parameter = engine.named_parameters().front();

  tandem::Checkpoints checkpoints(world, "run", {.keep = 1});
  checkpoints.track("model", engine);
  checkpoints.track("optimizer", optimizer);
  checkpoints.track("scheduler", scheduler);
  checkpoints.track("data", loader);
  checkpoints.track("count", count);
  checkpoints.track("best", best);
  checkpoints.track("note", note);
  checkpoints.track("tensor", at::ones(1));
  checkpoints.track("average", parameter.slice.clone(), parameter);
  checkpoints.save(checkpoints.resume({.allow_changes = true}).value_or(0));
  checkpoints.wait();
  use(checkpoints.stop_requested(), checkpoints.rolled_back(), checkpoints.resumed_files());

  tandem::check_weights(engine);
  tandem::prepare_export(world, "export");
  tandem::export_weights(engine, "export", {.dtype = at::kHalf});
  tandem::import_weights(engine, "export");
}

void call_vision(const tandem::World& world) {
  namespace vision = tandem::vision;
  const std::vector<vision::Transform> transforms = {vision::Resize{8}, vision::CenterCrop{{4, 6}}};
  const vision::ImageDataset images("images", {.split = vision::image_splits("images").front()});
  use(images.format(), images.classes(), images.with(transforms), images.split(0.1));
  use(vision::default_workers(world), images.shares_files_with(images));
  vision::load_image("image.png", transforms, 0, at::empty({3, 4, 6}));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1) return tandem::run(argc, argv, std::chrono::minutes(1), [] { return 0; });
  return tandem::run(argc, argv, [&] {
    tandem::World world(argc, argv);
    tandem::Engine engine(world, {.weight_buffers = tandem::kAllUnits, .register_buffers = true});
    const auto dataset = std::make_shared<OwnDataset>();
    call_log();
    call_world(world);
    call_model(world, engine);
    call_layers(engine);
    call_optimizers(engine);
    call_loader(world, dataset);
    call_datasets(dataset);
    call_checkpoints(world, engine);
    call_vision(world);
    return 0;
  });
}
