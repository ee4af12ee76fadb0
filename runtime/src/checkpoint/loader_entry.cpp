#include <ATen/ops/from_blob.h>

#include <cstdint>
#include <string>

#include "checkpoint/entries.h"
#include "data/file_stamps.h"
#include "tandem/data_loader.h"

namespace tandem::detail {
namespace {

Texts stored_order(const Restore& from, const std::string& name) {
  const auto prefix = name + "/order/";
  Texts texts;
  for (const auto& [key, text] : from.manifest().values) {
    if (key.starts_with(prefix)) texts[key.substr(prefix.size())] = text;
  }
  return texts;
}

// Each host saved the stamps of its own copies, and a rank may be on another host by now.
void compare_files(Restore& from, const std::string& key, const FileStamps& stamps) {
  if (!from.has(key)) return;
  const int ranks = from.manifest().ranks;
  const auto edited = stamps.edited_since(
      ranks, [&](int nth) { return from.bytes_of(key, (from.rank() + nth) % ranks); });
  if (edited.count == 0) return;
  from.note_local_change(concat(
      "'", edited.first, "'", edited.count > 1 ? concat(", like ", edited.count - 1, " more,") : "",
      " has another size or modification time than it had, so it was edited, "
      "or copied without its time (cp -p keeps that)"));
}

}  // namespace

Entry loader_entry(const std::string& name, DataLoader& loader) {
  const auto files = name + "/files";
  const auto save = [name, files, &loader](Snapshot& snapshot) {
    const auto mark = loader.mark();
    snapshot.add_value(name + "/position", concat(mark.position));
    snapshot.add_value(name + "/steps_in_loop", concat(mark.steps_in_loop));
    snapshot.add_value(name + "/loop_epoch", concat(mark.loop_epoch));
    for (const auto& [setting, text] : mark.order)
      snapshot.add_value(concat(name, "/order/", setting), text);
    const auto& stamps = loader.stamps().bytes();
    snapshot.add_own(
        files, at::from_blob(const_cast<char*>(stamps.data()), {std::ssize(stamps)}, at::kByte));
  };
  const auto compare = [name, files, &loader](Restore& from) {
    auto saved = stored_order(from, name);
    auto now = loader.mark().order;
    for (const auto& [setting, text] : saved) now.try_emplace(setting);
    for (const auto& [setting, text] : now) from.compare(setting, saved[setting], text);
    compare_files(from, files, loader.stamps());
  };
  // The position goes by the fingerprint, which all ranks share, and never by a host's stamps.
  const auto restore = [name, &loader](Restore& from) {
    LoaderMark mark{.position = from.number<std::int64_t>(name + "/position"),
                    .steps_in_loop = from.number<std::int64_t>(name + "/steps_in_loop"),
                    .loop_epoch = from.number<std::int64_t>(name + "/loop_epoch")};
    if (stored_order(from, name)["data set"] != loader.mark().order["data set"]) {
      from.note("loader '" + name + "' starts at the beginning of its new data set");
      mark.position = mark.loop_epoch = 0;
    }
    from.defer([&loader, mark] { loader.resume(mark); });
  };
  return {"loader", save, restore, compare, std::ssize(loader.stamps().bytes())};
}

}  // namespace tandem::detail
