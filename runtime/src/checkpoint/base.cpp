#include "checkpoint/base.h"

#include <cstdint>
#include <sstream>
#include <vector>

#include "checkpoint/entries.h"
#include "checkpoint/restore.h"
#include "engine/state_dict.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

std::string origin_text(const Manifest::Frozen& frozen) {
  return frozen.path.empty() ? "the values that its program gave it"
                             : concat("the values of '", frozen.path, "'");
}

const char* remedy_for(const Manifest::Frozen& saved) {
  return saved.path.empty()
             ? "build the model as that job did, with the same seed and kind of device"
             : "load the same weights before resuming (--model, or import_weights before resume)";
}

}  // namespace

Manifest::Base describe_base(const StateDict& engine, const char* call) {
  Manifest::Base base;
  for (const auto& [weight, a, b, scale] : engine.adapters()) base.adapters[weight] = {a, b, scale};
  const auto slices = engine.frozen_slices();
  if (slices.empty()) return base;

  std::string own;
  for (const auto& slice : slices)
    own += concat(slice.is_first_replica ? slice.origin->fingerprint : 0, " ");
  for (const auto& text : engine.world().host().all_gather(call, own)) {
    std::istringstream numbers(text);
    for (const auto& slice : slices) {
      std::uint64_t part = 0;
      numbers >> part;
      base.frozen[slice.name()].fingerprint += part;
    }
  }
  for (const auto& slice : slices) {
    auto& frozen = base.frozen[slice.name()];
    frozen.shape = slice.shape;
    frozen.path = slice.origin->path;
    frozen.name = slice.origin->name;
  }
  return base;
}

void compare_adapters(Restore& restore, const std::string& entry, const Manifest::Base& now) {
  for (const auto& [weight, saved] : restore.manifest().base_of(entry).adapters) {
    const auto found = now.adapters.find(weight);
    if (found == now.adapters.end()) continue;
    restore.compare("the scale of an adapter", format_exact(saved.scale),
                    format_exact(found->second.scale));
  }
}

void check_base(const Restore& restore, const std::string& entry, const Manifest::Base& now) {
  const auto& saved = restore.manifest().base_of(entry).frozen;
  const auto where = concat("'", restore.path().string(), "'");
  for (const auto& [name, frozen] : saved) {
    if (now.frozen.contains(name)) continue;
    throw Error(where, " does not hold '", name,
                "', which was frozen, and is trained or missing in this job. Freeze the same "
                "parameters; or export the checkpoint, and start a new run from that");
  }
  for (const auto& [name, frozen] : now.frozen) {
    const auto found = saved.find(name);
    if (found == saved.end()) {
      throw Error("'", name, "' is frozen in this job, but ", where,
                  restore.has(weight_key(entry, name)) ? " trained it" : " does not know it",
                  ". Freeze the same parameters; or export the checkpoint, and start a new run "
                  "from that");
    }
    const auto& then = found->second;
    if (then.shape != frozen.shape) {
      throw Error(where, " is of another base model: the frozen '", name, "' had shape ",
                  at::IntArrayRef(then.shape), ", and now has ", at::IntArrayRef(frozen.shape));
    }
    if (then.fingerprint == frozen.fingerprint) continue;
    throw Error(where, " is of another base model: the frozen '", name, "' had ", origin_text(then),
                ", and now has others", frozen.path.empty() ? "" : ", from '" + frozen.path + "'",
                ". A checkpoint does not hold frozen weights, so ", remedy_for(then),
                "; or use another folder");
  }
}

}  // namespace tandem::detail
