#include "engine/random_state.h"

#include <ATen/Context.h>

#include <cstring>
#include <mutex>

#include "device/device.h"
#include "hash.h"

namespace tandem::detail {
namespace {

std::vector<at::Generator> generators(at::Device device) {
  std::vector<at::Generator> all = {at::globalContext().defaultGenerator(at::kCPU)};
  if (!device.is_cpu()) all.push_back(at::globalContext().defaultGenerator(device));
  return all;
}

std::string state_bytes(const at::Tensor& state) {
  return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
}

}  // namespace

RandomState::RandomState(at::Device device) : device_(device) {
  for (auto& generator : generators(device)) {
    const std::scoped_lock lock(generator.mutex());
    states_.push_back(generator.get_state());
  }
}

void RandomState::restore() const {
  auto state = states_.begin();
  for (auto& generator : generators(device_)) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(*state++);
  }
}

void RandomState::share(WorldState& world) {
  const RandomState random(tensor_device(world));
  for (const auto& state : random.states_) {
    const auto bytes = world.host().broadcast("constructing an Engine", state_bytes(state));
    std::memcpy(state.data_ptr(), bytes.data(), std::min(bytes.size(), state.nbytes()));
  }
  random.restore();
}

void RandomState::seed(at::Device device, std::uint64_t seed) {
  for (auto& generator : generators(device)) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

void RandomState::split(WorldState& world) {
  if (world.rank() == 0) return;
  for (auto& generator : generators(tensor_device(world))) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(
        combine(hash_bytes(state_bytes(generator.get_state())), world.rank()));
  }
}

}  // namespace tandem::detail
