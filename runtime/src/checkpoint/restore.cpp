#include "checkpoint/restore.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "checkpoint/tensors.h"
#include "device/host_memory.h"
#include "io/text.h"
#include "tandem/log.h"

namespace tandem::detail {

const std::string& Restore::value(const std::string& name) const {
  const auto found = manifest().values.find(name);
  if (found == manifest().values.end())
    throw Error("'", stored_.path().string(), "' lacks '", name, "'");
  return found->second;
}

template <typename Number>
Number Restore::number(const std::string& name) const {
  const auto& text = value(name);
  const auto result = to_number<Number>(text);
  if (!result || *result < 0)
    throw Error("'", name, "' in '", stored_.path().string(), "' is '", text,
                "', which is not a count or a rate");
  return *result;
}
template int Restore::number(const std::string&) const;
template std::int64_t Restore::number(const std::string&) const;
template double Restore::number(const std::string&) const;

const Manifest::Tensor& Restore::take(const std::string& name, bool per_rank) {
  const auto found = manifest().tensors.find(name);
  if (found == manifest().tensors.end() || found->second.per_rank != per_rank)
    throw Error("'", stored_.path().string(), "' lacks '", name, "'");
  taken_.insert(name);
  return found->second;
}

StoredTensor Restore::take_own(const std::string& name) {
  take(name, true);
  return stored_.part(name, same_ranks() ? world_.rank() : 0);
}

Restore::Fill Restore::slice(const std::string& name, at::ScalarType dtype, at::IntArrayRef shape,
                             std::int64_t begin) {
  const auto& tensor = take(name, false);
  check_fits(tensor, stored_.path(), dtype, shape);
  return [this, &tensor, begin](const at::Tensor& to) {
    const auto paused = world_.pause_timeout();
    fill(to, tensor, begin, std::bind_front(&StoredCheckpoint::read, &stored_, std::cref(tensor)));
  };
}

Restore::Fill Restore::own(const std::string& name, at::ScalarType dtype, at::IntArrayRef shape) {
  const auto tensor = take_own(name);
  check_fits(tensor, stored_.path(), dtype, shape);
  return [this, tensor](const at::Tensor& to) {
    const auto paused = world_.pause_timeout();
    fill(to, tensor);
  };
}

std::string Restore::own_bytes(const std::string& name) {
  const auto tensor = take_own(name);
  std::string bytes(tensor.bytes(), '\0');
  tensor.read(0, tensor.count(), bytes.data());
  return bytes;
}

// Not through `stored_`, which would keep the files of all ranks open.
std::string Restore::bytes_of(const std::string& name, int rank) const {
  const auto path = stored_.path() / Manifest::part_name(rank);
  const auto tensors = open_safetensors(path);
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw Error("'", path.string(), "' lacks '", name, "'");
  std::string bytes(found->second.bytes(), '\0');
  found->second.read(0, found->second.count(), bytes.data());
  return bytes;
}

void Restore::compare(const std::string& name, const std::string& saved, const std::string& now) {
  if (saved == now) return;
  const bool is_plural = name.ends_with(" weights");
  changes_[name] = concat(name, is_plural ? " were '" : " was '", saved, "' and ",
                          is_plural ? "are" : "is", " now '", now, "'");
}

std::string Restore::changes() const {
  std::vector<std::string> all;
  for (const auto& [name, change] : changes_) all.push_back(change);
  all.insert(all.end(), local_changes_.begin(), local_changes_.end());
  return join(all, "; ");
}

void Restore::check_changes() const {
  if (changes().empty() || options_.allow_changes) return;
  throw Error("'", stored_.path().string(), "' is of another run: ", changes(),
              ". Use another folder, or allow changes (--allow-changes, or allow_changes in "
              "ResumeOptions)");
}

void Restore::check_all_taken(const std::string& prefix) const {
  for (const auto& [name, tensor] : manifest().tensors) {
    if (name.starts_with(prefix) && !taken_.contains(name))
      throw Error("'", stored_.path().string(), "' has '", name, "', which this program lacks");
  }
}

void Restore::apply() {
  const at::NoGradGuard no_grad;
  HostMemory::of(world_).wait_for_readers();  // of another Checkpoints
  for (const auto& action : actions_) action();
  const auto by_rank = world_.host().all_gather("resume", changes());
  if (world_.rank() != 0) return;
  const auto longest = std::ranges::max(by_rank, {}, &std::string::size);
  if (!longest.empty()) log::warning("[resume] going on although " + longest);
  for (const auto& text : notes_) log::info("[resume] " + text);
}

}  // namespace tandem::detail
