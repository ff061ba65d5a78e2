#pragma once

// The release that these headers belong to. The build reads its version here.
#define COSTEP_VERSION_MAJOR 0
#define COSTEP_VERSION_MINOR 1
#define COSTEP_VERSION_PATCH 0
