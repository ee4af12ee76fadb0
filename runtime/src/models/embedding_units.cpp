#include "models/embedding_units.h"

#include "cost/memory.h"
#include "cost/tape.h"
#include "models/decoder_symbols.h"
#include "tandem/error.h"

namespace tandem::models {
namespace {

namespace cost = detail::cost;

// The root is gathered and reduced once in a step, and a unit for each backward. A smaller saving
// is not worth that traffic.
constexpr double kLeastSavedBytes = 256 << 20;

// The shards and buffers of a rank. Activations and logits are the same with and without the units.
double state_bytes(const DecoderConfig& config, const TunedWeights& tuned, const cost::Job& job,
                   bool has_embedding_units) {
  cost::Tape tape(job, /*cuda=*/false, cost::Tape::Mode::kInference, 1);
  make_decoder_symbols(tape, config, tuned, has_embedding_units);
  cost::Workload weights;
  tape.describe(weights);
  return cost::state_memory(weights, job, cost::Purpose::kAdamW).tensors();
}

}  // namespace

void check_embedding_units(const DecoderConfig& config, EmbeddingUnits choice) {
  if (choice == EmbeddingUnits::kAlways && config.tie_word_embeddings) {
    throw Error(
        "--shard-embeddings is on, but this model's embedding is also its head, and a weight "
        "belongs to one unit; use auto or off");
  }
}

bool makes_embedding_units(const DecoderConfig& config, const TunedWeights& tuned,
                           EmbeddingUnits choice, const cost::Job& job) {
  if (config.tie_word_embeddings) return false;
  if (job.embedding_units) return *job.embedding_units;
  if (choice != EmbeddingUnits::kAuto) return choice == EmbeddingUnits::kAlways;
  // Units change the order of fp32 sums, and offloading must not change a bit.
  auto resident = job;
  resident.offloads = false;
  return state_bytes(config, tuned, resident, false) - state_bytes(config, tuned, resident, true) >=
         kLeastSavedBytes;
}

}  // namespace tandem::models
