#pragma once

// All of tandem::runtime. Single headers compile faster.
// IWYU pragma: begin_exports
#include "tandem/chat_dataset.h"
#include "tandem/checkpoints.h"
#include "tandem/collectives.h"
#include "tandem/data_loader.h"
#include "tandem/disk_call.h"
#include "tandem/engine.h"
#include "tandem/error.h"
#include "tandem/fp8.h"
#include "tandem/freeze.h"
#include "tandem/log.h"
#include "tandem/lora.h"
#include "tandem/metrics.h"
#include "tandem/mixture.h"
#include "tandem/name_patterns.h"
#include "tandem/nn.h"
#include "tandem/optim.h"
#include "tandem/planning.h"
#include "tandem/subset.h"
#include "tandem/tar_dataset.h"
#include "tandem/token_dataset.h"
#include "tandem/trace.h"
#include "tandem/verify.h"
#include "tandem/weights.h"
#include "tandem/world.h"
// IWYU pragma: end_exports
