#pragma once

// The Trainer and its parts. Link `tandem::train` for these. What is particular to tandem-lm and to
// tandem-images has headers of its own: train/decoder_run.h, token_data.h and image_data.h.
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
