#pragma once

// The Trainer and its parts. Link `tandem::train` for these. The data of tandem-lm and of
// tandem-images have headers of their own: train/token_data.h and train/image_data.h.
// IWYU pragma: begin_exports
#include "tandem/train/data.h"
#include "tandem/train/ema.h"
#include "tandem/train/flag_parser.h"
#include "tandem/train/flags.h"
#include "tandem/train/learning_rate.h"
#include "tandem/train/loss.h"
#include "tandem/train/meter.h"
#include "tandem/train/report.h"
#include "tandem/train/setup.h"
#include "tandem/train/trainer.h"
// IWYU pragma: end_exports
