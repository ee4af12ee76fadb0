// A small training job in which the last rank commits the fault that is named on the command line.
// The end-to-end tests check how the job ends.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <optional>
#include <thread>

#include "device/all_to_all.h"
#include "support/numbers.h"
#include "tandem/tandem.h"

namespace tandem::test {
namespace {

World* the_world = nullptr;
std::atomic<int> signal_at_next_send = 0;

class Job {
 public:
  Job(World& world, std::string fault)
      : fault_(std::move(fault)), engine_(world), net_(&engine_, false, torch::kFloat) {
    net_.fill(2);
    net_.push(dense_layer(
        [this](LayerImpl& self, const Tensors& in) { return Tensors{third_layer(self, in[0])}; }));
    net_.fill(5);
    if (fault_ == "order-and-size") net_.push(widened(dense_layer()));
    engine_.attach(net_);
    if (fault_.starts_with("pairs")) pairs_.emplace(world, 2);
  }

  void train() {
    AdamW optimizer(engine_.parameters());
    Numbers dataset(600, fault_.starts_with("loader") ? 17 : -1);
    if (fault_ == "loader-stall")
      dataset.on_bad_sample = [] { std::this_thread::sleep_for(std::chrono::hours(1)); };
    DataLoader loader(world(), dataset,
                      {.global_batch = pairs_ ? 8 : 6, .shuffle = false, .steps = 5});
    for (auto& step : loader) {
      ++step_;
      if (strikes("return")) return;
      if (strikes("lone-collective")) all_reduce(world(), torch::ones({1}));
      if (step_ == 3 && fault_ == "other-engine") call_one_of_two_teachers();
      if (strikes("unfreeze")) net_["layer1.bias"].set_requires_grad(false);
      for (auto& batch : step) engine_.backward(score(net_.through(batch["row"], order())));
      engine_.step(optimizer);
      if (world().rank() == 0) std::cout << "updated " << step_ << '\n' << std::flush;
    }
    if (fault_ == "lone-edit" && world().rank() == 0) engine_.edit(net_, [] {});
  }

 private:
  static void call_one_of_two_teachers() {
    Engine engines[] = {Engine(world()), Engine(world())};
    std::vector<std::shared_ptr<Net>> teachers;
    for (auto& engine : engines) {
      teachers.push_back(std::make_shared<Net>(&engine, false, torch::kFloat));
      teachers.back()->fill(5);
      engine.attach(*teachers.back());
    }
    const auto& teacher = *teachers[is_last_rank() ? 1 : 0];
    teacher.through(teacher.input());
  }

  static Layer widened(Layer layer) {
    layer->add("padding", {100'000});
    return layer;
  }

  bool strikes(const char* fault) const { return fault_ == fault && step_ == 3 && is_last_rank(); }

  std::vector<int> order() const {
    if (step_ < 3 || !fault_.starts_with("order")) return {};
    if (fault_ == "order")
      return is_last_rank() ? std::vector{0, 1, 3, 4} : std::vector{0, 2, 3, 4};
    return is_last_rank() ? std::vector{0, 5, 3, 4} : std::vector{0, 4, 3, 4};
  }

  Tensor third_layer(LayerImpl& self, const Tensor& x) const {
    if (strikes("forward")) throw std::runtime_error("the first cause");
    if (strikes("kill")) kill(getpid(), SIGKILL);
    if (strikes("stop")) kill(getpid(), SIGSTOP);
    if (strikes("sleep")) std::this_thread::sleep_for(std::chrono::hours(1));
    if (strikes("pause")) std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    const auto y = dense(self, pairs_ ? exchange_in_pairs(x) : x);
    if (strikes("backward"))
      y.register_hook([](const Tensor&) { throw std::runtime_error("the first cause"); });
    return y * 1;
  }

  // The communication stream comes to this just before the all-to-all that is issued next.
  void plant_in_all_to_all(const std::string& pass) const {
    int signal = 0;
    if (strikes(("pairs-kill-" + pass).c_str())) signal = SIGKILL;
    if (strikes(("pairs-stop-" + pass).c_str())) signal = SIGSTOP;
    if (fault_ == "pairs-stop-both-" + pass && step_ == 3 && pairs_ && pairs_->member(0) > 0)
      signal = SIGSTOP;
    auto& backend = world().state()->backend();
    backend.call(backend.communication_stream(), [signal] { signal_at_next_send = signal; });
  }

  Tensor exchange_in_pairs(const Tensor& x) const {
    const auto exchange = [&] {
      if (fault_ == "pairs-skip-public") return all_to_all(*pairs_, x.repeat({2, 1}));
      return detail::unchecked_all_to_all(*pairs_, "the pair's rows", x.repeat({2, 1}));
    };
    plant_in_all_to_all("forward");
    auto result = exchange();
    result.register_hook([this](const Tensor&) { plant_in_all_to_all("backward"); });
    if (strikes("pairs-skip") || strikes("pairs-skip-public")) return x;
    // The two are equally large, so their backwards would pair up.
    if (fault_ == "pairs-skip-another") {
      const auto another = exchange();
      if (strikes("pairs-skip-another")) result = another;
    }
    if (strikes("pairs-device")) wait_for_a_stuck_device();
    return result.slice(0, 0, x.size(0));
  }

  static void wait_for_a_stuck_device() {
    struct Never final : detail::Event {
      void record(detail::Stream /*stream*/) override {}
      void block(detail::Stream /*stream*/) override {}
      void synchronize() override { std::this_thread::sleep_for(std::chrono::hours(1)); }
      bool reached() const override { return false; }
    } never;
    world().state()->await_event("the copy of the counts", never);
  }

  std::string fault_;
  std::optional<ProcessGroup> pairs_;
  int step_ = 0;
  Engine engine_;
  Net net_;
};

}  // namespace

World& world() { return *the_world; }

}  // namespace tandem::test

// Both back ends send an all-to-all's parts through this.
// NOLINTNEXTLINE(readability-identifier-naming)
int MPI_Isend(const void* data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (const int signal = tandem::test::signal_at_next_send.exchange(0)) std::raise(signal);
  return PMPI_Isend(data, count, type, rank, tag, comm, request);
}

// usage: FAULT TIMEOUT run|bare|catch, the last being how main deals with exceptions.
int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is one of the cases
  using namespace tandem;          // NOLINT(google-build-using-namespace)
  if (argc != 4) return 2;
  const auto train = [&] {
    const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
    if (argv[1] == std::string("no-world") && rank != nullptr && *rank == '1') return 0;
    World world(argc, argv,
                {.device = test::uses_doubles() ? DeviceKind::kCuda : DeviceKind::kCpu,
                 .timeout = std::chrono::seconds(std::stoi(argv[2]))});
    test::the_world = &world;
    test::Job(world, argv[1]).train();
    return 0;
  };
  const std::string style = argv[3];
  if (style == "run") return run(argc, argv, train);
  if (style == "bare") return train();
  try {
    return train();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    std::this_thread::sleep_for(std::chrono::hours(1));  // a host program that lives on
  }
}
