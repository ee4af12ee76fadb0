#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// Chooses parameters or modules by name, and remembers which patterns have chosen any.
///
/// A pattern matches a name if it matches one or more whole parts of it, between dots. It may hold
/// the shell's wildcards: `*`, which also spans dots, `?` and `[0-7]`. So "q_proj", "*_proj",
/// "layers.1" and "layers.*.weight" all match "model.layers.1.self_attn.q_proj.weight", while
/// "proj" does not, and "layers.1" does not match layer 12. After a leading `^`, a pattern must
/// match from the name's start. All calls are local.
class NamePatterns {
 public:
  /// Matches nothing.
  NamePatterns() = default;
  /// `option`, such as "--freeze", names the patterns in errors. Throws if one is empty.
  NamePatterns(std::string option, std::vector<std::string> patterns);

  bool empty() const { return patterns_.empty(); }
  const std::vector<std::string>& patterns() const { return patterns_; }

  /// Whether any pattern matches `name`. Each that does is remembered.
  bool match(std::string_view name);
  /// Throws if a pattern has matched no name so far. The message shows names that were tried.
  void check_all_matched() const;

 private:
  std::string option_;
  std::vector<std::string> patterns_;
  std::vector<bool> has_matched_;
  /// The names that were tried; of those that differ only in numbers, the first.
  std::vector<std::string> examples_;
};

}  // namespace tandem
