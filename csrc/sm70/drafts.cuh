// Choosing a draft, extending drafts from the request's own text, and accepting them.
#include "sm70/drafts/accept.cuh"
#include "sm70/drafts/choose.cuh"
#include "sm70/drafts/lookup.cuh"
#include "sm70/drafts/screen.cuh"

#define KERNEL(name, threads, Args) \
  extern "C" __global__ __launch_bounds__(threads) void drafts_##name(Args args) { name(args); }

KERNEL(candidates, kCandidateThreads, DraftCandidatesArgs)
KERNEL(choose, kDraftCandidates, ChooseDraftArgs)
KERNEL(noise, kWarpSize, DraftNoiseArgs)
KERNEL(accept, kWarpSize, AcceptDraftsArgs)
KERNEL(look_up, kLookupThreads, LookupArgs)
KERNEL(project, kProjectThreads, ProjectDraftArgs)

#define SCREEN_KERNEL(format, RowGroup, ...)                                              \
  extern "C" __global__ __launch_bounds__(kScreenThreads, 4) void drafts_screen_##format( \
      const __grid_constant__ ScreenDraftArgs args) {                                     \
    screen<RowGroup>(args);                                                               \
  }

FOR_EACH_FORMAT(SCREEN_KERNEL)
