#include "checkpoint/exported.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "checkpoint/tensors.h"
#include "checkpoint/weight_files.h"
#include "engine/fingerprint.h"

namespace tandem::detail {
namespace {

constexpr const char* kRollbackRemedy =
    "go back to a healthy checkpoint, which `tandem checkpoint inspect` names";

/// Buffers, such as masks, may hold infinities. It allocates nothing of the tensor's size.
bool has_valid_values(const at::Tensor& values, bool is_parameter) {
  if (!values.is_floating_point() || values.element_size() == 1 || values.numel() == 0) return true;
  const auto largest = values.max().item<double>();  // NaN if any element is
  if (!is_parameter) return !std::isnan(largest);
  return std::isfinite(largest) && std::isfinite(values.min().item<double>());
}

at::Tensor convert_piece(const at::Tensor& piece, const ExportedTensor& exported) {
  const auto on_host = piece.to(at::kCPU);
  auto result = on_host.to(dtype_of(exported.spec)).contiguous();
  if (has_valid_values(result, exported.is_parameter)) return result;
  check_values(exported.spec.name, on_host, exported.is_parameter);
  throw Error("'", exported.spec.name, "' has values too large for ",
              result.scalar_type() == at::kHalf ? "fp16; export in bf16 or" : "bf16; export in",
              " fp32");
}

// In the process that writes, the whole matrix in fp64; undefined in the others.
at::Tensor collect_matrix(const ExportedTensor& matrix, const OnDisk& on_disk) {
  std::vector<at::Tensor> pieces;
  on_disk([&] { pieces.push_back(at::empty({0}, at::kDouble)); });
  matrix.stream([&](const MakePiece& make) {
    on_disk([&] {
      pieces.push_back(make().to(at::kCPU).to(at::kDouble));
      check_values(matrix.spec.name, pieces.back(), true);
    });
  });
  return pieces.empty() ? at::Tensor() : at::cat(pieces).view(matrix.spec.shape);
}

// In fp64, so that the result hardly depends on where the pieces end.
PieceStream merged_stream(const PieceStream& weight, const ExportedTensor& a,
                          const ExportedTensor& b, double scale, const OnDisk& on_disk) {
  return [=](const PieceSink& sink) {
    const auto down = collect_matrix(a, on_disk);
    const auto up = collect_matrix(b, on_disk);
    std::int64_t done = 0;
    weight([&](const MakePiece& make) {
      sink([&] {
        const auto piece = make().to(at::kCPU);
        const auto columns = down.size(1);
        const auto begin = std::exchange(done, done + piece.numel());
        const auto rows = up.slice(0, begin / columns, (done + columns - 1) / columns).mm(down);
        return rows.view({-1}).narrow(0, begin % columns, piece.numel()).mul_(scale).add_(piece);
      });
    });
  };
}

void merge_adapters(std::vector<ExportedTensor>& tensors, const Manifest::Base& base,
                    const OnDisk& on_disk) {
  std::map<std::string, ExportedTensor*> by_name;
  for (auto& exported : tensors) by_name[exported.spec.name] = &exported;
  std::set<std::string> merged;
  for (const auto& [name, adapter] : base.adapters) {
    const auto matrix = [&](const std::string& part) -> ExportedTensor& {
      const auto found = by_name.find(part);
      if (found == by_name.end() || found->second->spec.shape.size() != 2)
        throw Error("an adapter needs the matrix '", part, "', which is missing");
      return *found->second;
    };
    auto& weight = matrix(name);
    const auto& a = matrix(adapter.a);
    const auto& b = matrix(adapter.b);
    if (weight.spec.shape != std::vector{b.spec.shape[0], a.spec.shape[1]} ||
        a.spec.shape[0] != b.spec.shape[1])
      throw Error("the adapter of '", name, "' does not have its shape");
    weight.stream = merged_stream(weight.stream, a, b, adapter.scale, on_disk);
    merged.insert({adapter.a, adapter.b});
  }
  std::erase_if(tensors, [&](const auto& exported) { return merged.contains(exported.spec.name); });
}

std::vector<ExportedTensor> renamed_tensors(std::vector<ExportedTensor> tensors,
                                            const ExportOptions& options) {
  std::vector<ExportedTensor> kept;
  std::map<std::string, std::string> old_names;
  for (auto& exported : tensors) {
    const auto name = options.rename(exported.spec.name);
    if (!name) continue;
    if (const auto [other, is_new] = old_names.emplace(*name, exported.spec.name); !is_new) {
      throw Error("[export_weights] rename gives both '", other->second, "' and '",
                  exported.spec.name, "' the name '", *name, "'");
    }
    exported.spec.name = *name;
    kept.push_back(std::move(exported));
  }
  if (kept.empty()) throw Error("[export_weights] rename leaves no tensor to write");
  return kept;
}

// A parameter's parts follow each other, so the bytes are those of the whole.
std::vector<TensorSpec> specs_in_files(const std::vector<ExportedTensor>& tensors,
                                       const WeightParts& split) {
  std::vector<TensorSpec> specs;
  for (const auto& [spec, stream, is_parameter] : tensors) {
    const auto parts =
        is_parameter ? parts_of(split, spec.name, spec.shape) : std::vector<WeightPart>();
    if (parts.empty()) specs.push_back(spec);
    for (const auto& part : parts) specs.push_back({part.name, spec.dtype, part.shape});
  }
  std::set<std::string_view> names;
  for (const auto& spec : specs) {
    if (!names.insert(spec.name).second)
      throw Error("[export_weights] parts gives two tensors the name '", spec.name, "'");
  }
  return specs;
}

void check_spares_base(const std::filesystem::path& folder, const Manifest::Base& base) {
  std::set<std::filesystem::path> paths;
  for (const auto& [name, frozen] : base.frozen) paths.emplace(frozen.path);
  std::error_code absent;
  for (const auto& path : paths) {
    const auto home = std::filesystem::is_regular_file(path, absent) ? path.parent_path() : path;
    if (!std::filesystem::equivalent(home, folder, absent)) continue;
    throw Error("'", folder.string(),
                "' holds the frozen weights, without which the run's checkpoints are of no use; "
                "export to another folder");
  }
}

}  // namespace

void check_values(const std::string& name, const at::Tensor& values, bool is_parameter) {
  if (has_valid_values(values, is_parameter)) return;
  throw Error("'", name, "' has values that are not finite; ", kRollbackRemedy);
}

PieceStream stream_from_base(const StoredParts& stored, std::uint64_t fingerprint,
                             const std::string& remedy) {
  return [=](const PieceSink& sink) {
    std::int64_t count = 0;
    for (const auto& part : stored) count += part.count();
    std::uint64_t sum = 0;
    for (const auto& piece : pieces_of(stored, 0, count)) {
      sink([&] {
        auto values = piece.read();
        sum += fingerprint_of(values, piece.place);
        if (piece.place + piece.count == count && sum != fingerprint) {
          throw Error("'", stored.front().name, "' in '", stored.front().file->path().string(), "'",
                      stored.size() > 1 ? ", with the parts that follow it," : "",
                      " is not the frozen weight that the run was trained with; ", remedy);
        }
        return values;
      });
    }
  };
}

void write_export(std::vector<ExportedTensor> tensors, const Manifest::Base& base,
                  const std::filesystem::path& folder, const ExportOptions& options,
                  const OnDisk& on_disk) {
  if (options.merge_adapters) merge_adapters(tensors, base, on_disk);
  if (options.rename) tensors = renamed_tensors(std::move(tensors), options);
  std::ranges::sort(tensors, {}, [](const ExportedTensor& exported) {
    return std::pair(-exported.spec.width(), std::string_view(exported.spec.name));
  });
  const auto specs = specs_in_files(tensors, options.parts);

  std::unique_ptr<WeightFiles> files;
  on_disk([&] {
    check_spares_base(folder, base);
    files = std::make_unique<WeightFiles>(folder, specs, options.file_bytes, options.files,
                                          options.file_name);
  });
  for (const auto& exported : tensors) {
    exported.stream([&](const MakePiece& make) {
      on_disk([&] {
        const auto bytes = convert_piece(make(), exported);
        files->append({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
      });
    });
  }
  on_disk([&] {
    std::exchange(files, nullptr)->commit(std::string(c10::getDtypeNames(options.dtype).first));
  });
}

}  // namespace tandem::detail
