#pragma once

// All of tandem::models, which is the CMake target of that name.

#include "tandem/models/adapter.h"
#include "tandem/models/costs.h"
#include "tandem/models/decoder.h"
#include "tandem/models/decoder_config.h"
#include "tandem/models/expert_layout.h"
#include "tandem/models/hub_cache.h"
#include "tandem/models/model_source.h"
#include "tandem/models/resnet.h"
#include "tandem/models/token_folder.h"
